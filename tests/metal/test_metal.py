"""Single cases under Metal's rules. `tests/metal/check_commands.py` runs every command under them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++"
)

OPENING = """
import metal_rules, mlx.core as mx, mlxq
from models import make_model
from pathlib import Path
"""


def findings(folder, code, **environment):
    here = Path(__file__).parent
    environment |= {"PYTHONPATH": f"{here.parent}:{here}", "METAL_RULES_LOG": str(folder / "log")}
    done = subprocess.run(
        [sys.executable, "-c", OPENING + code],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [found["rule"] for found in json.loads((folder / "log").read_text())["findings"]]


def test_a_cast_on_a_lazy_read_is_found(tmp_path):
    code = """
from mlxq.source.checkpoint import Source
cast = lambda array: array.astype(mx.float32).astype(array.dtype)
Source.read_all = lambda self, skip: ((n, cast(a)) for n, a in self.weights().items())
mlxq.quantize(make_model(Path("m")), "4bit", "out", method="rtn")
"""
    assert "gpu-waits-for-disk" in findings(tmp_path, code)


def test_kernels_with_no_gradient_are_passed_by(tmp_path):
    code = """
source = make_model(Path("m"), "gpt_oss", head_dim=64)
mlxq.search(source, target_bits=6, calibration_tokens=64, method="rtn")
from mlxq.device.gradients import with_gradients
with with_gradients():
    assert not mx.metal.is_available()
assert mx.metal.is_available()
"""
    assert findings(tmp_path, code) == []


def test_the_budget_is_wired_and_one_output_column_is_solved(tmp_path):
    code = """
import mlx.nn as nn
limits, set_limit = [], mx.set_wired_limit
mx.set_wired_limit = lambda limit: limits.append(limit) or set_limit(limit)
layers = nn.Sequential(nn.Linear(128, 1))
batches = [mx.random.normal((99, 128))]
mlxq.quantize_module(layers, {"*": {"bits": 3, "group_size": 32}}, batches, max_memory="1GB")
assert limits == [10**9, 0], limits
"""
    assert findings(tmp_path, code) == []


def test_the_solver_gives_the_same_under_mx_compile(tmp_path):
    code = """
from mlxq.grid import Grid
from mlxq.solvers.calibrated import solve
mx.random.seed(0)
weight, x = mx.random.normal((1, 16, 32)), mx.random.normal((256, 32))
plain = solve(weight, (x.T @ x)[None], None, Grid(3, 32))
mx.enable_compile()
fused = solve(weight, (x.T @ x)[None], None, Grid(3, 32))
assert (plain.packed.weight == fused.packed.weight).mean() > 0.9
assert mx.allclose(plain.loss.sum(), fused.loss.sum(), 0.02)
metal_rules._shim.kernels.restype = metal_rules.ctypes.c_char_p
assert b"Compiled" in metal_rules._shim.kernels()
"""
    assert findings(tmp_path, code) == []

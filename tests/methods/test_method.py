"""The net under the method: each part of it reaches the output, and the output is the recorded one.

After a change that is meant to move the codes, delete `recorded.npz`: the next run fails, and records them.
"""

import tempfile
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from models import make_model

import mlxq

RECORDED = Path(__file__).with_name("recorded.npz")
ARRAYS = ("weight", "scales", "biases")
CASES = {
    "plain": ("llama", "rtn"),
    "dense": ("qwen2", "calibrated"),
    "experts": ("granitemoe", "calibrated"),
    "tuned": ("qwen2", "tuned"),
}
PARTS = {
    "the source's outputs": ("dense", "solvers.calibrated.REPAIR", 0.0),
    "the source's outputs, in experts": ("experts", "solvers.calibrated.REPAIR", 0.0),
    "the gain": ("dense", "solvers.calibrated.RESTORE", 0.0),
    "the gain of experts": ("experts", "solvers.calibrated.RESTORE", 0.0),
    "the order of columns": (
        "dense",
        "solvers.hessian._column_order",
        lambda diagonal, _: mx.broadcast_to(mx.arange(diagonal.shape[1]), diagonal.shape),
    ),
    "refinement": (
        "dense",
        "solvers.calibrated.refiner",
        lambda *_: lambda old, error, *_, top: (old, error, 0),
    ),
    "the second refinement": ("dense", "solvers.calibrated.COARSE_BITS", 0),
    "outlier tokens": ("dense", "walk.statistics.outlier_token_weights", lambda x: mx.ones((len(x), 1))),
    "a tied head's damping": ("dense", "walk.statistics.TIED_DAMPING", 0.01),
    "the prior": ("experts", "walk.statistics.PRIOR_TOKENS", 0),
    "the repair of down projections": ("experts", "walk.statistics.EXPERT_ERROR_WEIGHT", 1.0),
    "router weights": ("experts", "walk.experts.router_scores", lambda *_: mx.zeros((1, 1))),
    "openings": ("dense", "corpus.batches._FIRST_TOKEN_WEIGHT", 1.0),
    "feedback across rows": ("tuned", "solvers.calibrated.OUTPUT_DAMPING", 1e6),
}


def loud_space(weights):
    """An `edit`: one token has a channel to itself, which the first norm makes loud."""
    weights["model.embed_tokens.weight"][220, 0] = 4
    weights["model.layers.0.input_layernorm.weight"][0] = 4


def quantized(case):
    """The bytes of each quantized module in the case's output, row by row."""
    architecture, method = CASES[case]
    with tempfile.TemporaryDirectory() as folder:
        source = make_model(Path(folder, "source"), architecture, edit=loud_space, num_hidden_layers=1)
        (text := Path(folder, "text.txt")).write_text(" ".join(f"{n * n:x}" for n in range(200))[:512])
        options = {} if method == "rtn" else {"calibration": text, "calibration_tokens": 512}
        mlxq.quantize(source, {"*": 2, "$method": method}, Path(folder, "out"), **options)
        found = mx.load(str(Path(folder, "out", "model.safetensors")))
        return {
            path: np.concatenate([found[f"{path}.{name}"].view(mx.uint8) for name in ARRAYS], -1)
            for path in (name.removesuffix(".scales") for name in found if name.endswith(".scales"))
        }


whole = cache(quantized)


def equal_rows(a, b, paths):
    return np.concatenate([(a[path] == b[path]).all(-1).ravel() for path in paths]).mean()


@pytest.mark.parametrize("part", PARTS)
def test_the_output_changes_when_a_part_is_unplugged(part, monkeypatch):
    case, name, unplugged = PARTS[part]
    expected = whole(case)
    monkeypatch.setattr(f"mlxq.{name}", unplugged)
    assert equal_rows(quantized(case), expected, expected) < 0.9


def test_a_second_run_changes_nothing():
    assert equal_rows(quantized("experts"), whole("experts"), whole("experts")) == 1


def test_the_bytes_are_those_recorded():
    """Another processor sums in another order, which can flip a code and so move every later module.

    So of calibrated rounding, only modules with none before them are recorded, and a few rows may differ.
    """
    first = ("q_proj", "k_proj", "v_proj")
    plain = {f"plain {path}": rows for path, rows in whole("plain").items()}
    solved = {
        f"{c} {p}": rows for c in ("dense", "experts") for p, rows in whole(c).items() if p.endswith(first)
    }
    if not RECORDED.exists():
        np.savez_compressed(RECORDED, **plain, **solved)
        pytest.fail(f"Recorded {RECORDED.name} anew.")
    with np.load(RECORDED) as recorded:
        assert equal_rows(plain, recorded, plain) == 1
        assert equal_rows(solved, recorded, solved) > 0.95

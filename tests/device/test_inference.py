"""The compiled products of a Linux CPU compute what stock MLX computes in float32."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mixed_models import make_mixed
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from models import ARCHITECTURES

from mlxq.device import inference, threads
from mlxq.device.kernels import generating
from mlxq.grid import AFFINE_BITS, AFFINE_GROUPS, FLOAT_MODES, Grid

pytest.importorskip("numba")

from mlxq.device.compiled import pool, product
from mlxq.device.compiled.product import Matrix

DTYPES = [mx.bfloat16, mx.float16, mx.float32]
GRIDS = [
    *(Grid(bits, size) for bits in AFFINE_BITS for size in AFFINE_GROUPS),
    *(Grid(bits, size, mode) for mode, (bits, size) in FLOAT_MODES.items()),
]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.delenv("MLXQ_KERNELS", raising=False)
    device = mx.default_device()
    mx.set_default_device(mx.cpu)
    yield
    mx.set_default_device(device)


def stored(shape, grid, dtype, seed=0):
    """A `Matrix` of random weights, and stock MLX's float32 values of them."""
    weight = mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)
    if grid is None:
        return Matrix(weight), np.array(weight.astype(mx.float32))
    words, scales, *biases = mx.quantize(weight, **grid.entry())
    wide = [a.astype(mx.float32) for a in (scales, *biases)] if biases else [scales]
    values = mx.dequantize(words, *wide, **grid.entry(), dtype=mx.float32)
    return Matrix(words, scales, *biases, grid=grid), np.array(values)


def close(found, wanted):
    return np.abs(found - wanted).max() <= 2e-5 * np.abs(wanted).max()


@pytest.mark.parametrize("grid", [*GRIDS, None], ids=str)
@settings(derandomize=True, deadline=None, max_examples=8, database=None)
@given(st.integers(0, 9), st.integers(1, 70), st.integers(1, 40), st.integers(1, 3), st.integers(0, 999))
def test_products_and_rows_are_stock_mlx_s(grid, groups, outputs, count, experts, seed):
    width = 512 + groups * (max(32, grid.group_size) if grid else 7)
    dtype = DTYPES[GRIDS.index(grid) % 3 if grid else seed % 3]
    matrix, values = stored((experts, outputs, width), grid, dtype, seed)
    rng = np.random.default_rng(seed)
    x, chosen = (
        rng.standard_normal((count, width), np.float32),
        np.sort(rng.integers(0, experts, count, np.uint32)),
    )
    assert close(matrix.times(x, chosen), np.einsum("rnk,rk->rn", values[chosen], x.astype(float)))
    assert close(matrix.rows(np.array([outputs - 1, 0])), values[0, [-1, 0]])


def test_small_float16_values_keep_their_precision():
    weight = (mx.random.normal((4, 64)) * 1e-6).astype(mx.float16)
    assert np.array_equal(Matrix(weight).rows(np.arange(4)), np.array(weight).astype(np.float32))


def test_a_token_outside_the_vocabulary_reads_no_memory():
    with pytest.raises(IndexError):
        stored((4, 64), None, mx.float32)[0].rows(np.array([4]))


def test_many_cores_and_callers_get_what_one_gets(monkeypatch):
    matrix, values = stored((700, 576), Grid(4), mx.bfloat16)
    x = np.random.default_rng(0).standard_normal((30, 576), np.float32)
    alone = matrix.times(x[:2])
    monkeypatch.setattr(product, "_TILE_WEIGHTS", 1000)
    for module in (pool, threads):
        monkeypatch.setattr(module, "cores", lambda: 3)
    with ThreadPoolExecutor(3) as callers:
        assert all(np.array_equal(y, alone) for y in callers.map(matrix.times, [x[:2]] * 300))
        assert all(close(y, x @ values.T) for y in callers.map(matrix.times, [x] * 6))


def test_a_plain_processor_with_no_cache_gets_the_same_values(tmp_path):
    """`generic` has neither AVX nor FMA, and the only place for a cache is inside a file."""
    (tmp_path / "file").touch()
    code = (
        "import numpy as np, mlx.core as mx, test_inference as t\n"
        "for grid, dtype in (t.Grid(3), mx.float16), (t.Grid(4, 16, 'nvfp4'), mx.bfloat16):\n"
        "    matrix, values = t.stored((9, 576), grid, dtype)\n"
        "    assert t.close(matrix.times(values[:2]), values[:2] @ values.T)"
    )
    environment = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CACHE_DIR": str(tmp_path / "file/cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2])),
    }
    subprocess.run([sys.executable, "-c", code], env=os.environ | environment, check=True)


def logits(model):
    """Of a prompt long enough for experts' rows to be sorted, of a short one, and of single tokens."""
    tokens, cache = mx.arange(45)[None] * 7, make_prompt_cache(model)
    return mx.concatenate([model(part, cache=cache) for part in mx.split(tokens, [40, 43, 44], 1)], 1)


def reference(folder):
    model = load_model(folder)[0]
    model.set_dtype(mx.float32)
    return logits(model)


def prepared(folder):
    model = load_model(folder, lazy=True)[0]
    inference.prepare(model)
    return model


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_width_and_mode_gives_mlx_lm_s_logits_and_stays_packed(tmp_path, architecture):
    model, stock = prepared(make_mixed(tmp_path, architecture)), load_model(tmp_path)[0]
    packed = [
        {n: a.nbytes for n, a in tree_flatten(m.parameters()) if a.dtype == mx.uint32} for m in (model, stock)
    ]
    assert packed[0] == packed[1] != {}
    wanted = reference(tmp_path)
    with generating():
        assert mx.abs(logits(model) - wanted).max() < 1e-3


def test_a_gpu_keeps_mlx_lm_s_modules(tmp_path, monkeypatch):
    monkeypatch.setenv("MLXQ_KERNELS", "stock")
    model, stock = prepared(make_mixed(tmp_path)), load_model(tmp_path)[0]
    assert [type(module) for module in model.modules()] == [type(module) for module in stock.modules()]
    assert model.model.norm.weight.dtype == mx.bfloat16


def test_cuda_gets_one_bit_weights_as_two_bit_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("MLXQ_KERNELS", "stock")
    monkeypatch.setattr(inference, "on_cuda", lambda: True)
    formats = [{"bits": 1, "group_size": 32, "mode": "affine"}]
    model = prepared(make_mixed(tmp_path, "qwen3_moe", formats, dtype=mx.float32))
    assert {module.bits for module in model.modules() if "scales" in module} == {2}
    assert mx.abs(logits(model) - reference(tmp_path)).max() < 1e-3

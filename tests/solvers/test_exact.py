"""`lossless` means exact whether a device rounds `scale * code + bias` once or twice."""

import mlx.core as mx
import numpy as np
import pytest
from models import make_model

import mlxq
from mlxq.grid import AFFINE_BITS, Grid
from mlxq.packing import Packed, pack, unpack
from mlxq.solvers import exact
from mlxq.solvers.exact import fit_exact, is_exact, recover_grid

DTYPES = [mx.bfloat16, mx.float16, mx.float32]


def wide(array):
    return np.array(array.astype(mx.float32)).astype(np.float64)


def roundings(packed):
    """The weights rounded once and twice, from NumPy's float64."""
    dtype, group = packed.scales.dtype, packed.grid.group_size
    scales, biases = (np.repeat(wide(a), group, -1) for a in (packed.scales, packed.biases))
    product = wide(unpack(packed.weight, packed.grid.bits)) * scales

    def rounded(values):
        return mx.array(values.astype(np.float32)).astype(dtype)

    return rounded(product + biases), rounded(wide(rounded(product)) + biases)


def ordinary(dtype):
    return (mx.random.normal((8, 128), key=mx.random.key(0)) * 0.02).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_that_only_one_rounding_gives_are_recovered_but_not_lossless(dtype):
    packed = Packed(Grid(4), *mx.quantize(ordinary(dtype), 64, 4))
    once, twice = roundings(packed)
    assert not mx.array_equal(once, twice)
    assert any(mx.array_equal(packed.dequantize(dtype), values) for values in (once, twice))
    for weight in (once, twice):
        assert not is_exact(weight, packed) and fit_exact(weight, Grid(4)) is None
    again = roundings(recover_grid(twice, Grid(4)))
    assert ((again[0] == twice) | (again[1] == twice)).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", AFFINE_BITS)
def test_a_fit_is_exact_under_both_roundings(bits, dtype):
    codes = mx.random.randint(0, 2**bits, (8, 128), key=mx.random.key(bits))
    codes[:, ::64], codes[:, 1::64] = 0, 2**bits - 1
    scales = mx.full((8, 2), 2.0**-9, dtype)
    weight, _ = roundings(Packed(Grid(bits), pack(codes, bits), scales, scales * -(2 ** (bits - 1))))
    assert all(mx.array_equal(values, weight) for values in roundings(fit_exact(weight, Grid(bits))))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", AFFINE_BITS)
def test_ordinary_weights_are_turned_away_before_any_search(bits, dtype, monkeypatch):
    dequantized = roundings(Packed(Grid(bits), *mx.quantize(ordinary(dtype), 64, bits, stream=mx.cpu)))
    assert all(exact._may_fit(weight.reshape(-1, 64), Grid(bits)) for weight in dequantized)
    monkeypatch.delattr(exact, "_fit_groups")
    weight = ordinary(dtype)
    weight[0] = 0
    assert fit_exact(weight, Grid(bits)) is None and recover_grid(weight, Grid(bits)) is None


def test_an_mlx_folder_carries_over_losslessly_and_its_floats_do_not(tmp_path):
    source = make_model(tmp_path / "source", num_hidden_layers=1)
    mlxq.quantize(source, {"*": 4}, tmp_path / "first", method="rtn")
    report = mlxq.quantize(tmp_path / "first", {"*": {"bits": 4, "lossless": True}}, tmp_path / "second")
    assert {(m["solver"], m["lossless"]) for m in report["modules"].values()} == {("carried", True)}
    assert mlxq.verify(tmp_path / "second", tmp_path / "first").findings == []

    def dequantize(weights):
        for name in [name for name in weights if "_proj" in name]:
            weights[name] = roundings(Packed(Grid(4), *mx.quantize(weights[name], 64, 4)))[1]

    floats = make_model(tmp_path / "floats", num_hidden_layers=1, edit=dequantize)
    report = mlxq.quantize(floats, {"*_proj": 4}, tmp_path / "third", method="rtn")
    assert all(
        m["solver"] == "exact" and not m["lossless"] and m["error"] < 1e-4 for m in report["modules"].values()
    )

"""Packing, and the plain, exact and calibrated solvers, on arrays alone."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlxq.device import rounding
from mlxq.grid import AFFINE_BITS, FLOAT_MODES, Grid
from mlxq.methods.blockwise import solve_linears
from mlxq.packing import Packed, pack, take_packed, unpack
from mlxq.solvers import groups, hessian
from mlxq.solvers.calibrated import restore_gain, solve, trial_errors
from mlxq.solvers.exact import fit_exact, is_exact
from mlxq.solvers.groups import NEIGHBOURS
from mlxq.solvers.hessian import factor
from mlxq.solvers.plain import is_finite, overflows, relative_error, round_plain
from mlxq.upstream.blas import use_openblas
from mlxq.walk.statistics import LayerStats

DTYPES = [mx.bfloat16, mx.float16, mx.float32]


@pytest.fixture(autouse=True)
def seeded():
    use_openblas()
    mx.random.seed(0)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(AFFINE_BITS), st.integers(1, 3), st.integers(1, 4), st.integers(0, 2**31))
def test_pack_is_the_layout_that_mlx_reads(bits, rows, groups, seed):
    codes = mx.array(np.random.default_rng(seed).integers(0, 2**bits, (rows, 32 * groups), np.uint8))
    words, ones = pack(codes, bits), mx.ones((rows, groups))
    assert mx.array_equal(mx.dequantize(words, ones, ones * 0, 32, bits, stream=mx.cpu), codes)
    assert mx.array_equal(unpack(words, bits), codes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", AFFINE_BITS)
def test_plain_rounding_has_the_grid_of_mx_quantize_and_no_more_error(bits, dtype):
    weight = mx.random.normal((3, 16, 128)).astype(dtype)
    stock = Packed(Grid(bits), *mx.quantize(weight, 64, bits, stream=mx.cpu))
    ours, error = round_plain(weight, Grid(bits))
    assert mx.allclose(ours.scales, stock.scales, rtol=1e-2) and mx.array_equal(ours.biases, stock.biases)
    assert error == pytest.approx(relative_error(weight, ours), rel=1e-3)
    assert error <= relative_error(weight, stock) * (0.9 if (bits, dtype) == (8, mx.bfloat16) else 1.001)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("grid", [Grid(3, 32), Grid(4, 64, symmetric=True), Grid(6, 64), Grid(8, 128)])
def test_plain_rounding_is_the_same_on_either_device_s_path(grid, dtype, monkeypatch):
    weight = mx.random.normal((600, 128))
    weight = mx.concatenate([weight, weight.abs(), -weight.abs(), mx.ones((1, 128))]).astype(dtype)
    monkeypatch.setattr(rounding, "_PIECE", 1 << 15)
    monkeypatch.setattr(rounding, "stand_ins", lambda: True)
    here, error = round_plain(weight, grid)
    monkeypatch.setattr(rounding, "stand_ins", lambda: False)
    there, other_error = round_plain(weight, grid)
    assert (here.weight == there.weight).mean() > 0.999 and mx.array_equal(here.scales, there.scales)
    assert error == pytest.approx(other_error, rel=1e-3)


@pytest.mark.parametrize("mode", FLOAT_MODES)
def test_floating_point_modes_are_mlx_own(mode):
    grid, weight = Grid(*FLOAT_MODES[mode], mode), mx.random.normal((8, 64)).astype(mx.bfloat16)
    packed, error = round_plain(weight, grid)
    assert mx.array_equal(packed.weight, mx.quantize(weight, mode=mode)[0]) and 0 < error < 0.05
    assert sum(a.nbytes for a in packed.arrays().values()) == grid.nbytes(weight.shape, 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [mx.nan, mx.inf, -mx.inf])
def test_values_that_are_not_finite_are_seen(dtype, value):
    array = mx.full((4, 8), -6e4, dtype)
    assert is_finite(array)
    array[2, 3] = value
    assert not is_finite(array)


def test_a_float16_group_that_would_dequantize_to_infinity_is_seen():
    weight = mx.array([[-6e4, 6e4] * 32], mx.float16)
    assert overflows(round_plain(weight, Grid(4))[0]) and not overflows(round_plain(weight / 4, Grid(4))[0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scales", [(1, 1, 1), (16, 1, 1), (16, 4, 1)], ids=["tensor", "row", "group"])
@pytest.mark.parametrize(("values", "bits"), [((-1, -0.0, 0, 1), 2), ((-1, 1), 1), ((0, 1), 1)])
def test_ternary_and_binary_weights_are_exact(values, bits, scales, dtype):
    signs = mx.array(values, mx.float32)[mx.random.randint(0, len(values), (16, 4, 64))]
    signs[0, 0], signs[1, 0] = values[0], values[-1]
    weight = (signs * mx.random.uniform(0.01, 1, scales)).reshape(16, 256).astype(dtype)
    packed = fit_exact(weight, Grid(bits))
    assert mx.array_equal(
        mx.dequantize(packed.weight, packed.scales, packed.biases, 64, bits, stream=mx.cpu), weight
    )
    assert not is_exact(weight + 0.5, packed)


def test_one_value_off_the_grid_is_not_exact():
    weight = mx.random.randint(-1, 2, (64, 128)).astype(mx.bfloat16)
    weight[-1, -1] = 0.37
    assert fit_exact(weight, Grid(2)) is None


def correlated(tokens, width):
    return mx.random.normal((tokens, width)) @ (
        mx.random.normal((width, width)) * mx.random.uniform(shape=(width, 1)) ** 3
    )


def output_error(x, weight, packed):
    return float(mx.square(x @ (packed.decode()[0] - weight[0]).T).sum())


@pytest.mark.parametrize(
    "grid", [*map(Grid, (1, 2, 3, 4, 5, 6)), Grid(4, 32), Grid(4, 128), Grid(3, symmetric=True)], ids=str
)
def test_calibrated_rounding_halves_the_output_error(grid):
    x, weight = correlated(1024, 128), mx.random.normal((1, 24, 128)).astype(mx.bfloat16)
    solution = solve(weight, (x.T @ x)[None], None, grid)
    error = output_error(x, weight, solution.packed)
    assert error < 0.5 * output_error(x, weight, round_plain(weight, grid)[0])
    assert error <= float(solution.loss.sum()) and mx.all(solution.loss <= solution.plain_loss)
    if grid.symmetric:
        assert mx.array_equal(solution.packed.biases, solution.packed.scales * -4)


def test_a_layer_repairs_error_in_its_inputs():
    source, weight = correlated(1024, 64), mx.random.normal((1, 16, 64))
    x = 0.8 * source

    def miss(drift):
        packed = solve(weight, (x.T @ x)[None], drift, Grid(6)).packed
        return float(mx.square(x @ packed.decode()[0].T - source @ weight[0].T).sum())

    assert miss((x.T @ (source - x))[None]) < 0.4 * miss(None)


@pytest.mark.parametrize("grid", [Grid(2), Grid(2, symmetric=True)])
def test_each_expert_gets_back_most_of_the_gain_that_rounding_took(grid):
    weight, x = mx.random.normal((3, 32, 128)), mx.random.normal((1024, 128))
    weight[1] = mx.dequantize(*round_plain(weight[1], grid)[0].arrays().values(), bits=2)
    weight[2] = 0
    h = mx.stack([x.T @ x] * 3)
    rounded = solve(weight, h, None, grid).packed
    restored = take_packed(
        solve_linears({"w": weight}, LayerStats(range(3), h, None, 0.01), {"w": grid}, {}, 1 << 20), "w", grid
    )

    def gain(packed):
        source = x @ weight[0].T
        return (source * (x @ packed.decode()[0].T)).sum() / mx.square(source).sum()

    assert gain(rounded) < 0.93 and gain(rounded) ** 0.4 < gain(restored) < 1
    assert mx.array_equal(restored.weight, rounded.weight)
    assert mx.array_equal(restored.decode()[1:], rounded.decode()[1:])  # those that lost nothing
    assert not grid.symmetric or mx.allclose(restored.biases, -2 * restored.scales)


def test_a_gain_is_not_restored_past_the_range_of_float16():
    packed, _ = round_plain(mx.linspace(0, 60000, 64).astype(mx.float16)[None, None], Grid(2))
    kept, unrestored = restore_gain(packed, mx.array([0.6]))
    assert not overflows(kept) and unrestored.tolist() == [True]


def test_an_output_metric_moves_the_error_to_where_it_costs_less():
    x, g, weight = correlated(512, 64), correlated(512, 96), mx.random.normal((1, 96, 64))

    def cost(metric):
        packed = solve(weight, (x.T @ x)[None], None, Grid(4), metric).packed
        return float(mx.square(x @ (packed.decode()[0] - weight[0]).T @ g.T).sum())

    assert cost(g.T @ g) < 0.8 * cost(None)


def test_dead_columns_constant_rows_and_unseen_experts_stay_finite():
    x = correlated(16, 64) * (mx.arange(64) % 3 > 0)
    weight = mx.random.normal((2, 8, 64)).astype(mx.float16)
    weight[:, 0], weight[:, 1] = 0, 0.5
    solution = solve(weight, mx.stack([x.T @ x, mx.zeros((64, 64))]), mx.zeros((2, 64, 64)), Grid(4))
    assert relative_error(weight, solution.packed) < 0.05
    assert mx.allclose(solution.packed.decode()[:, :2], weight[:, :2], atol=1e-4)


def test_damping_grows_until_cholesky_holds():
    h = mx.eye(64)
    h[0, 1] = h[1, 0] = 3.0
    factored = factor(mx.stack([h, mx.eye(64)]), 64)
    assert [round(shift, 2) for shift in factored.shift.flatten().tolist()] == [10.0, 0.01]
    inverse = factored.factor.solve_transposed(factored.factor.solve(mx.stack([mx.eye(64)] * 2)))
    order = np.asarray(factored.order[0])
    damped = (np.asarray(h) + 10 * np.eye(64))[order][:, order]
    assert np.allclose(inverse[0], np.linalg.inv(damped), atol=1e-5)
    with pytest.raises(FloatingPointError):
        factor(h[None] * mx.nan, 64)


def test_a_trial_has_the_errors_of_the_real_solver_for_fine_grids(monkeypatch):
    for module in ("groups", "calibrated"):
        monkeypatch.setattr(f"mlxq.solvers.{module}.COARSE_BITS", 0)
    monkeypatch.setattr(groups, "_compiled", groups._compiled.__wrapped__)
    x, weight = correlated(512, 64), mx.random.normal((1, 32, 64)).astype(mx.bfloat16)
    h = (x.T @ x)[None]
    for bits, error in zip((2, 4), trial_errors(weight, h, 32, (2, 4), 0.01), strict=True):
        real = output_error(x, weight, solve(weight, h, None, Grid(bits, 32)).packed)
        assert float(mx.square(x @ error[0].T).sum()) == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize("grid", [Grid(1, 32), Grid(2, 128), Grid(3, 64), Grid(2, symmetric=True)], ids=str)
def test_a_coarse_group_takes_the_neighbouring_grid_with_the_least_loss(grid, monkeypatch):
    x, values = correlated(512, grid.group_size), mx.random.normal((1, grid.group_size, 64))
    h = x.T @ x + 10 * mx.eye(grid.group_size)
    given = grid, mx.bfloat16, values, hessian._eliminate(h[None]), mx.array(float(grid.top))

    def loss_of_rows(changes):
        monkeypatch.setattr(groups, "NEIGHBOURS", changes)
        miss = np.asarray(groups._round_group(*given)[1] - values, np.float64)[0]
        return (miss * (np.asarray(h) @ miss)).sum(0)

    best, *each = map(loss_of_rows, [NEIGHBOURS, *((change,) for change in NEIGHBOURS)])
    assert np.allclose(best, np.min(each, 0), rtol=1e-3) and best.sum() < 0.95 * each[0].sum()


@pytest.mark.parametrize("grid", [Grid(2), Grid(3, 32, integer_zero=True), Grid(5, 128)], ids=str)
def test_the_loss_that_the_passes_add_up_is_the_true_one(grid):
    x, weight = correlated(512, 256), mx.random.normal((1, 32, 256)).astype(mx.bfloat16)
    solution, h = solve(weight, (x.T @ x)[None], None, grid), np.asarray(x.T @ x, np.float64)
    miss = np.asarray(solution.packed.decode() - weight)[0]
    damped = h + 0.01 * h.diagonal().mean() * np.eye(256)
    assert np.allclose(solution.loss[0], (miss @ damped * miss).sum(1), rtol=2e-3)

"""The solver that is compiled for a Linux CPU makes the steps that its `mlx.core` definition makes."""

import mlx.core as mx
import numpy as np
import pytest

from mlxq.device import threads
from mlxq.grid import Grid
from mlxq.solvers import groups, hessian
from mlxq.solvers.calibrated import solve

pytest.importorskip("numba")

from mlxq.device.compiled import solver

CASES = [
    (Grid(2, 128), mx.bfloat16),
    (Grid(3, 64), mx.float16),
    (Grid(6, 32), mx.float32),
    (Grid(1, 32), mx.bfloat16),
    (Grid(4, 64, symmetric=True), mx.bfloat16),
    (Grid(3, 32, integer_zero=True), mx.bfloat16),
    (Grid(4, 32, symmetric=True, integer_zero=True), mx.float16),
]


def problem(width, rows=150):
    mx.random.seed(0)
    x = mx.random.normal((2, 4 * width, width)) @ (
        mx.eye(width) + mx.random.normal((width, width)) * 0.6 * width**-0.5
    )
    weight = mx.random.normal((2, rows, width)) * 10 ** mx.linspace(-5, 0, rows)[:, None]
    weight[:, 3], weight[:, 4] = 0, 0.5
    return weight, x.swapaxes(1, 2) @ x


def same_rows(ours, theirs):
    """The share of rows on which every result agrees. A tie may send a row another way."""
    (codes, *floats), (other_codes, *others) = ([*group, *rest] for group, *rest in (ours, theirs))
    agree = (codes == other_codes).all(1)
    size = mx.abs(others[2]).max(1, keepdims=True)
    for a, b in zip(floats[:3], others[:3], strict=True):
        agree &= (mx.abs(a - b) <= 2e-3 * mx.maximum(size, mx.abs(b))).all(1)
    assert np.allclose(floats[3].sum(), others[3].sum(), rtol=0.02)
    return float(agree.mean())


@pytest.mark.parametrize(("grid", "dtype"), CASES, ids=str)
def test_both_steps_agree_row_by_row(grid, dtype, monkeypatch):
    monkeypatch.setattr(solver, "_SHARED_WEIGHTS", 1)
    for module in (solver, threads):
        monkeypatch.setattr(module, "cores", lambda: 4)
    weight, h = problem(grid.group_size)
    values, top, inverse = weight.swapaxes(1, 2), mx.array(float(grid.top)), hessian._eliminate(h)
    assert mx.allclose(solver.inverse_factor(h), inverse, atol=1e-4 * inverse.max().item())
    group, rounded, _ = defined = groups._round_group(grid, dtype, values, inverse, top)
    compiled = solver.round_group(grid, dtype, groups._changes(grid), values, inverse, top)
    assert same_rows(compiled, defined) > 0.95
    given = group, values - rounded, h @ mx.random.normal(values.shape) * group[1] / 4, h, top
    assert (
        same_rows(solver.refine_group(grid, dtype, *given), groups._refine_group(grid, dtype, *given)) > 0.95
    )


def test_a_matrix_that_is_not_positive_definite_gives_nan():
    assert mx.isnan(solver.inverse_factor(-mx.eye(32)[None])).any()


def test_a_whole_solution_is_as_good(monkeypatch):
    weight, h = problem(256)
    defined = solve(weight.astype(mx.bfloat16), h, None, Grid(2))
    monkeypatch.delenv("MLXQ_KERNELS")
    with mx.stream(mx.cpu):
        compiled = solve(weight.astype(mx.bfloat16), h, None, Grid(2))
    assert float(compiled.loss.sum()) == pytest.approx(float(defined.loss.sum()), rel=0.01)

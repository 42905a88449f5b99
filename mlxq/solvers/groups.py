"""One group of columns across all rows: the choice of its grid, and the sweep that picks its codes.

Weights are transposed here, [E, G, N] for E experts, G columns and N rows, so that a column is contiguous.
Scales and biases are [E, 1, N]. Both steps run under `mx.compile`, at one kernel a column.
"""

import cmath
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import mlx.core as mx

from mlxq.device import stand_ins
from mlxq.device.kernels import addmm
from mlxq.grid import Grid
from mlxq.solvers.plain import as_stored, nonzero, zero_point

_RUN = 16
"""Columns that pass their errors on one by one, before a single product passes them to the rest."""

_CLIPS = (0.2, 0.8)
"""What is cut from either end of a group's range, in steps of its grid or thereabouts."""

COARSE_BITS = 3
"""Up to this width, a group is swept on each of `NEIGHBOURS`, and refined twice. Finer grids gain nothing."""

NEIGHBOURS = tuple(cmath.rect(0.2 * (k / 7) ** 0.5, 2.4 * k) for k in range(8))
"""Changes of a fitted grid, spread evenly over a disc. The real part stretches it; the other shifts it."""

Group = tuple[mx.array, mx.array, mx.array]
"""Codes in uint8, scale and bias."""


def nearest(position: mx.array, top: mx.array) -> mx.array:
    return mx.clip(position + 0.5, 0, top).astype(mx.uint8).astype(mx.float32)


def _least_squares(
    codes: mx.array, weighted: mx.array, ones: mx.array, pull: mx.array, zero: mx.array | None
) -> tuple[mx.array, mx.array, mx.array]:
    """The scale and bias that bring `codes` closest to values v under a metric M, and by how much.

    `weighted` is M @ codes, `ones` is the row 1ᵀM [E, 1, G], and `pull` is M @ v. `zero` is the code that
    must stand for 0, on a grid that has one.
    """
    total = ones.sum(-1, keepdims=True)
    c, v = ones @ codes, pull.sum(-2, keepdims=True)
    cc, cv = (weighted * codes).sum(-2, keepdims=True), (pull * codes).sum(-2, keepdims=True)
    centre = c / total if zero is None else zero
    spread = cc - centre * (2 * c - centre * total)
    scale = (cv - centre * v) / mx.maximum(spread, 1e-6 * cc + 1e-30)
    if zero is None:
        return scale, v / total - centre * scale, scale * scale * spread + v * v / total
    return scale, -centre * scale, scale * scale * spread


def _starts(v: mx.array, grid: Grid, top: mx.array) -> list[tuple[mx.array, mx.array]]:
    """Grids from which to search. The fewer the codes, the more of the range is worth clipping."""
    low, high = v.min(-2, keepdims=True), v.max(-2, keepdims=True)
    slack = mx.minimum(0.9 / top, 0.25)
    if grid.symmetric:
        half = 2 ** (grid.bits - 1)
        scale = mx.where(-low > high, low, high) / -half
        scales = [scale * (1 - share * slack) for share in (-0.5, 0, 0.5, 1)]
        return [(scale, scale * -half) for scale in scales]
    if grid.integer_zero:
        low, high = mx.minimum(low, 0), mx.maximum(high, 0)
    cut = (high - low) * slack
    return [((high - low - (a + b) * cut) / top, low + a * cut) for a in _CLIPS for b in _CLIPS]


def _fit_grid(v: mx.array, importance: mx.array, grid: Grid, top: mx.array) -> tuple[mx.array, mx.array]:
    """The scale and bias with the least error on values `v`, column i counting `importance` [E, G, 1]."""
    pull, ones = importance * v, importance.swapaxes(-1, -2)

    def improve(scale: mx.array, bias: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        zero = zero_point(scale, bias, grid)
        codes = nearest((v - (bias if zero is None else -zero * scale)) / nonzero(scale), top)
        return _least_squares(codes, importance * codes, ones, pull, zero)

    first, *others = (improve(*start) for start in _starts(v, grid, top))
    scale, bias, gain = first
    for other in others:
        scale, bias, gain = (
            mx.where(other[2] > gain, a, b) for a, b in zip(other, (scale, bias, gain), strict=True)
        )
    return improve(scale, bias)[:2]


def _divisible(scale: mx.array, bias: mx.array, grid: Grid, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """The grid as it is stored. A constant group has no scale, and gets the least that can be stored."""
    scale, bias = as_stored(scale, bias, grid, dtype)
    least = 2.0**-24 if dtype == mx.float16 or grid.integer_zero else 2.0**-60
    return as_stored(mx.where(scale == 0, least, scale), bias, grid, dtype)


def _changes(grid: Grid) -> mx.array:
    """The stretch and shift [C, 2] of each grid that is tried."""
    return mx.array([[n.real, n.imag] for n in (NEIGHBOURS if grid.bits <= COARSE_BITS else NEIGHBOURS[:1])])


def _neighbours(scale: mx.array, bias: mx.array, grid: Grid, top: mx.array) -> tuple[mx.array, mx.array]:
    """The scales and biases [E, 1, C, N] of the grids around one. The finer a grid, the less it stretches."""
    stretch, shift = mx.split(_changes(grid), 2, 1)
    growth = scale * stretch * mx.sqrt(3 / top)
    return (scale + growth)[:, None], (bias - growth * top / 2 + 1.5 * shift * scale)[:, None]


def _sweep(
    position: mx.array, feedback: mx.array, top: mx.array, previous: mx.array | None = None
) -> mx.array:
    """Round column after column; column j moves each later column i by `feedback[:, i, j]` times its change.

    `position` is in units of codes. A column's change is from its position to its code, or from its
    `previous` code. Returns each column's position at its turn, so the nearest codes are the result.
    """
    size = position.shape[1]
    feedback = feedback * mx.tri(size, k=-1)  # a column stays where it was when its turn came
    runs = []
    for start in range(0, size, _RUN):
        own = slice(start, start + _RUN)
        run = position[:, :_RUN]
        for j in range(start, start + _RUN - 1):
            column = run[:, j - start : j - start + 1]
            change = nearest(column, top) - (column if previous is None else previous[:, j : j + 1])
            run = run + feedback[:, own, j : j + 1] * change
        runs.append(run)
        if own.stop < size:
            changes = nearest(run, top) - (run if previous is None else previous[:, own])
            position = addmm(position[:, _RUN:], feedback[:, own.stop :, own], changes)
    return mx.concatenate(runs, 1)


def _round_group(
    grid: Grid, dtype: mx.Dtype, v: mx.array, inverse: mx.array, top: mx.array
) -> tuple[Group, mx.array, mx.array]:
    pivots = mx.diagonal(inverse, 0, 1, 2)[..., None]
    importance = 1 / (pivots * pivots)
    fitted = _fit_grid(v, importance, grid, top)
    # The fit knows nothing of the errors that the sweep will pass on, so a grid near it often does better.
    scales, biases = _divisible(*_neighbours(*fitted, grid, top), grid, dtype)
    tops = mx.broadcast_to(top, scales.shape[2:]).flatten()
    starts = ((v[:, :, None] - biases) / scales).flatten(2)
    positions = _sweep(starts, (inverse / pivots).swapaxes(1, 2), tops)
    errors = (nearest(positions, tops) - positions) * scales.flatten(2)
    losses = (importance.swapaxes(1, 2) @ mx.square(errors)).reshape(scales.shape)
    best = mx.argmin(mx.where(mx.isnan(losses), mx.inf, losses), 2, keepdims=True)
    position, scale, bias, loss = (
        mx.take_along_axis(mx.unflatten(a.flatten(2), 2, scales.shape[2:]), best, 2)[:, :, 0]
        for a in (positions, scales, biases, losses)
    )
    codes = nearest(position, top)
    return (codes.astype(mx.uint8), scale, bias), codes * scale + bias, loss


def _refine_group(
    grid: Grid, dtype: mx.Dtype, group: Group, error: mx.array, slope: mx.array, h: mx.array, top: mx.array
) -> tuple[Group, mx.array, mx.array]:
    codes, scale, bias = group[0].astype(mx.float32), *group[1:]
    diagonal, ones = mx.diagonal(h, 0, 1, 2)[..., None], h.sum(1, keepdims=True)
    weighted = h @ codes
    pull = slope + weighted * scale + ones.swapaxes(1, 2) * bias
    fitted = _least_squares(codes, weighted, ones, pull, zero_point(scale, bias, grid))
    new_scale, new_bias = _divisible(*fitted[:2], grid, dtype)
    refit = codes * (new_scale - scale) + (new_bias - bias)
    new_slope = slope - weighted * (new_scale - scale) - ones.swapaxes(1, 2) * (new_bias - bias)
    position = _sweep(codes + new_slope / new_scale / diagonal, -h / diagonal, top, codes)
    new_codes = nearest(position, top)
    moved = (new_codes - codes) * new_scale
    swept = diagonal * moved * (2 * (position - codes) * new_scale - moved)
    saving = (refit * (slope + new_slope) + swept).sum(1, keepdims=True)
    better = saving > 0
    new = (new_codes.astype(mx.uint8), new_scale, new_bias)
    codes, scale, bias = (mx.where(better, a, b) for a, b in zip(new, group, strict=True))
    return (codes, scale, bias), mx.where(better, error - refit - moved, error), mx.where(better, saving, 0)


@cache
def _compiled(step: Callable[..., Any], grid: Grid, dtype: mx.Dtype) -> Callable[..., Any]:
    return mx.compile(partial(step, grid, dtype))


def rounder(grid: Grid, dtype: mx.Dtype) -> Callable[..., tuple[Group, mx.array, mx.array]]:
    """`f(values, inverse, top)` fits a grid and sweeps. It returns the group, its values and its loss.

    `inverse` [E, G, G] is the inverse of the group's block of the Cholesky factor.
    """
    if stand_ins():
        from mlxq.device.compiled.solver import round_group

        return partial(round_group, grid, dtype, _changes(grid))
    return _compiled(_round_group, grid, dtype)


def refiner(grid: Grid, dtype: mx.Dtype) -> Callable[..., tuple[Group, mx.array, mx.array]]:
    """`f(group, error, slope, h, top)` refits the grid and sweeps again. A row keeps what helps.

    `h` [E, G, G] is the group's block of the Hessian, and `slope` its rows of the Hessian times the errors
    of all groups. It returns the group, its error and the loss saved.
    """
    if stand_ins():
        from mlxq.device.compiled.solver import refine_group

        return partial(refine_group, grid, dtype)
    return _compiled(_refine_group, grid, dtype)

"""One group of columns across all rows: the choice of its grid, and the sweep that picks its codes.

Weights are transposed here, [E, G, N] for E experts, G columns and N rows, so that a column is contiguous.
Scales and biases are [E, 1, N].
"""

import mlx.core as mx

from mlxq.grid import Grid
from mlxq.solvers.plain import nonzero

_RUN = 8
"""Columns that pass their errors on one by one, before a single product passes them to the rest."""

_CLIPS = (0.2, 0.8)
"""What is cut from either end of a group's range, in steps of its grid or thereabouts."""


def nearest(position: mx.array, top: mx.array) -> mx.array:
    return mx.clip(position + 0.5, 0, top).astype(mx.uint8).astype(mx.float32)


def least_squares(
    codes: mx.array, weighted: mx.array, ones: mx.array, pull: mx.array, grid: Grid
) -> tuple[mx.array, mx.array, mx.array]:
    """The scale and bias that bring `codes` closest to values v under a metric M, and by how much.

    `weighted` is M @ codes, `ones` is the row 1ᵀM [E, 1, G], and `pull` is M @ v.
    """
    total = ones.sum(-1, keepdims=True)
    c, v = ones @ codes, pull.sum(-2, keepdims=True)
    cc, cv = (weighted * codes).sum(-2, keepdims=True), (pull * codes).sum(-2, keepdims=True)
    centre = mx.array(2.0 ** (grid.bits - 1)) if grid.symmetric else c / total
    spread = cc - centre * (2 * c - centre * total)
    scale = (cv - centre * v) / mx.maximum(spread, 1e-6 * cc + 1e-30)
    if grid.symmetric:
        return scale, -centre * scale, scale * scale * spread
    return scale, v / total - centre * scale, scale * scale * spread + v * v / total


def _starts(v: mx.array, grid: Grid, top: mx.array) -> list[tuple[mx.array, mx.array]]:
    """Grids from which to search. The fewer the codes, the more of the range is worth clipping."""
    low, high = v.min(-2, keepdims=True), v.max(-2, keepdims=True)
    slack = mx.minimum(0.9 / top, 0.25)
    if grid.symmetric:
        half = 2 ** (grid.bits - 1)
        scale = mx.where(-low > high, low, high) / -half
        scales = [scale * (1 - share * slack) for share in (-0.5, 0, 0.5, 1)]
        return [(scale, scale * -half) for scale in scales]
    cut = (high - low) * slack
    return [((high - low - (a + b) * cut) / top, low + a * cut) for a in _CLIPS for b in _CLIPS]


def fit_grid(v: mx.array, importance: mx.array, grid: Grid, top: mx.array) -> tuple[mx.array, mx.array]:
    """The scale and bias with the least error on values `v`, column i counting `importance` [E, G, 1]."""
    pull, ones = importance * v, importance.swapaxes(-1, -2)

    def improve(scale: mx.array, bias: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        codes = nearest((v - bias) / nonzero(scale), top)
        return least_squares(codes, importance * codes, ones, pull, grid)

    first, *others = (improve(*start) for start in _starts(v, grid, top))
    scale, bias, gain = first
    for other in others:
        scale, bias, gain = (
            mx.where(other[2] > gain, a, b) for a, b in zip(other, (scale, bias, gain), strict=True)
        )
    return improve(scale, bias)[:2]


def sweep(
    position: mx.array, feedback: mx.array, top: mx.array, previous: mx.array | None = None
) -> tuple[mx.array, mx.array]:
    """Round column after column; column j moves each later column i by `feedback[:, i, j]` times its change.

    `position` is in units of codes. A column's change is from its position to its code, or from its
    `previous` code. Returns the codes and the changes.
    """
    codes, changes = [], []
    for start in range(0, position.shape[1], _RUN):
        end = start + _RUN
        run = position[:, :_RUN]
        for j in range(start, end):
            column = run[:, :1]
            codes.append(nearest(column, top))
            changes.append(codes[-1] - (column if previous is None else previous[:, j : j + 1]))
            if j + 1 < end:
                run = run[:, 1:] + feedback[:, j + 1 : end, j : j + 1] * changes[-1]
        changes[-_RUN:] = [mx.concatenate(changes[-_RUN:], 1)]
        if position.shape[1] > _RUN:
            position = mx.addmm(position[:, _RUN:], feedback[:, end:, start:end], changes[-1])
    return mx.concatenate(codes, 1), mx.concatenate(changes, 1)

"""What the solver needs to know of a module's inputs, and what comes back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlxq.device.kernels import gram
from mlxq.grid import Grid
from mlxq.packing import Packed, concatenate
from mlxq.solvers.calibrated import Solution, solve
from mlxq.solvers.hessian import DAMPING
from mlxq.solvers.plain import nonzero

LOUDEST = 4.0
"""No row counts for more than this many times the median row's squared norm."""

TIED_DAMPING = 0.1
"""A tied head is also a lookup table, whose every direction matters."""

_SOLVE_WEIGHTS = 1 << 25
"""Weights in one call of the solver. Rows are independent, so a large head goes in pieces."""


def rows_of(x: mx.array) -> mx.array:
    return x.reshape(-1, x.shape[-1]).astype(mx.float32)


def _muted(x: mx.array) -> mx.array:
    """Row weights [T, 1] that keep the few tokens with huge activations from drowning the rest."""
    energy = (x[:, None] @ x[:, :, None])[:, 0]
    return mx.minimum(1, LOUDEST * nonzero(mx.median(energy)) / nonzero(energy))


def moments(
    inputs: Sequence[mx.array], sources: Sequence[mx.array] | None, weights: Sequence[mx.array] | None = None
) -> tuple[mx.array, mx.array | None]:
    """XᵀX and Xᵀ(X₀ − X) in float32, summed over batches, with an optional weight [T] for each row."""
    width = inputs[0].shape[-1]
    h = mx.zeros((width, width))
    drift = None if sources is None else h
    for i, x in enumerate(map(rows_of, inputs)):
        if not len(x):
            continue
        root = mx.sqrt(_muted(x) if weights is None else _muted(x) * weights[i][:, None])
        scaled = x * root
        h = h + gram(scaled)
        if sources is not None and drift is not None:
            drift = mx.addmm(drift, scaled.T, rows_of(sources[i]) * root - scaled)
        mx.eval(h, drift)
    return h, drift


@dataclass(frozen=True)
class Solved:
    """A module, or some of its experts. The figures are sums, so that parts can be joined."""

    packed: Packed
    loss: float
    plain_loss: float
    gain: float
    count: int = 1

    @staticmethod
    def join(parts: Sequence["Solved"]) -> "Solved":
        loss, plain, gain = (sum(getattr(p, name) for p in parts) for name in ("loss", "plain_loss", "gain"))
        return Solved(concatenate([p.packed for p in parts]), loss, plain, gain, sum(p.count for p in parts))


def _share(solutions: list[Solution], rows: slice) -> Solved:
    def joined(arrays: list[mx.array]) -> mx.array:
        return mx.contiguous(mx.concatenate(arrays, 1)[:, rows])

    first = solutions[0].packed
    packed = Packed(
        first.grid, **{n: joined([s.packed.arrays()[n] for s in solutions]) for n in first.arrays()}
    )
    loss, plain, passed, whole = (
        float(joined([getattr(s, name) for s in solutions]).sum())
        for name in ("loss", "plain_loss", "passed", "whole")
    )
    return Solved(packed, loss, plain, passed / whole if whole else 1.0)


def solve_team(
    weights: Mapping[str, mx.array],
    grids: Mapping[str, Grid],
    h: mx.array,
    drift: mx.array | None,
    damping: float = DAMPING,
) -> dict[str, Solved]:
    """Solve weights [E, N, K] that share their inputs. Those on one grid go through the solver as one."""
    alike = defaultdict(list)
    for path, weight in weights.items():
        alike[grids[path], weight.dtype].append(path)
    solved = {}
    for (grid, _), paths in alike.items():
        stacked = mx.concatenate([weights[path] for path in paths], 1)
        step = max(h.shape[-1], _SOLVE_WEIGHTS // h.shape[-1])
        solutions = solve(
            [stacked[:, i : i + step] for i in range(0, stacked.shape[1], step)], h, drift, grid, damping
        )
        start = 0
        for path in paths:
            solved[path] = _share(solutions, slice(start, start + weights[path].shape[1]))
            start += weights[path].shape[1]
    return solved

"""What the solver needs to know of a module's inputs, and what comes back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import mlx.core as mx

from mlxq.device.kernels import gram
from mlxq.grid import Grid
from mlxq.packing import Packed, concatenate
from mlxq.solvers.calibrated import output_gain, restore_gain, solve
from mlxq.solvers.hessian import DAMPING
from mlxq.solvers.plain import nonzero

LOUDEST = 4.0
"""No row counts for more than this many times the median row's squared norm."""

TIED_DAMPING = 0.1
"""A tied head is also a lookup table, whose every direction matters."""


def rows_of(x: mx.array) -> mx.array:
    return x.reshape(-1, x.shape[-1]).astype(mx.float32)


def muted(x: mx.array, loudest: float = LOUDEST) -> mx.array:
    """Weights [T, 1] for the squares of rows x [T, K], which keep a few huge rows from drowning the rest."""
    energy = (x[:, None] @ x[:, :, None])[:, 0]
    return mx.minimum(1, loudest * nonzero(mx.median(energy)) / nonzero(energy))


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
        root = mx.sqrt(muted(x) if weights is None else muted(x) * weights[i][:, None])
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


def _joint(metrics: list[mx.array | None]) -> mx.array | None:
    """The block-diagonal metric of stacked modules, each scaled so that their rows take turns."""
    known = [metric / nonzero(mx.diagonal(metric).mean()) for metric in metrics if metric is not None]
    if len(known) < len(metrics):
        return None
    ends = list(accumulate(map(len, known)))
    return mx.concatenate(
        [mx.pad(m, [(0, 0), (end - len(m), ends[-1] - end)]) for m, end in zip(known, ends, strict=True)]
    )


def solve_team(
    weights: Mapping[str, mx.array],
    grids: Mapping[str, Grid],
    h: mx.array,
    drift: mx.array | None,
    metrics: Mapping[str, mx.array],
    damping: float = DAMPING,
) -> dict[str, Solved]:
    """Solve weights [E, N, K] that share their inputs. Those on one grid go through the solver as one."""
    alike = defaultdict(list)
    for path, weight in weights.items():
        alike[grids[path], weight.dtype].append(path)
    solved = {}
    for (grid, _), paths in alike.items():
        stacked = mx.concatenate([weights[path] for path in paths], 1)
        solution = solve(stacked, h, drift, grid, _joint([metrics.get(path) for path in paths]), damping)
        for path, end in zip(paths, accumulate(weights[path].shape[1] for path in paths), strict=True):
            own = solution.take(slice(end - weights[path].shape[1], end))
            packed = restore_gain(own.packed, output_gain(weights[path], own.packed, h))
            mx.eval(packed.arrays())
            losses = float(own.loss.sum()), float(own.plain_loss.sum())
            solved[path] = Solved(packed, *losses, float(output_gain(weights[path], packed, h).mean()))
    return solved

"""What the solver needs to know of a module's inputs, summed batch by batch."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import mlx.core as mx
import numpy as np

from mlxq.device import stand_ins
from mlxq.device.kernels import addmm, evaluate_each
from mlxq.routing import Routing, measure_routing
from mlxq.solvers.hessian import DAMPING, factor
from mlxq.solvers.plain import nonzero
from mlxq.walk.blocks import Walk
from mlxq.walk.budget import Resources
from mlxq.walk.walkable import InputRows, Linears

Output = TypeVar("Output")

MAX_NORM_RATIO = 4.0
"""No row counts for more than this many times the median row's squared norm."""

TIED_DAMPING = 0.1
"""A tied head is also a lookup table, whose every direction matters."""

PRIOR_TOKENS = 1536
"""The weight, in tokens, of the prior that is added to each expert's Hessian."""

EXPERT_ERROR_WEIGHT = 2.0
"""An expert's down projection repairs this many times the usual share of the error in its input."""

_ROUTED_WINDOWS = 16
_PRIOR_ROWS_PER_COLUMN = 0.25
_DIAGONAL_PRIOR_ROWS = 32

_STRIPS, _NARROWEST_STRIP = 4, 128
_POOLED_ROWS = 8192


@dataclass(frozen=True)
class LayerStats:
    """Input statistics of a dense module or of some experts. X is the input, and X₀ the source's."""

    experts: Sequence[int]
    hessian: mx.array
    """XᵀX [E, K, K]"""
    input_error: mx.array | None
    """Xᵀ(X₀ − X) [E, K, K], or that times Wᵀ [E, K, N]."""
    damping: float
    repair: mx.array | None = None
    """Replaces `input_error` for experts that share an input: H⁻¹Xᵀ(X₀ − X) [K, K], over all its tokens."""


def squared_norms(x: mx.array) -> mx.array:
    """The squared norm [..., 1] of each row of x [..., K]."""
    if stand_ins():
        return mx.array(np.vecdot(rows := np.asarray(x), rows)[..., None])
    return mx.square(x).sum(-1, keepdims=True)


def outlier_token_weights(x: mx.array, max_ratio: float = MAX_NORM_RATIO) -> mx.array:
    """Weights [T, 1] for the squares of rows x [T, K], which keep a few huge rows from drowning the rest."""
    energy = squared_norms(x)
    return mx.minimum(1, max_ratio * nonzero(mx.median(energy)) / nonzero(energy))


def _added(total: mx.array | None, a: mx.array, b: mx.array) -> mx.array:
    return a.T @ b if total is None else addmm(total, a.T, b)


class _Sums:
    """Running sums of XᵀX and Xᵀ(X₀ − X). XᵀX is symmetric, so only its upper strips are summed."""

    def __init__(self, width: int, projection: mx.array | None = None) -> None:
        self._width, self._projection = width, projection
        self._step = -(-width // max(1, min(_STRIPS, width // _NARROWEST_STRIP)))
        self.strips: dict[int, mx.array] = {}
        self.drift: mx.array | None = None
        self.count: mx.array | float = 0.0

    def add(self, rows: InputRows, drift: bool) -> None:
        weights = (
            outlier_token_weights(rows.x)
            if rows.weights is None
            else outlier_token_weights(rows.x) * rows.weights[:, None]
        )
        x = rows.x * (root := mx.sqrt(weights))
        for start in range(0, self._width, self._step):
            # A product would copy the strip anyway, and on a CPU ten times slower, as its transpose.
            strip = mx.contiguous(x[:, start : start + self._step])
            self.strips[start] = _added(self.strips.get(start), strip, x[:, start:])
        if drift and rows.source is not None:
            miss = rows.source * root - x
            if self._projection is not None:
                miss = miss @ self._projection.astype(mx.float32).T
            self.drift = _added(self.drift, x, miss)
        self.count += len(x) if rows.weights is None else rows.weights.sum()

    def h(self) -> mx.array:
        strips, self.strips = self.strips, {}
        if not strips:
            return mx.zeros((self._width, self._width))

        def band(start: int) -> mx.array:
            left = [strips[s][:, start - s : start - s + self._step].T for s in strips if s < start]
            return mx.concatenate([*left, strips[start]], 1)

        return mx.concatenate([band(start) for start in strips])


def shrunk(h: mx.array, rows: mx.array | float) -> tuple[mx.array, mx.array]:
    """Shrink a Hessian [K, K] towards its diagonal, by more the fewer `rows` it was summed over.

    Chance alone gives two columns a squared correlation of 1 / rows, so correlations shrink by the share of
    theirs that it explains, as in Ledoit and Wolf. Also returns the share that they keep.
    """
    width, diagonal, rows = len(h), mx.diagonal(h), mx.maximum(rows, 1)
    scale, live = mx.rsqrt(nonzero(diagonal)), (diagonal > 0).sum()
    correlations = squared_norms(h * scale * scale[:, None]).sum() - live
    chance = mx.minimum(1, live * (live - 1) / rows / mx.maximum(correlations, 1e-6))
    # A few strong correlations hide the rest from that test, and a sample of few rows misses most directions.
    kept = (1 - chance) * rows / (rows + _PRIOR_ROWS_PER_COLUMN * width)
    own = rows / (rows + _DIAGONAL_PRIOR_ROWS)
    diagonal, kept = own * diagonal + (1 - own) * diagonal.mean(), own * kept
    columns, h = mx.arange(width), h * kept
    h[columns, columns] = diagonal
    return h, kept


@dataclass(frozen=True)
class _Pooled:
    """Input statistics of all tokens that reach a MoE layer, whichever experts they go to."""

    h: mx.array
    """The mean of xxᵀ."""
    repair: mx.array | None


def _pooled(rows: InputRows) -> _Pooled:
    sums, parts = _Sums(rows.x.shape[1]), -(-len(rows.x) // _POOLED_ROWS)
    for start in range(parts):
        source = None if rows.source is None else rows.source[start::parts]
        sums.add(InputRows(0, rows.x[start::parts], source, None, slice(0)), True)
        mx.eval(sums.strips, sums.drift)
    h, kept = shrunk(sums.h(), len(rows.x))
    repair = (
        None
        if sums.drift is None
        else factor(h[None], math.gcd(len(h), 64)).solve(kept * sums.drift[None])[0]
    )
    mx.eval(h := h / len(rows.x), repair)
    return _Pooled(h, repair)


def _measure(
    linears: Linears, experts: Sequence[int], pooled: _Pooled | None, resources: Resources
) -> LayerStats:
    _, outputs, width = linears.shape
    narrow = linears.counts is None and len(linears.weights) == 1 and 2 * outputs < width
    sums: dict[int, _Sums] = defaultdict(
        partial(_Sums, width, next(iter(linears.weights.values()))[0] if narrow else None)
    )
    for piece in linears.rows(experts, False):
        for rows in piece:
            sums[rows.expert].add(rows, not (linears.tied or pooled))
        mx.eval([(sums[rows.expert].strips, sums[rows.expert].drift) for rows in piece])
    h, drifts = mx.stack([sums[e].h() for e in experts]), [sums[e].drift for e in experts]
    drift = None
    if any(found is not None for found in drifts):
        drift = mx.stack([mx.zeros((width, width)) if found is None else found for found in drifts])
    if linears.counts is None:
        h, kept = shrunk(resources.ranks.sum(h[0]), resources.ranks.sum(mx.array(sums[0].count, mx.float32)))
        h, drift = h[None], None if drift is None else kept * resources.ranks.sum(drift)
    elif pooled is not None:
        h = h + PRIOR_TOKENS * pooled.h
    else:
        counts = mx.stack([mx.array(sums[e].count) for e in experts])
        energy = mx.diagonal(h, 0, 1, 2) / mx.maximum(counts, 1)[:, None]
        h = h + PRIOR_TOKENS / 2 * (energy + energy.mean(-1, keepdims=True))[:, None] * mx.eye(width)
        drift = None if drift is None else EXPERT_ERROR_WEIGHT * drift
    return LayerStats(experts, h, drift, TIED_DAMPING if linears.tied else DAMPING, pooled and pooled.repair)


def map_layer_stats(
    use: Callable[[LayerStats], Output], linears: Linears, experts: Sequence[int], resources: Resources
) -> list[Output]:
    """Call `use` on the statistics of `experts`, in chunks that the solver has room for."""
    pooled = None if linears.unrouted is None else _pooled(linears.unrouted)
    mx.eval(linears.weights)

    def of_chunk(chunk: Sequence[int]) -> Output:
        stats = _measure(linears, chunk, pooled, resources)
        mx.eval(stats.hessian, stats.input_error)
        return use(stats)

    return evaluate_each(
        of_chunk,
        resources.budget.chunks(experts, *linears.shape[1:]),
        resources.budget.solvers(*linears.shape[1:]),
    )


class RouteLog:
    """For a walk over windows of tokens. Make one before the loop, and ask for `routing` after it."""

    def __init__(self, walk: Walk) -> None:
        self._batches = walk.batches
        self._length = max(batch.inputs.shape[1] for batch in walk.batches)
        self._routes: dict[str, list[np.ndarray]] = defaultdict(list)
        stacks = {path: walk.schedule.stacks(path)[0] for path in walk.schedule.moe_top_k}
        self._experts = {path: len(walk.weights.modules[stack].weight) for path, stack in stacks.items()}
        walk.on_route = self._add

    def _add(self, number: int, path: str, chosen: mx.array) -> None:
        tokens = self._batches[number].inputs
        if path in self._experts and tokens.shape[1] == self._length and len(chosen) == tokens.size:
            self._routes[path].extend(np.array(chosen).astype(np.int16).reshape(*tokens.shape, -1))

    def routing(self) -> dict[str, Routing]:
        return {
            path: measure_routing(np.stack(windows[:_ROUTED_WINDOWS]), self._experts[path])
            for path, windows in self._routes.items()
        }

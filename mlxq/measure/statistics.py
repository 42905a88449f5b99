"""What the solver needs to know of a module's inputs, summed batch by batch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from mlxq.solvers.hessian import DAMPING
from mlxq.solvers.plain import nonzero
from mlxq.walk.resources import Resources
from mlxq.walk.subject import Rows, Stop

LOUDEST = 4.0
"""No row counts for more than this many times the median row's squared norm."""

TIED_DAMPING = 0.1
"""A tied head is also a lookup table, whose every direction matters."""

PRIOR_TOKENS = 3072
"""Every expert starts from this many tokens' worth of what is known without its own."""

_STRIPS, _NARROWEST_STRIP = 4, 256
_POOLED_ROWS = 8192


@dataclass(frozen=True)
class Inputs:
    """Of a dense module or of a chunk of experts, whose inputs are X, and X₀ in the source."""

    experts: Sequence[int]
    h: mx.array
    """XᵀX [E, K, K]"""
    drift: mx.array | None
    """Xᵀ(X₀ − X) [E, K, K], or that times Wᵀ [E, K, N]."""
    damping: float


def squared_norms(x: mx.array) -> mx.array:
    """[..., 1]. On a CPU a product is much faster than a sum."""
    return (x[..., None, :] @ x[..., None])[..., 0]


def muted(x: mx.array, loudest: float = LOUDEST) -> mx.array:
    """Weights [T, 1] for the squares of rows x [T, K], which keep a few huge rows from drowning the rest."""
    energy = squared_norms(x)
    return mx.minimum(1, loudest * nonzero(mx.median(energy)) / nonzero(energy))


def _added(total: mx.array | None, a: mx.array, b: mx.array) -> mx.array:
    return a.T @ b if total is None else mx.addmm(total, a.T, b)


class _Sums:
    """XᵀX is symmetric, so only strips of it from the diagonal rightwards are summed."""

    def __init__(self, width: int, projection: mx.array | None = None) -> None:
        self._width, self._projection = width, projection
        self._step = -(-width // max(1, min(_STRIPS, width // _NARROWEST_STRIP)))
        self.strips: dict[int, mx.array] = {}
        self.drift: mx.array | None = None
        self.count: mx.array | float = 0.0

    def add(self, rows: Rows, drift: bool) -> None:
        weights = muted(rows.x) if rows.weights is None else muted(rows.x) * rows.weights[:, None]
        x = rows.x * (root := mx.sqrt(weights))
        for start in range(0, self._width, self._step):
            self.strips[start] = _added(
                self.strips.get(start), x[:, start : start + self._step], x[:, start:]
            )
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


def _pooled(x: mx.array) -> mx.array:
    """The mean of xxᵀ."""
    sums, parts = _Sums(x.shape[1]), -(-len(x) // _POOLED_ROWS)
    for start in range(parts):
        sums.add(Rows(0, x[start::parts], None, None, slice(0)), False)
        mx.eval(sums.strips)
    return sums.h() / len(x)


def _measure(stop: Stop, experts: Sequence[int], pooled: mx.array | None, resources: Resources) -> Inputs:
    _, outputs, width = stop.shape
    narrow = stop.counts is None and len(stop.weights) == 1 and 2 * outputs < width
    sums: dict[int, _Sums] = defaultdict(
        partial(_Sums, width, next(iter(stop.weights.values()))[0] if narrow else None)
    )
    for piece in stop.rows(experts, False):
        for rows in piece:
            sums[rows.expert].add(rows, not stop.tied)
        mx.eval([(sums[rows.expert].strips, sums[rows.expert].drift) for rows in piece])
    h, drifts = mx.stack([sums[e].h() for e in experts]), [sums[e].drift for e in experts]
    drift = None
    if any(found is not None for found in drifts):
        drift = mx.stack([mx.zeros((width, width)) if found is None else found for found in drifts])
    if stop.counts is None:
        h, drift = resources.ranks.sum(h), None if drift is None else resources.ranks.sum(drift)
    elif pooled is not None:
        h = h + PRIOR_TOKENS * pooled
    else:
        counts = mx.stack([mx.array(sums[e].count) for e in experts])
        energy = mx.diagonal(h, 0, 1, 2) / mx.maximum(counts, 1)[:, None]
        h = h + PRIOR_TOKENS / 2 * (energy + energy.mean(-1, keepdims=True))[:, None] * mx.eye(width)
    return Inputs(experts, h, drift, TIED_DAMPING if stop.tied else DAMPING)


def inputs_of(stop: Stop, experts: Sequence[int], resources: Resources) -> Iterator[Inputs]:
    """The statistics of `experts`, as many at a time as the solver has room for."""
    pooled = None if stop.unrouted is None else _pooled(stop.unrouted)
    for chunk in resources.budget.chunks(experts, *stop.shape[1:]):
        inputs = _measure(stop, chunk, pooled, resources)
        mx.eval(inputs.h, inputs.drift)
        yield inputs
        del inputs

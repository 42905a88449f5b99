"""A solved block, tuned by gradient so that its output comes closer to the source's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers

from mlxq.calibration import walk
from mlxq.calibration.lockstep import Call
from mlxq.calibration.statistics import muted, rows_of
from mlxq.packing import Packed, pack, unpack
from mlxq.solvers.plain import as_stored, overflows

GRADIENT_TOKENS = 16384
"""The most tokens of the backward pass that says which errors reach the logits."""

STEP_TOKENS = 1024
HELD_OUT = 8
"""One batch in this many is kept from the tuning, to judge it."""


@dataclass(frozen=True)
class Tuning:
    """The settings of a recipe's `$tuning`, under AutoRound's names."""

    iters: int
    """Steps for each block."""
    lr: float
    """The first step of a code's offset, in codes. Both rates fall linearly to zero."""
    minmax_lr: float
    """The first step of a scale and a bias, as a share of the scale and of half the range."""

    @staticmethod
    def of(iters: int = 16, lr: float | None = None, minmax_lr: float | None = None) -> "Tuning":
        """Fill in the defaults. A move by chance undoes the error feedback, and chance grows with √iters."""
        root = max(iters, 1) ** 0.5
        return Tuning(
            iters, 0.24 / root if lr is None else lr, 0.012 / root if minmax_lr is None else minmax_lr
        )


@dataclass(frozen=True)
class Target:
    """What one call of the quantized block should return."""

    call: Call
    output: mx.array


class _Knobs:
    """A quantized weight as a function of small changes to its codes, scales and biases."""

    def __init__(self, packed: Packed) -> None:
        assert packed.biases is not None
        self._grid, self._dtype = packed.grid, packed.scales.dtype
        self._codes = mx.unflatten(unpack(packed.weight, packed.grid.bits), -1, (-1, packed.grid.group_size))
        self._scale, self._bias = (a.astype(mx.float32)[..., None] for a in (packed.scales, packed.biases))
        self._middle = 2 ** (packed.grid.bits - 1) if packed.grid.symmetric else packed.grid.top / 2

    def zeros(self) -> tuple[mx.array, mx.array]:
        return mx.zeros(self._codes.shape), mx.zeros((2, *self._scale.shape))

    def _parts(self, offsets: mx.array, grid: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        moved = mx.clip(self._codes + offsets + 0.5, 0, self._grid.top).astype(mx.uint8)
        codes = mx.stop_gradient(moved - offsets) + offsets  # rounding passes the gradient straight through
        # A weight as a whole keeps its size, or the squared error would shrink it again: see `restore_gain`.
        stretch = grid[0] - grid[0].mean((-3, -2), keepdims=True)
        scale = self._scale * (1 + stretch)
        shift = -stretch if self._grid.symmetric else grid[1] - stretch
        return codes, scale, self._bias + shift * self._middle * self._scale

    def weight(self, offsets: mx.array, grid: mx.array) -> mx.array:
        codes, scale, bias = self._parts(offsets, grid)
        return (codes * scale + bias).flatten(-2)

    def packed(self, offsets: mx.array, grid: mx.array) -> Packed:
        codes, scale, bias = self._parts(offsets, grid)
        stored = (a[..., 0].astype(self._dtype) for a in as_stored(scale, bias, self._grid, self._dtype))
        return Packed(self._grid, pack((codes + 0.5).flatten(-2), self._grid.bits), *stored)


def _loss(target: Target, metric: mx.array | None) -> mx.array:
    miss = rows_of(walk.hidden(target.call.copy().run()) - target.output)
    energy = (miss * (miss if metric is None else miss @ metric)).sum(-1)
    return energy @ muted(rows_of(target.output))[:, 0]


def tune_block(
    block: nn.Module,
    modules: Mapping[str, nn.Module],
    start: Mapping[str, Packed],
    targets: Sequence[Target],
    metric: mx.array | None,
    settings: Tuning,
) -> dict[str, Packed] | None:
    """Tuned weights for the `modules` of `block`, or None if they are no better on the held-out targets.

    `metric` [D, D] weighs the directions of the block's output. The modules are left with the better weights.
    """
    held = max(1, len(targets) // HELD_OUT)
    training, judges = targets[:-held], targets[-held:]

    def judge(weights: Mapping[str, Packed]) -> float:
        for path, packed in weights.items():
            modules[path].weight = packed.decode()
        return sum(float(_loss(target, metric)) for target in judges)

    before = judge(start)
    if not (training and before and settings.iters):
        return None
    knobs = [_Knobs(packed) for packed in start.values()]
    offsets, grids = map(list, zip(*(k.zeros() for k in knobs), strict=True))

    def loss(offsets: list[mx.array], grids: list[mx.array], target: Target) -> mx.array:
        for path, k, offset, grid in zip(start, knobs, offsets, grids, strict=True):
            modules[path].weight = k.weight(offset, grid)
        return _loss(target, metric) / before

    rate = optimizers.linear_schedule(settings.minmax_lr, 0, settings.iters)
    adam = optimizers.Adam(rate, eps=1e-12, bias_correction=True)
    block.train()  # recurrent layers then use operations that have gradients
    for step in range(settings.iters):
        by_offset, by_grid = mx.grad(loss, (0, 1))(offsets, grids, training[step % len(training)])
        # Offsets follow the sign alone, as in AutoRound: Adam would hold two more copies of the block.
        stride = settings.lr * (1 - step / settings.iters)
        offsets = [offset - stride * mx.sign(slope) for offset, slope in zip(offsets, by_offset, strict=True)]
        grids = adam.apply_gradients({"all": by_grid}, {"all": grids})["all"]
        mx.eval(offsets, grids, adam.state)
    block.eval()
    tuned = {path: k.packed(*p) for path, k, *p in zip(start, knobs, offsets, grids, strict=True)}
    after = judge(tuned)
    if after < before and not any(map(overflows, tuned.values())):
        return tuned
    judge(start)
    return None

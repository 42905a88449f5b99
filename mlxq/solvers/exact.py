"""Finds the grid that weights already lie on, so that they can be packed with no loss.

MLX's CPU back end rounds `scale * code` to the weight's dtype and then the sum with the bias; its GPU back
ends round once. A fit is exact only if both give every weight back, and both are computed here on any device.

A group's smallest or largest value is taken as the bias. What is unknown is the number of steps between
the two, and the last bits of the scale; both are searched, likeliest first, on the groups not yet solved.
"""

import mlx.core as mx
import numpy as np

from mlxq.device.kernels import evaluate_each
from mlxq.grid import Grid
from mlxq.packing import Packed, pack, unpack
from mlxq.solvers.plain import CHUNK, nonzero, paired_chunks

_NUDGES = (0, -1, 1, -2, 2)
"""Units in the last place by which a stored scale may differ from the one that its values suggest."""
_SAMPLE = 64
"""Groups that are looked at before any search."""


def _dequantized(codes: mx.array, scale: mx.array, bias: mx.array) -> tuple[mx.array, mx.array]:
    """`scale * code + bias` in the dtype of `scale`, rounded once and rounded twice."""
    dtype = scale.dtype
    codes, scale, bias = (a.astype(mx.float32) for a in (codes, scale, bias))
    product = codes * scale
    if dtype != mx.float32:
        return (product + bias).astype(dtype), (product.astype(dtype) + bias).astype(dtype)
    # There is no wider type on a GPU, so what each of the two roundings lost is found and added back.
    high = (scale.view(mx.uint32) & mx.array(0xFFFFF000, mx.uint32)).view(mx.float32)
    twice = product + bias
    part = twice - product
    lost = (codes * high - product) + codes * (scale - high) + ((product - (twice - part)) + (bias - part))
    return twice + lost, twice


def _same(rows: mx.array, packed: Packed) -> mx.array:
    if packed.biases is None:
        return mx.all(packed.dequantize(rows.dtype) == rows)
    groups = rows.reshape(-1, packed.grid.group_size)
    codes = unpack(packed.weight, packed.grid.bits).reshape(groups.shape)
    once, twice = _dequantized(codes, packed.scales.reshape(-1, 1), packed.biases.reshape(-1, 1))
    return mx.all((once.astype(rows.dtype) == groups) & (twice.astype(rows.dtype) == groups))


def is_exact(weight: mx.array, packed: Packed) -> bool:
    """Whether every back end of MLX gives back every value of `weight`. -0.0 equals 0.0."""
    # Either may still be on disk, and Metal's watchdog stops GPU work that waits for a read.
    mx.eval(weight, packed.arrays())
    chunks = paired_chunks(weight, packed)
    return bool(_same(*chunks[0])) and all(evaluate_each(lambda pair: _same(*pair), chunks[1:]))


def _may_fit(groups: mx.array, grid: Grid) -> bool:
    """False if a sample of the groups [M, G] has too many values for `grid`, or two that are too close."""
    sample = np.sort(np.asarray(groups[:: -(-len(groups) // _SAMPLE)].astype(mx.float32)))
    gaps = np.diff(sample)
    # Each of the two roundings may halve a step, and the range is rounded too.
    least = (sample[:, -1:] - sample[:, :1]) / (8 * grid.top)
    return bool(((gaps > 0).sum(-1) <= grid.top).all() and ((gaps == 0) | (gaps >= least)).all())


def _candidates(
    w: mx.array, steps: list[int], grid: Grid, dtype: mx.Dtype, wide: bool
) -> tuple[mx.array, mx.array]:
    """Scales and biases [C, M, 1] to try on the groups w [M, G]."""
    low, high = w.min(-1, keepdims=True), w.max(-1, keepdims=True)
    if grid.integer_zero:
        low, high, dtype = mx.minimum(low, 0), mx.maximum(high, 0), mx.float16
    counts = mx.array(steps, mx.float32)[:, None, None, None]
    if grid.symmetric:
        origin = mx.zeros((2, *low.shape))
        scale = mx.stack([mx.maximum(-low, high), mx.minimum(low, -high)]) / counts
    else:
        origin = mx.stack([low, high] if wide and not grid.integer_zero else [low])
        scale = (low + high - 2 * origin) / counts
    scale = scale.astype(dtype)
    if wide:
        integer = mx.int16 if dtype.size == 2 else mx.int32
        nudges = mx.array(_NUDGES, integer).reshape(-1, 1, 1, 1, 1)
        scale = (mx.contiguous(scale).view(integer) + nudges).view(dtype)
    if grid.integer_zero:
        scale = scale.astype(mx.float32)
    if grid.symmetric:
        bias = scale * -(2 ** (grid.bits - 1))
    elif grid.integer_zero:
        bias = scale * -mx.clip(mx.round(-origin / nonzero(scale)), 0, grid.top)
    else:
        bias = mx.broadcast_to(origin.astype(dtype), scale.shape)
    return scale.reshape(-1, len(w), 1), bias.reshape(-1, len(w), 1)


def _attempt(
    groups: mx.array, steps: list[int], grid: Grid, wide: bool, proven: bool
) -> tuple[mx.array, list[mx.array]]:
    """Which of the groups [M, G] some candidate solves, and that candidate's codes, scale and bias."""
    w = groups.astype(mx.float32)
    scale, bias = _candidates(w, steps, grid, groups.dtype, wide)
    position = (w - bias) / nonzero(scale.astype(mx.float32))

    def decode(shift: float) -> tuple[mx.array, mx.array]:
        codes = mx.clip(position + (0.5 + shift), 0, grid.top).astype(mx.uint8)
        once, twice = (values.astype(groups.dtype) == groups for values in _dequantized(codes, scale, bias))
        return codes, once & twice if proven else once | twice

    codes, right = decode(0)
    if wide and grid.bits >= 6:  # steps as fine as the dtype's own rounding, which may hide the true code
        for shift in (-1, 1):
            others, also = decode(shift)
            codes, right = mx.where(right, codes, others), right | also
    solved = right.all(-1)
    choice = solved.argmax(0) * len(w) + mx.arange(len(w))
    return solved.any(0), [a.flatten(0, 1)[choice] for a in (codes, scale, bias)]


def _fit_groups(groups: mx.array, grid: Grid, proven: bool) -> list[mx.array] | None:
    most = 2 ** (grid.bits - 1) if grid.symmetric else grid.top
    # Two steps hold ternary and binary groups alike.
    solved, found = _attempt(groups, [min(2, most)], grid, wide=False, proven=proven)
    unsolved = np.flatnonzero(~np.asarray(solved))
    steps = list(range(most, 0, -1))
    while len(unsolved):
        if not steps:
            return None
        count = max(1, CHUNK // (2 * len(_NUDGES) * len(unsolved) * grid.group_size))
        rows = mx.array(unsolved)
        solved, better = _attempt(groups[rows], steps[:count], grid, wide=True, proven=proven)
        for array, update in zip(found, better, strict=True):
            array[rows] = update
        mx.eval(found)
        unsolved, steps = unsolved[~np.asarray(solved)], steps[count:]
    mx.eval(found)
    return found


def _fit_affine(weight: mx.array, grid: Grid, proven: bool) -> Packed | None:
    """Without `proven`, a value need come back under only one of the two roundings."""
    groups = weight.reshape(-1, grid.group_size)
    parts, start = [], 0
    while start < len(groups):
        end = start + min(max(2, 8 * start), CHUNK // grid.group_size)
        if (part := _fit_groups(groups[start:end], grid, proven)) is None:
            return None
        parts.append(part)
        start = end
    codes, scales, biases = (
        mx.concatenate(a).reshape(*weight.shape[:-1], -1) for a in zip(*parts, strict=True)
    )
    packed = Packed(grid, pack(codes, grid.bits), scales, biases)
    mx.eval(packed.arrays())
    return packed


def _fit_float(weight: mx.array, grid: Grid) -> Packed | None:
    for part in (weight.reshape(-1, weight.shape[-1])[:1], weight):
        if not is_exact(part, packed := Packed(grid, *mx.quantize(part, **grid.entry()))):
            return None
    return packed


def fit_exact(weight: mx.array, grid: Grid) -> Packed | None:
    """`weight` [..., K] on `grid` with no loss, or None. Ordinary weights fail on a small sample."""
    if grid.mode != "affine":
        return _fit_float(weight, grid)
    if not _may_fit(weight.reshape(-1, grid.group_size), grid):
        return None
    packed = _fit_affine(weight, grid, proven=True)
    return packed if packed and is_exact(weight, packed) else None


def recover_grid(weight: mx.array, grid: Grid) -> Packed | None:
    """As `fit_exact`, or else the grid that `weight` was dequantized from by one of the two roundings.

    That is far closer than any new rounding, but it is not lossless.
    """
    if grid.mode != "affine":
        return _fit_float(weight, grid)
    if not _may_fit(weight.reshape(-1, grid.group_size), grid):
        return None
    return _fit_affine(weight, grid, proven=True) or _fit_affine(weight, grid, proven=False)

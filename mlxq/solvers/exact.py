"""The grid that weights already lie on, proven with MLX's own dequantization.

A group's smallest or largest value is taken as the bias. What is unknown is the number of steps between
the two, and the last bits of the scale; both are searched, likeliest first, on the groups not yet solved.
"""

import mlx.core as mx
import numpy as np

from mlxq.device.kernels import evaluate_each
from mlxq.grid import Grid
from mlxq.packing import Packed, pack
from mlxq.solvers.plain import CHUNK, nonzero, paired_chunks

_NUDGES = (0, -1, 1, -2, 2)
"""Units in the last place by which a stored scale may differ from the one that its values suggest."""


def is_exact(weight: mx.array, packed: Packed) -> bool:
    """Whether MLX gives back every value of `weight`. -0.0 equals 0.0."""
    chunks = paired_chunks(weight, packed)

    def same(pair: tuple[mx.array, Packed]) -> mx.array:
        return mx.all(pair[1].dequantize(weight.dtype) == pair[0])

    return bool(same(chunks[0])) and bool(mx.stack(evaluate_each(same, chunks)).all())


def _candidates(
    w: mx.array, steps: list[int], grid: Grid, dtype: mx.Dtype, wide: bool
) -> tuple[mx.array, mx.array]:
    """Scales and biases [C, M, 1] to try on the groups w [M, G]."""
    low, high = w.min(-1, keepdims=True), w.max(-1, keepdims=True)
    counts = mx.array(steps, mx.float32)[:, None, None, None]
    if grid.symmetric:
        origin = mx.zeros((2, *low.shape))
        scale = mx.stack([mx.maximum(-low, high), mx.minimum(low, -high)]) / counts
    else:
        origin = mx.stack([low, high] if wide else [low])
        scale = (low + high - 2 * origin) / counts
    scale = scale.astype(dtype)
    if wide:
        integer = mx.int16 if dtype.size == 2 else mx.int32
        nudges = mx.array(_NUDGES, integer).reshape(-1, 1, 1, 1, 1)
        scale = (mx.contiguous(scale).view(integer) + nudges).view(dtype)
    bias = (
        scale * -(2 ** (grid.bits - 1))
        if grid.symmetric
        else mx.broadcast_to(origin.astype(dtype), scale.shape)
    )
    return scale.reshape(-1, len(w), 1), bias.reshape(-1, len(w), 1)


def _attempt(groups: mx.array, steps: list[int], grid: Grid, wide: bool) -> tuple[mx.array, list[mx.array]]:
    """Which of the groups [M, G] some candidate solves, and that candidate's codes, scale and bias."""
    w = groups.astype(mx.float32)
    scale, bias = _candidates(w, steps, grid, groups.dtype, wide)
    position = (w - bias) / nonzero(scale.astype(mx.float32))

    def decode(shift: float) -> tuple[mx.array, mx.array]:
        codes = mx.clip(position + (0.5 + shift), 0, grid.top).astype(mx.uint8)
        return codes, mx.dequantize(codes.view(mx.uint32), scale, bias, grid.group_size, 8) == groups

    codes, right = decode(0)
    if wide and grid.bits >= 6:  # steps as fine as the dtype's own rounding, which may hide the true code
        for shift in (-1, 1):
            others, also = decode(shift)
            codes, right = mx.where(right, codes, others), right | also
    solved = right.all(-1)
    choice = solved.argmax(0) * len(w) + mx.arange(len(w))
    return solved.any(0), [a.flatten(0, 1)[choice] for a in (codes, scale, bias)]


def _fit_groups(groups: mx.array, grid: Grid) -> list[mx.array] | None:
    most = 2 ** (grid.bits - 1) if grid.symmetric else grid.top
    # Two steps hold ternary and binary groups alike.
    solved, found = _attempt(groups, [min(2, most)], grid, wide=False)
    unsolved = np.flatnonzero(~np.asarray(solved))
    steps = list(range(most, 0, -1))
    while len(unsolved):
        if not steps:
            return None
        count = max(1, CHUNK // (2 * len(_NUDGES) * len(unsolved) * grid.group_size))
        rows = mx.array(unsolved)
        solved, better = _attempt(groups[rows], steps[:count], grid, wide=True)
        for array, update in zip(found, better, strict=True):
            array[rows] = update
        mx.eval(found)
        unsolved, steps = unsolved[~np.asarray(solved)], steps[count:]
    mx.eval(found)
    return found


def fit_exact(weight: mx.array, grid: Grid) -> Packed | None:
    """`weight` [..., K] on `grid` with no loss, or None. Ordinary weights fail on their first groups."""
    if grid.mode != "affine":
        probe = weight.reshape(-1, weight.shape[-1])[:1]
        if not is_exact(probe, Packed(grid, *mx.quantize(probe, **grid.entry()))):
            return None
        packed = Packed(grid, *mx.quantize(weight, **grid.entry()))
    else:
        groups = weight.reshape(-1, grid.group_size)
        if len(np.unique(np.asarray(groups[0].astype(mx.float32)))) > 2**grid.bits:
            return None
        parts, start = [], 0
        while start < len(groups):
            end = start + min(max(2, 8 * start), CHUNK // grid.group_size)
            if (part := _fit_groups(groups[start:end], grid)) is None:
                return None
            parts.append(part)
            start = end
        codes, scales, biases = (
            mx.concatenate(a).reshape(*weight.shape[:-1], -1) for a in zip(*parts, strict=True)
        )
        packed = Packed(grid, pack(codes, grid.bits), scales, biases)
    mx.eval(packed.arrays())
    return packed if is_exact(weight, packed) else None

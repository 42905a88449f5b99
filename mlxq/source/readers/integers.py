"""What the integer formats share: `w = scale * (code - zero)` per group of a row."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlxq.grid import AFFINE_BITS, AFFINE_GROUPS, Grid
from mlxq.packing import Packed, unpack
from mlxq.source.readers.encoded import Encoded, Tensors, ceil_div, spread


@dataclass(frozen=True)
class Integers:
    """MLX's words [..., N, K * bits / 32], with scales and zeros [..., N, G] of any dtype."""

    words: mx.array
    scales: mx.array
    zeros: mx.array


def codes_of(words: mx.array, bits: int, count: int) -> mx.array:
    """The first `count` codes of each row's bit stream, which may end in the middle of a word."""
    if short := -words.shape[-1] % bits:
        words = mx.pad(words, [(0, 0)] * (words.ndim - 1) + [(0, short)])
    return unpack(words, bits)[..., :count]


def holding_grid(bits: int, group: int, width: int, symmetric: bool) -> Grid | None:
    """The largest MLX group that never straddles two of the source's."""
    sizes = [size for size in AFFINE_GROUPS if group % size == 0 and width % size == 0]
    return Grid(bits, max(sizes), symmetric=symmetric) if sizes and bits in AFFINE_BITS else None


def integer_weight(
    family: str,
    shape: tuple[int, ...],
    parts: tuple[str, ...],
    read: Callable[[Tensors], Integers],
    *,
    bits: int,
    group: int | None,
    symmetric: bool,
    order: str | None = None,
    shuffled: bool = False,
) -> Encoded:
    """`group` is None for a scale a row. `order` names a `g_idx`, and `shuffled` says that it matters."""
    width = shape[-1]
    label = f"{family} {bits}-bit " + (f"g{group}" if group else "per row")
    group = min(group or width, width)
    groups = ceil_div(width, group)
    grid = None if shuffled else holding_grid(bits, group, width, symmetric)

    def decode(tensors: Tensors) -> mx.array:
        stored = read(tensors)
        codes = codes_of(stored.words, bits, width).astype(mx.float32)
        scales, zeros = stored.scales.astype(mx.float32), stored.zeros.astype(mx.float32)
        if shuffled and order:
            # Whole rows gather far faster than single values.
            scales, zeros = (mx.contiguous(a.T)[tensors[order]].T for a in (scales, zeros))
        elif groups * group == width:
            codes = mx.unflatten(codes, -1, (groups, group))
            scales, zeros = scales[..., None], zeros[..., None]
        else:
            scales, zeros = (spread(a, group, width) for a in (scales, zeros))
        return ((codes - zeros) * scales).reshape(shape)

    def packed(tensors: Tensors, dtype: mx.Dtype) -> Packed:
        assert grid
        stored = read(tensors)
        scales = stored.scales.astype(dtype)
        biases = (-stored.zeros.astype(mx.float32) * scales.astype(mx.float32)).astype(dtype)
        times, count = group // grid.group_size, width // grid.group_size
        return Packed(grid, mx.contiguous(stored.words), *(spread(a, times, count) for a in (scales, biases)))

    label += ", shuffled g_idx" if shuffled else ""
    return Encoded(label, shape, parts, decode, grid, packed if grid else None)

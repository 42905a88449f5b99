"""The passes that plain rounding makes over every weight, in any float dtype. Groups are [G, size].

MLX's CPU back end spends a nanosecond a weight on each step of them. There NumPy makes the same steps, on
pieces that fit the processor's cache, and gives the same codes.
"""

import mlx.core as mx
import numpy as np

from mlxq.device import on_cpu

_PIECE = 1 << 16


def _pieces(groups: mx.array) -> list[slice]:
    step = _PIECE // groups.shape[1]
    return [slice(start, start + step) for start in range(0, len(groups), step)]


def _ordered(bits: np.ndarray) -> np.ndarray:
    """Floats' bit patterns as integers that sort as the floats do, or the way back."""
    return bits ^ ((bits >> (8 * bits.itemsize - 1)) & np.iinfo(bits.dtype).max)


def all_finite(array: mx.array) -> bool:
    if not on_cpu() or array.itemsize > 4:
        return bool(mx.isfinite(array).all())
    signed, unsigned = (mx.int16, mx.uint16) if array.itemsize == 2 else (mx.int32, mx.uint32)
    values, limits = mx.contiguous(array).reshape(-1), mx.array([mx.inf, -mx.inf], array.dtype)
    # As signed integers, +inf and its NaNs are the largest; as unsigned ones, -inf and its NaNs.
    return all(
        np.asarray(values.view(kind)).max() < np.asarray(limits.view(kind))[i]
        for i, kind in enumerate((signed, unsigned))
    )


def extremes(groups: mx.array) -> tuple[mx.array, mx.array]:
    """The least and the greatest value [G, 1] of each group, in float32."""
    if not on_cpu():
        return groups.min(-1, keepdims=True).astype(mx.float32), groups.max(-1, keepdims=True).astype(
            mx.float32
        )
    bits, size = np.asarray(groups.view(mx.int16 if groups.itemsize == 2 else mx.int32)), groups.shape[1]
    found = np.empty((2, len(groups), 1), bits.dtype)
    for rows in _pieces(groups):
        keys = _ordered(bits[rows].ravel())
        starts = np.arange(0, keys.size, size)  # on short rows, integers reduce far faster than floats
        found[:, rows, 0] = np.minimum.reduceat(keys, starts), np.maximum.reduceat(keys, starts)
    both = mx.array(_ordered(found)).view(groups.dtype).astype(mx.float32)
    return both[0], both[1]


def nearest_codes(groups: mx.array, scale: mx.array, bias: mx.array, top: int) -> tuple[mx.array, mx.array]:
    """The uint8 codes for a nonzero `scale` and a `bias` [G, 1], and the summed squared error and norm."""
    if not on_cpu():
        w = groups.astype(mx.float32)
        position = (w - bias) / scale
        nearest = mx.clip(mx.round(position), 0, top)
        sums = mx.square((position - nearest) * scale).sum(), mx.square(w).sum()
        return nearest.astype(mx.uint8), mx.stack(list(sums))
    brain = groups.dtype == mx.bfloat16  # NumPy lacks it, but it is the upper half of a float32
    values = np.asarray(groups.view(mx.uint16) if brain else groups.astype(mx.float32))
    scales, biases = np.asarray(scale), np.asarray(bias)
    codes, error, norm = np.empty(groups.shape, np.uint8), 0.0, 0.0
    with np.errstate(all="ignore"):  # callers check for overflow
        for rows in _pieces(groups):
            x: np.ndarray = values[rows].astype(np.uint32 if brain else np.float32)
            x = np.left_shift(x, 16, out=x).view(np.float32) if brain else x
            norm += float(np.vdot(x, x))
            x -= biases[rows]
            x /= scales[rows]
            whole = np.rint(x)
            codes[rows] = whole.clip(0, top, out=whole)
            x -= whole
            error += float(np.vecdot(x, x) @ np.square(scales[rows, 0]))
    return mx.array(codes), mx.array([error, norm])

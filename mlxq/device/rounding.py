"""The passes that plain rounding makes over every weight, in any float dtype.

MLX's CPU back end spends a nanosecond a weight on each step of them. There NumPy makes the same steps, on
pieces that fit the processor's cache, and gives the same codes.
"""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from mlxq.device import stand_ins
from mlxq.packing import pack

GridFitter = Callable[[mx.array, mx.array], tuple[mx.array, mx.array]]
"""From the least and greatest values of the groups to their scales and biases, all float32 [G, 1]."""

_PIECE = 1 << 17


def all_finite(array: mx.array) -> bool:
    if not stand_ins() or array.itemsize > 4:
        return bool(mx.isfinite(array).all())
    signed, unsigned = (mx.int16, mx.uint16) if array.itemsize == 2 else (mx.int32, mx.uint32)
    values, limits = mx.contiguous(array).reshape(-1), mx.array([mx.inf, -mx.inf], array.dtype)
    # As signed integers, +inf and its NaNs are the largest; as unsigned ones, -inf and its NaNs.
    return all(
        np.asarray(values.view(kind)).max() < np.asarray(limits.view(kind))[i]
        for i, kind in enumerate((signed, unsigned))
    )


def _widened(values: np.ndarray) -> np.ndarray:
    """A float32 copy. NumPy lacks bfloat16, so that comes as uint16: the upper half of a float32."""
    if values.dtype == np.uint16:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32)


def _turn(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Transpose groups to columns, where NumPy is faster. Also returns each one's min and max."""
    x = _widened(columns := groups.T.copy())
    return columns, np.stack([x.min(0), x.max(0)])


def _round_columns(
    columns: np.ndarray, scale: np.ndarray, bias: np.ndarray, bits: int
) -> tuple[np.ndarray, float, float]:
    """The uint8 codes of the groups [size, G], and their squared error and norm."""
    with np.errstate(all="ignore"):  # callers check for overflow
        x = _widened(columns)
        norm = np.vdot(x, x)
        x -= bias
        x /= scale
        codes = np.rint(x)
        x -= codes.clip(0, 2**bits - 1, out=codes)
        x *= scale
        return codes.astype(np.uint8), float(np.vdot(x, x)), float(norm)


def _pack_columns(codes: np.ndarray, bits: int) -> mx.array:
    """`pack` for uint8 codes [size, G]. 32 codes fill `bits` words."""
    runs = codes.reshape(-1, 32, codes.shape[1])
    words = np.zeros((len(runs), bits, codes.shape[1]), np.uint32)
    for i in range(32):
        word, shift = divmod(i * bits, 32)
        words[:, word] |= np.left_shift(runs[:, i], shift, dtype=np.uint32)
        if shift + bits > 32:
            words[:, word + 1] |= runs[:, i] >> (32 - shift)
    return mx.array(words.reshape(-1, codes.shape[1]).T.copy())


def _round_with_numpy(
    groups: mx.array, fit: GridFitter, bits: int
) -> tuple[mx.array, mx.array, mx.array, mx.array]:
    values = np.asarray(groups.view(mx.uint16) if groups.dtype == mx.bfloat16 else groups.astype(mx.float32))
    step = _PIECE // groups.shape[1]
    pieces = [slice(start, start + step) for start in range(0, len(values), step)]
    columns, ends = zip(*(_turn(values[some]) for some in pieces), strict=True)
    scale, bias = fit(*(mx.array(end[:, None]) for end in np.concatenate(ends, axis=1)))
    steps, biases = np.asarray(mx.stack([scale + (scale == 0), bias]))[..., 0]
    parts = (
        _round_columns(x, steps[some], biases[some], bits) for x, some in zip(columns, pieces, strict=True)
    )
    codes, errors, norms = zip(*parts, strict=True)
    return (
        _pack_columns(np.concatenate(codes, axis=1), bits),
        scale,
        bias,
        mx.array([sum(errors), sum(norms)]),
    )


def round_groups(
    groups: mx.array, fit: GridFitter, bits: int
) -> tuple[mx.array, mx.array, mx.array, mx.array]:
    """Round the groups [G, size] to the nearest points of the grids that `fit` gives them.

    Returns the packed codes [G, size * bits / 32], the scales and biases, and the squared error and norm.
    """
    if stand_ins():
        return _round_with_numpy(groups, fit, bits)
    w = groups.astype(mx.float32)
    scale, bias = fit(w.min(-1, keepdims=True), w.max(-1, keepdims=True))
    step = scale + (scale == 0)
    position = (w - bias) / step
    nearest = mx.clip(mx.round(position), 0, 2**bits - 1)
    sums = mx.stack([mx.square((position - nearest) * step).sum(), mx.square(w).sum()])
    return pack(nearest, bits), scale, bias, sums

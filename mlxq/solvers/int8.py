"""Symmetric int8 with one float32 scale for each index of one axis."""

import mlx.core as mx

_TOP = 127


def _others(array: mx.array, axis: int) -> list[int]:
    return [other for other in range(array.ndim) if other != axis]


def encode(values: mx.array, axis: int) -> tuple[mx.array, mx.array]:
    """Codes in -127..127, and their scales [values.shape[axis]]: absmax / 127, or 1 where that is 0."""
    scales = mx.abs(values).max(axis=_others(values, axis), keepdims=True).astype(mx.float32) / _TOP
    scales = mx.where(scales > 0, scales, 1.0)
    codes = mx.clip(mx.round(values.astype(mx.float32) / scales), -_TOP, _TOP)
    return codes.astype(mx.int8), scales.flatten()


def decode(codes: mx.array, scales: mx.array, axis: int) -> mx.array:
    return codes.astype(mx.float32) * mx.expand_dims(scales, _others(codes, axis))

"""TQ4_1S and TQ3_1S blocks: 32 weights are rotated, and each half is fitted to a Gaussian codebook."""

import mlx.core as mx

from mlxq.packing import pack, unpack

BLOCK = 32
_HALF = BLOCK // 2
_SIGNS = [1.0 if sign == "+" else -1.0 for sign in "+-+-++-+--+-++-+--+-+--+-++-+--+"]
_POSITIVE = (0.128395, 0.388048, 0.656759, 0.942340, 1.256231, 1.618046, 2.069017, 2.732590)
_CENTROIDS = {
    4: (*(-centroid for centroid in reversed(_POSITIVE)), *_POSITIVE),
    3: (-1.996684, -1.291398, -0.740341, -0.247508, 0.230106, 0.725222, 1.277503, 1.988943),
}
_FACTORS = [0.6 * 2.5 ** (i / 15) for i in range(16)]
"""Trial scales, from 0.6 to 1.5 times a half's RMS."""
_REFINEMENTS = 2

_REACH, _BINS = 4, 4096
"""Nearest centroids are looked up in a table over ±4, which none of 16 values of unit RMS can exceed."""
_TINY = 1e-30


def block_bytes(bits: int) -> int:
    return 4 + BLOCK * bits // 8


def _look_up(table: mx.array, indices: mx.array) -> mx.array:
    # On the CPU this is ten times as fast as `table[indices]`.
    return mx.take_along_axis(table[None], indices, axis=1)


def _bins(values: mx.array, scales: mx.array) -> mx.array:
    steps = (_BINS / (2 * _REACH)) / mx.maximum(scales, _TINY)
    return mx.clip(values * steps + _BINS / 2, 0, _BINS - 1).astype(mx.uint16)


def _code_table(centroids: mx.array, factor: float = 1.0) -> mx.array:
    centres = (mx.arange(_BINS) + 0.5) * (2 * _REACH / _BINS) - _REACH
    bounds = (centroids[1:] + centroids[:-1]) * (factor / 2)
    return (centres[None] > bounds[:, None]).sum(axis=0).astype(mx.uint8)


def _fit(halves: mx.array, chosen: mx.array) -> tuple[mx.array, mx.array]:
    """The least-squares scale of each column of [16, M], and the energy that it explains."""
    product = (halves * chosen).sum(axis=0)
    scale = product / (chosen * chosen).sum(axis=0)
    return scale, scale * product


def encode(values: mx.array, bits: int) -> mx.array:
    """Weights [B, 32] as blocks [B, block_bytes]. A scale beyond float16 becomes infinite."""
    rotated = mx.hadamard_transform(values.astype(mx.float32) * mx.array(_SIGNS))
    halves = mx.contiguous(rotated.reshape(-1, _HALF).T)
    centroids = mx.array(_CENTROIDS[bits])
    tables = _look_up(centroids, mx.stack([_code_table(centroids, factor) for factor in (1.0, *_FACTORS)]))
    bins = _bins(halves, mx.sqrt((halves * halves).mean(axis=0)))
    trials = [_fit(halves, _look_up(table, bins)) for table in tables[1:]]
    scales, energies = (mx.stack(column) for column in zip(*trials, strict=True))
    scale = mx.take_along_axis(scales, energies.argmax(axis=0, keepdims=True), axis=0)[0]
    for _ in range(_REFINEMENTS):
        scale, _ = _fit(halves, _look_up(tables[0], _bins(halves, scale)))
    # Codes are chosen against the scale as stored. Adding zero turns -0.0 into 0.0.
    stored = (scale + 0.0).astype(mx.float16)
    codes = _look_up(_code_table(centroids), _bins(halves, stored.astype(mx.float32)))
    words = pack(codes.T.reshape(-1, BLOCK), bits)
    return mx.concatenate([stored.reshape(-1, 2).view(mx.uint8), words.view(mx.uint8)], axis=1)


def scales_of(blocks: mx.array) -> mx.array:
    """The float16 scales [B, 2]."""
    return mx.contiguous(blocks[:, :4]).view(mx.float16)


def decode(blocks: mx.array, bits: int) -> mx.array:
    """Blocks as float32 weights [B, 32]."""
    codes = unpack(mx.contiguous(blocks[:, 4:]).view(mx.uint32), bits)
    halves = mx.unflatten(_look_up(mx.array(_CENTROIDS[bits]), codes), 1, (2, _HALF))
    rotated = halves * scales_of(blocks).astype(mx.float32)[..., None]
    return mx.hadamard_transform(rotated.flatten(1)) * mx.array(_SIGNS)

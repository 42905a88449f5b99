"""Codes, scales and biases as MLX stores them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlxq.grid import Grid


@dataclass(frozen=True)
class Packed:
    """A quantized weight [..., N, K]: uint32 words [..., N, K * bits / 32], scales and biases [..., N, G]."""

    grid: Grid
    weight: mx.array
    scales: mx.array
    biases: mx.array | None = None

    def arrays(self) -> dict[str, mx.array]:
        """The tensors under their names within a quantized module."""
        arrays = {"weight": self.weight, "scales": self.scales}
        return arrays if self.biases is None else arrays | {"biases": self.biases}

    def map(self, change: Callable[[mx.array], mx.array]) -> "Packed":
        """Apply an operation on the leading axes to every tensor."""
        return Packed(self.grid, **{name: change(array) for name, array in self.arrays().items()})

    def dequantize(self, dtype: mx.Dtype) -> mx.array:
        """MLX's own dequantization, in the dtype of the scales: the proof of `lossless`."""
        packed = self.at_two_bits() if self.grid.bits == 1 else self
        return mx.dequantize(packed.weight, packed.scales, packed.biases, **packed.grid.entry(), dtype=dtype)

    def at_two_bits(self) -> "Packed":
        """1-bit codes as 2-bit ones of the same values. MLX's CUDA back end has no 1-bit kernels."""
        words = pack(unpack(self.weight, 1), 2)
        return Packed(Grid(2, self.grid.group_size), words, self.scales, self.biases)

    def decode(self) -> mx.array:
        """The float32 values [..., N, K], with no rounding to 16 bits on the way."""
        if self.biases is None:
            return self.dequantize(mx.float32)
        codes = unpack(self.weight, self.grid.bits).astype(mx.float32)
        codes = mx.unflatten(codes, -1, (-1, self.grid.group_size))
        values = codes * self.scales.astype(mx.float32)[..., None] + self.biases.astype(mx.float32)[..., None]
        return values.flatten(-2)


def take_packed(tensors: dict[str, mx.array], path: str, grid: Grid) -> Packed:
    """Remove the tensors of a quantized module from a checkpoint's."""
    weight, scales = tensors.pop(f"{path}.weight"), tensors.pop(f"{path}.scales")
    return Packed(grid, weight, scales, tensors.pop(f"{path}.biases", None))


def concatenate(parts: Sequence[Packed], axis: int = 0) -> Packed:
    """Join weights on one grid along a leading axis."""
    names = parts[0].arrays()
    return Packed(parts[0].grid, **{n: mx.concatenate([p.arrays()[n] for p in parts], axis) for n in names})


def _u64(value: int) -> mx.array:
    return mx.array([value & 0xFFFFFFFF, value >> 32], mx.uint32).view(mx.uint64).reshape(())


def _low_bits(count: int, lane: int) -> mx.array:
    """A mask of the lowest `count` bits of every lane of a 64-bit word."""
    return _u64(sum((2**count - 1) << start for start in range(0, 64, lane)))


def pack(codes: mx.array, bits: int) -> mx.array:
    """Codes [..., K] as one little-endian bit stream a row: uint32 [..., K * bits / 32].

    Eight codes share a 64-bit word, and neighbouring lanes merge until the word holds `bits` bytes.
    """
    stream = mx.contiguous(codes.astype(mx.uint8))
    if bits < 8:
        words = stream.view(mx.uint64)
        for n in (1, 2, 4):
            low = words & _low_bits(n * bits, 16 * n)
            words = low | ((words ^ low) >> (n * (8 - bits)))
        if bits in (1, 2, 4):
            stream = words.astype({1: mx.uint8, 2: mx.uint16, 4: mx.uint32}[bits])
        else:
            stream = mx.unflatten(words.view(mx.uint8), -1, (-1, 8))[..., :bits].flatten(-2)
    return stream.view(mx.uint32)


def unpack(words: mx.array, bits: int) -> mx.array:
    """The inverse of `pack`: uint8 codes [..., K]."""
    words = mx.contiguous(words)
    if bits == 8:
        return words.view(mx.uint8)
    if bits in (1, 2, 4):
        words = words.view({1: mx.uint8, 2: mx.uint16, 4: mx.uint32}[bits]).astype(mx.uint64)
    else:
        stream = mx.unflatten(words.view(mx.uint8), -1, (-1, bits))
        words = mx.pad(stream, [(0, 0)] * (stream.ndim - 1) + [(0, 8 - bits)]).flatten(-2).view(mx.uint64)
    for n in (4, 2, 1):
        low = words & _low_bits(n * bits, 16 * n)
        words = low | ((words ^ low) << (n * (8 - bits)))
    return words.view(mx.uint8)

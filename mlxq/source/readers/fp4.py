"""FP4 (E2M1) codes, two to a byte as MLX packs them: MXFP4, and NVFP4 with its scale for the tensor."""

import mlx.core as mx

from mlxq.grid import Grid
from mlxq.packing import Packed
from mlxq.source.readers.encoded import FLOATS, Encoded, Headers, QuantConfig, Tensors
from mlxq.source.readers.settings import check

MXFP4 = Grid(4, 32, "mxfp4")
NVFP4 = Grid(4, 16, "nvfp4")


def read(settings: QuantConfig, headers: Headers) -> dict[str, Encoded]:
    """gpt-oss: `X_blocks` [..., N, G, 16] and `X_scales` [..., N, G] are the weight of X."""
    check(settings, headers, "MXFP4", {})
    stems = headers.stems("_blocks")
    return {f"{stem}.weight": mxfp4(headers, f"{stem}_blocks", f"{stem}_scales") for stem in stems}


def _shape(headers: Headers, codes: str, scales: str, kinds: tuple[str, ...], group: int) -> tuple[int, ...]:
    stored, counts = headers.need(codes, ("U8", "I8")), headers.need(scales, kinds)
    if len(counts) < 2 or stored not in ((*counts, group // 2), (*counts[:-1], counts[-1] * group // 2)):
        raise headers.damaged(codes, f"does not hold {group} codes for each of its scales")
    return (*counts[:-1], counts[-1] * group)


def _packed(grid: Grid, codes: mx.array, scales: mx.array) -> Packed:
    return Packed(grid, codes.reshape(*scales.shape[:-1], -1).view(mx.uint32), scales)


def mxfp4(headers: Headers, codes: str, scales: str) -> Encoded:
    def packed(tensors: Tensors, dtype: mx.Dtype) -> Packed:
        return _packed(MXFP4, tensors[codes], tensors[scales])

    def decode(tensors: Tensors) -> mx.array:
        # Every value is exact in bfloat16, at half the memory.
        return packed(tensors, mx.bfloat16).dequantize(mx.bfloat16)

    shape = _shape(headers, codes, scales, ("U8", "F8_E8M0"), 32)
    return Encoded("MXFP4", shape, (codes, scales), decode, MXFP4, packed)


def nvfp4(headers: Headers, codes: str, scales: str, overall: str, divides: bool) -> Encoded:
    """`overall` is the tensor's own scale. It has no grid, since MLX's linear layers cannot keep that."""
    if headers.need(overall, FLOATS) not in ((), (1,)):
        raise headers.damaged(overall, "is not a single number")

    def decode(tensors: Tensors) -> mx.array:
        values = _packed(NVFP4, tensors[codes], tensors[scales]).decode()
        scale = tensors[overall].astype(mx.float32)
        return values / scale if divides else values * scale

    shape = _shape(headers, codes, scales, ("F8_E4M3",), 16)
    return Encoded("NVFP4", shape, (codes, scales, overall), decode)

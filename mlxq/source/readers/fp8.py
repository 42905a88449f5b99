"""FP8 (E4M3) weights, with a scale for each block, row or tensor."""

from typing import Any

import mlx.core as mx

from mlxq.grid import Grid
from mlxq.packing import Packed
from mlxq.source.readers import fp4
from mlxq.source.readers.encoded import FLOATS, Encoded, Headers, QuantConfig, Tensors, ceil_div, spread
from mlxq.source.readers.groups import module_setting
from mlxq.source.readers.settings import Known, check

MXFP8 = Grid(8, 32, "mxfp8")
_EXPONENTS = ("F8_E8M0", "U8")
_KNOWN: Known = {
    **dict.fromkeys(("fmt", "format"), ("e4m3", "e4m3fn", "float8_e4m3", "float8_e4m3fn", "fp8")),
    **dict.fromkeys(("weight_block_size", "desc_act", "pack_dtype")),
    "checkpoint_format": ("fp8", "float8_e4m3fn"),
    "scale_fmt": ("float", "ue8m0"),
    "weight_scale_method": ("tensor", "row", "block"),
    "weight_scale_semantics": ("inverse",),
    "expert_dtype": ("fp8", "fp4"),
}


def read(settings: QuantConfig, headers: Headers) -> dict[str, Encoded]:
    check(settings, headers, "FP8", _KNOWN)
    default = [1, 32] if settings["quant_method"] == "mxfp8" else None
    powers = settings.get("scale_fmt") == "ue8m0"
    # Both kinds of checkpoint call their scales `weight_scale_inv`, and only GPTQModel's are inverses.
    divides = bool(settings.get("weight_scale_semantics") or settings.get("weight_scale_method"))
    blocks = [block or default for block in module_setting(settings, "", "weight_block_size")]
    found = (
        _blocked_by_head(headers, blocks[0]) if headers.config.get("model_type") == "mimo_v2_flash" else {}
    )
    for name, entry in headers.entries.items():
        plain_scale = f"{name.removesuffix('.weight')}.scale"
        if entry.dtype == "F8_E4M3" and name not in found:
            names = (f"{name}_scale_inv", f"{name}_scale", plain_scale)
            scale = next((n for n in names if n in headers.entries), names[0])
            found[name] = weight(headers, name, scale, blocks, powers, divides)
        elif entry.dtype in ("I8", "U8") and plain_scale in headers.entries:  # DeepSeek V4's routed experts
            found[name] = fp4.mxfp4(headers, name, plain_scale)
    return found


def _with_rows(
    name: str, shape: tuple[int, ...], scales: tuple[str, ...], rows: list[int], wide: int
) -> Encoded:
    """A weight whose rows take these `rows` of the `scales`, joined."""

    def decode(tensors: Tensors) -> mx.array:
        joined = mx.concatenate([tensors[scale] for scale in scales]).astype(mx.float32)
        return mx.from_fp8(tensors[name], mx.float32) * spread(joined[mx.array(rows)], wide, shape[1])

    return Encoded("FP8 in blocks by head", shape, (name, *scales), decode)


def _blocked_by_head(headers: Headers, block: Any) -> dict[str, Encoded]:
    """MiMo-V2-Flash's keys and values, which were quantized as one matrix for each head, keys first.

    The keys' scales hold each block that starts among the keys, so the first values use one of those.
    """
    found = {}
    for attention in headers.stems(".k_proj.weight_scale_inv"):
        (high, wide), names = block, [f"{attention}.{kind}_proj.weight" for kind in "kv"]
        scales = tuple(f"{name}_scale_inv" for name in names)
        keys, values = (headers.need(name, ("F8_E4M3",), 2) for name in names)
        counts = [headers.need(scale, FLOATS, 2)[0] for scale in scales]
        if counts[0] == ceil_div(keys[0], high):
            continue
        heads = keys[0] // (key_rows := headers.config["head_dim"])
        own = ceil_div(key_rows, high)
        later = ceil_div(rows := key_rows + values[0] // heads, high) - own
        if counts != [heads * own, heads * later]:
            raise headers.damaged(scales[0], "fits neither blocks of the whole matrix nor blocks by head")
        for name, shape, span in zip(
            names, (keys, values), (range(key_rows), range(key_rows, rows)), strict=True
        ):
            places = ((head, row // high) for head in range(heads) for row in span)
            numbers = [h * own + b if b < own else counts[0] + h * later + b - own for h, b in places]
            found[name] = _with_rows(name, shape, scales, numbers, wide)
    return found


def _block(headers: Headers, name: str, counts: tuple[int, ...], stated: list[object]) -> tuple[int, int]:
    """The rows and columns that share one of `counts` scales."""
    rows, columns = headers.entries[name].shape[-2:]
    for block in stated:
        match block:
            case [int(high), int(wide)] if min(high, wide) > 0:
                if (ceil_div(rows, high), ceil_div(columns, wide)) == counts:
                    return high, wide
    if counts in ((1, 1), (rows, 1)):
        return rows // counts[0], columns
    raise headers.damaged(name, f"has {list(counts)} scales, which no block size of the config gives")


def weight(
    headers: Headers, name: str, scale: str, blocks: list[object], powers: bool = False, divides: bool = False
) -> Encoded:
    """`blocks` are the config's block sizes. `powers` promises scales that are powers of two.

    With `divides`, a weight is its code over its scale.
    """
    shape = headers.need(name, ("F8_E4M3",))
    stored = headers.need(scale, FLOATS + _EXPONENTS)
    if stored in ((), (1,)):
        stored = (1,) * len(shape)
    elif stored == shape[:-1]:
        stored = (*stored, 1)
    elif (
        len(stored) == len(shape) + 2 and stored[-3] == stored[-1] == 1
    ):  # ModelOpt keeps an axis for each block
        stored = (*stored[:-3], stored[-2])
    if len(shape) < 2 or len(stored) != len(shape) or stored[:-2] not in (shape[:-2], (1,) * len(shape[:-2])):
        raise headers.damaged(scale, f"does not fit a weight of shape {list(shape)}")
    rows, columns = shape[-2:]
    high, wide = _block(headers, name, stored[-2:], blocks)
    exponents = headers.entries[scale].dtype in _EXPONENTS

    def row_scales(tensors: Tensors) -> mx.array:
        scales = mx.broadcast_to(tensors[scale].reshape(stored), shape[:-2] + stored[-2:])
        scales = (scales.astype(mx.uint32) << 23).view(mx.float32) if exponents else scales.astype(mx.float32)
        return spread(scales, high, rows, -2)

    def decode(tensors: Tensors) -> mx.array:
        codes, scales = mx.from_fp8(tensors[name], mx.float32), spread(row_scales(tensors), wide, columns)
        return codes / scales if divides else codes * scales

    def packed(tensors: Tensors, dtype: mx.Dtype) -> Packed:
        scales = (row_scales(tensors).view(mx.uint32) >> 23).astype(mx.uint8)
        return Packed(MXFP8, tensors[name].view(mx.uint32), spread(scales, wide // 32, columns // 32))

    label = "FP8 " + (
        f"in {high}x{wide} blocks" if [high, wide] in blocks else "per row" if high == 1 else "per tensor"
    )
    if powers and not exponents and (values := headers.peek(scale)) is not None:
        bits = values.astype(mx.float32).view(mx.uint32)
        powers = not (bits & 0x807FFFFF).any()  # some checkpoints break their promise
    if (exponents or powers) and not divides and wide % 32 == 0 and columns % 32 == 0:
        return Encoded(label, shape, (name, scale), decode, MXFP8, packed)
    return Encoded(label, shape, (name, scale), decode)

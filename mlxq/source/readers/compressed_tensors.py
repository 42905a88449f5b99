"""compressed-tensors, as llm-compressor writes it. Each module's tensors say which format it has."""

from dataclasses import dataclass

import mlx.core as mx
import regex

from mlxq.packing import pack
from mlxq.source.readers import fp4, fp8
from mlxq.source.readers.encoded import FLOATS, WORDS, Encoded, Headers, QuantConfig, Tensors, ceil_div
from mlxq.source.readers.groups import is_shuffled
from mlxq.source.readers.integers import Integers, codes_of, integer_weight
from mlxq.source.readers.settings import Known, check

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized"),
)
_KNOWN: Known = dict.fromkeys(("config_groups", "format", "sparsity_config", "weights"))
_KNOWN_OF_WEIGHTS: Known = {
    **dict.fromkeys(("num_bits", "symmetric", "strategy", "block_structure")),
    "sub_block_structure": (),
    "type": ("int", "float"),
    "actorder": (False, True, "group", "dynamic", "weight", "static"),
}


@dataclass(frozen=True)
class _Scheme:
    """The integer weights of one config group. `group` is None for a scale a row or a tensor."""

    bits: int
    group: int | None
    symmetric: bool
    shuffled: bool


def read(settings: QuantConfig, headers: Headers) -> dict[str, Encoded]:
    groups = [g for g in (settings.get("config_groups") or {}).values() if g.get("weights")]
    for layout in [settings.get("format"), *(g["format"] for g in groups if g.get("format"))]:
        if layout not in _FORMATS:
            raise headers.unsupported(f"compressed-tensors in the {layout} format")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise headers.unsupported(f"compressed-tensors in the {sparsity} format")
    check(settings, headers, "compressed-tensors", _KNOWN)
    for group in groups:
        check(group, headers, "compressed-tensors", _KNOWN)
        check(group["weights"], headers, "compressed-tensors", _KNOWN_OF_WEIGHTS)
    blocks = [g["weights"].get("block_structure") or [1, g["weights"].get("group_size")] for g in groups]
    found = {}
    for module in headers.stems(".weight_scale"):
        name, scale = f"{module}.weight", f"{module}.weight_scale"
        codes = f"{name}_packed" if f"{name}_packed" in headers.entries else name
        headers.need(codes, (*WORDS, "I8", "U8", "F8_E4M3"))
        match headers.entries[codes].dtype:
            case "F8_E4M3":
                found[name] = fp8.weight(headers, codes, scale, blocks)
            case "U8" if f"{name}_global_scale" in headers.entries:
                found[name] = fp4.nvfp4(headers, codes, scale, f"{name}_global_scale", divides=True)
            case "U8":
                found[name] = fp4.mxfp4(headers, codes, scale)
            case _:
                found[name] = _integers(groups, headers, name, codes)
    return found


def _names(targets: list[str], module: str) -> bool:
    try:
        return module in targets or any(
            regex.match(t[3:], module, timeout=1) for t in targets if t[:3] == "re:"
        )
    except (regex.error, TimeoutError) as error:
        raise ValueError(f"a regex among the targets {targets}: {error}") from error


def _schemes(groups: list[QuantConfig], headers: Headers, module: str) -> set[_Scheme]:
    """Those of the groups that name the module, else of those that name a class."""
    groups = [g for g in groups if g["weights"].get("type", "int") == "int"]
    if len(groups) > 1:
        by_class = [g for g in groups if any(target.isidentifier() for target in g["targets"])]
        groups = [g for g in groups if _names(g["targets"], module)] or by_class or groups
    schemes = set()
    for stated in (g["weights"] for g in groups):
        if stated.get("strategy") not in (None, "group", "channel", "tensor"):
            raise headers.unsupported(f"compressed-tensors integers with the {stated['strategy']} strategy")
        size = stated.get("group_size") or -1
        shuffled = stated.get("actorder") in (True, "group", "dynamic")
        schemes.add(
            _Scheme(stated["num_bits"], size if size > 0 else None, stated.get("symmetric", True), shuffled)
        )
    return schemes


def _integers(groups: list[QuantConfig], headers: Headers, name: str, codes: str) -> Encoded:
    """`codes` is a bit stream a row, offset to be unsigned, or else one signed byte a weight."""
    scale, zero, order, size = (f"{name}_{part}" for part in ("scale", "zero_point", "g_idx", "shape"))
    *rows, length = headers.entries[codes].shape
    streamed = headers.entries[codes].dtype in WORDS
    scale_shape = headers.need(scale, FLOATS)
    count = scale_shape[-1] if len(scale_shape) > 1 else 1
    stated = headers.peek(size) if size in headers.entries else None

    def width_of(scheme: _Scheme) -> int:
        if not streamed:
            return length
        return length * 32 // scheme.bits if stated is None else int(stated[-1].item())

    fitting = [
        s
        for s in _schemes(groups, headers, name.removesuffix(".weight"))
        if 1 <= s.bits <= 8
        and (ceil_div(width_of(s) * s.bits, 32) == length if streamed else length % 4 == 0)
        and ceil_div(width_of(s), s.group or width_of(s)) == count
        and (s.symmetric or zero in headers.entries)
    ]
    if len(fitting) != 1 or not rows or scale_shape not in ((), (1,), (*rows, count)):
        raise headers.damaged(codes, "does not have the shape that one of the config_groups gives it")
    scheme = fitting[0]
    bits, width, middle = scheme.bits, width_of(scheme), 2 ** (scheme.bits - 1)
    packed_zeros = (*rows[:-1], ceil_div(rows[-1] * bits, 32), count)
    if not scheme.symmetric:
        expected = packed_zeros if headers.entries[zero].dtype in WORDS else scale_shape
        if headers.need(zero, (*WORDS, "I8")) != expected:
            raise headers.damaged(zero, "does not have one zero point for each scale")

    def integers(tensors: Tensors) -> Integers:
        if streamed:
            words = tensors[codes].view(mx.uint32)
        else:
            unsigned = tensors[codes].view(mx.uint8) + mx.array(middle, mx.uint8)
            words = pack(mx.pad(unsigned, [(0, 0)] * len(rows) + [(0, -width % 32)]), bits)
        if scheme.symmetric:
            zeros = mx.array(middle)
        elif tensors[zero].dtype == mx.int8:
            zeros = tensors[zero].astype(mx.int32) + middle
        else:
            zeros = codes_of(tensors[zero].view(mx.uint32).swapaxes(-1, -2), bits, rows[-1]).swapaxes(-1, -2)
        return Integers(words, *(mx.broadcast_to(a, (*rows, count)) for a in (tensors[scale], zeros)))

    group = scheme.group or width
    return integer_weight(
        "compressed-tensors",
        (*rows, width),
        tuple(part for part in (codes, scale, zero, order, size) if part in headers.entries),
        integers,
        bits=bits,
        group=scheme.group,
        symmetric=scheme.symmetric,
        order=order,
        shuffled=order in headers.entries and is_shuffled(headers, order, width, group, scheme.shuffled),
    )

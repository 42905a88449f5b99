"""GPTQ: `qweight` [K * bits / 32, N], `qzeros` [G, N * bits / 32], `scales` [G, N] and maybe `g_idx` [K]."""

import mlx.core as mx

from mlxq.source.readers.encoded import FLOATS, WORDS, Encoded, Headers, QuantConfig, Tensors
from mlxq.source.readers.groups import group_size, is_shuffled, is_symmetric
from mlxq.source.readers.integers import Integers, codes_of, integer_weight
from mlxq.source.readers.settings import Known, check

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
"""How far below its value each checkpoint format stores a zero point."""
_KNOWN: Known = {
    **dict.fromkeys(("format", "checkpoint_format", "desc_act", "zero_point")),
    "pack_dtype": ("int32",),
    "data_type": ("int", "float"),
}


def read(settings: QuantConfig, headers: Headers) -> dict[str, Encoded]:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if layout not in _ZERO_OFFSETS:
        raise headers.unsupported(f"GPTQ in the {layout} format")
    if str(settings.get("format") or layout).lower() != layout:
        raise headers.damaged("config.json", f"gives two formats, {layout} and {settings['format']}")
    check(settings, headers, "GPTQ", _KNOWN)
    return weights(settings, headers, "GPTQ", _ZERO_OFFSETS[layout])


def weights(settings: QuantConfig, headers: Headers, family: str, offset: int) -> dict[str, Encoded]:
    modules = headers.stems(".qweight")
    return {f"{module}.weight": _weight(settings, headers, family, offset, module) for module in modules}


def _weight(settings: QuantConfig, headers: Headers, family: str, offset: int, module: str) -> Encoded:
    qweight, qzeros, scales, g_idx = (f"{module}.{part}" for part in ("qweight", "qzeros", "scales", "g_idx"))
    words, outputs = headers.need(qweight, WORDS, 2)
    groups, zero_words = headers.need(qzeros, WORDS, 2)
    # The shapes give each module's own width, whichever of the config's overrides named it.
    bits, spare = divmod(zero_words * 32, outputs)
    if spare or not 2 <= bits <= 8 or words * 32 % bits or headers.need(scales, FLOATS) != (groups, outputs):
        raise headers.damaged(module, "has qweight, qzeros and scales whose shapes are not GPTQ's")
    if bits in (5, 6, 7) and "meta" in settings:
        raise headers.unsupported(f"GPTQModel's planar packing of {bits} bits")
    width = words * 32 // bits
    group = group_size(settings, headers, module, width, groups)
    symmetric = is_symmetric(settings, module)

    def zeros_of(stored: mx.array) -> mx.array:
        words = stored.view(mx.uint32)
        if 32 % bits:
            return (codes_of(words, bits, outputs) + offset) & (2**bits - 1)
        # GPTQModel takes the offset from whole words, so a zero of 0 borrows from its neighbour.
        return codes_of(words + mx.array(offset * (2**32 - 1) // (2**bits - 1), mx.uint32), bits, outputs)

    def integers(tensors: Tensors) -> Integers:
        return Integers(tensors[qweight].view(mx.uint32).T, tensors[scales].T, zeros_of(tensors[qzeros]).T)

    # The two conventions look alike, and the wrong one shifts every weight by a step.
    known = headers.peek(qzeros) if symmetric else None
    if known is not None and not (zeros_of(known[:1]) == 2 ** (bits - 1)).all():
        raise headers.damaged(
            qzeros, "is off centre, though the config says `sym`: its format may be mislabelled"
        )
    order = g_idx if g_idx in headers.entries else None
    expected = bool(settings.get("desc_act")) and not settings.get("static_groups") and groups > 1
    if expected and not order:
        raise headers.damaged(g_idx, "is missing, though the config says `desc_act`")
    return integer_weight(
        family,
        (outputs, width),
        (qweight, qzeros, scales, *([order] if order else [])),
        integers,
        bits=bits,
        group=group,
        symmetric=symmetric,
        order=order,
        shuffled=bool(order) and is_shuffled(headers, g_idx, width, group or width, expected),
    )

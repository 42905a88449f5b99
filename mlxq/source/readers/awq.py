"""AWQ in its GEMM packing: `qweight` [K, N / 8], `qzeros` [G, N / 8] and `scales` [G, N]."""

import mlx.core as mx

from mlxq.packing import pack, unpack
from mlxq.source.readers.encoded import FLOATS, WORDS, Encoded, Headers, QuantConfig, Tensors
from mlxq.source.readers.groups import group_size, is_symmetric
from mlxq.source.readers.integers import Integers, integer_weight
from mlxq.source.readers.settings import Known, check

_KNOWN: Known = {
    **dict.fromkeys(("format", "checkpoint_format", "zero_point")),
    "data_type": ("int", "float"),
    "desc_act": (False,),
    "pack_dtype": ("int32",),
}


def read(settings: QuantConfig, headers: Headers) -> dict[str, Encoded]:
    for field in ("version", "format", "checkpoint_format"):
        if (layout := str(settings.get(field) or "gemm").lower()) != "gemm":
            raise headers.unsupported(f"AWQ in the {layout} packing")
    if "llm" in (backend := str(settings.get("backend"))):
        raise headers.unsupported(f"AWQ for the {backend} back end")
    if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        raise headers.unsupported(f"AWQ at {bits} bits")
    check(settings, headers, "AWQ", _KNOWN)
    return weights({"group_size": settings.get("q_group_size")} | settings, headers, "AWQ")


def weights(settings: QuantConfig, headers: Headers, family: str) -> dict[str, Encoded]:
    return {
        f"{module}.weight": _weight(settings, headers, family, module) for module in headers.stems(".qweight")
    }


def _by_output(words: mx.array) -> mx.array:
    """Words [R, N / 8] as codes [N, R]. A word holds its four even columns, then its four odd ones."""
    codes = unpack(words.view(mx.uint32), 4).reshape(words.shape[0], -1, 2, 4)
    return codes.transpose(1, 3, 2, 0).reshape(-1, words.shape[0])


def _weight(settings: QuantConfig, headers: Headers, family: str, module: str) -> Encoded:
    parts = qweight, qzeros, scales = f"{module}.qweight", f"{module}.qzeros", f"{module}.scales"
    width, words = headers.need(qweight, WORDS, 2)
    groups, outputs = headers.need(scales, FLOATS, 2)
    if outputs != words * 8 or width % 8 or headers.need(qzeros, WORDS) != (groups, words):
        raise headers.damaged(module, "has qweight, qzeros and scales whose shapes are not 4-bit AWQ's")

    def integers(tensors: Tensors) -> Integers:
        return Integers(pack(_by_output(tensors[qweight]), 4), tensors[scales].T, _by_output(tensors[qzeros]))

    group = group_size(settings, headers, module, width, groups)
    symmetric = is_symmetric(settings, module)
    return integer_weight(family, (outputs, width), parts, integers, bits=4, group=group, symmetric=symmetric)

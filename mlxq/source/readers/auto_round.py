"""Intel AutoRound: GPTQ's or AWQ's tensors, with a width of its own for each module."""

from mlxq.source.readers import awq, gptq
from mlxq.source.readers.encoded import Encoded, Headers, QuantConfig
from mlxq.source.readers.settings import Known, check

_ZERO_OFFSETS = {"auto_round": 0, "auto_round:gptqmodel": 0, "auto_round:auto_gptq": 1, "auto_round:gptq": 1}
_KNOWN: Known = {
    "data_type": (
        "int",
        "int_sym",
        "int_asym",
        "float",
        "fp",
        "fp16",
        "bf16",
        "float16",
        "bfloat16",
        "float32",
    ),
    "packing_format": None,
}


def read(settings: QuantConfig, headers: Headers) -> dict[str, Encoded]:
    if not str(kind := settings.get("data_type", "int")).startswith("int"):
        raise headers.unsupported(f"AutoRound with data_type {kind}")
    check(settings, headers, "AutoRound", _KNOWN)
    packing = str(settings.get("packing_format") or settings.get("backend") or "auto")
    # Early versions named a kernel after the packing, and AutoRound reads `auto` as GPTQ's.
    packing = "auto_round:auto_gptq" if packing == "auto" else packing.removesuffix(":exllamav2")
    if packing in ("auto_round:auto_awq", "auto_round:awq"):
        return awq.weights(settings, headers, "AutoRound")
    if packing not in _ZERO_OFFSETS:
        raise headers.unsupported(f"AutoRound in the {packing} packing")
    return gptq.weights(settings, headers, "AutoRound", _ZERO_OFFSETS[packing])

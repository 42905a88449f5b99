"""Intel AutoRound: GPTQ's or AWQ's tensors, with a width of its own for each module."""

from mlxq.checkpoint.readers import awq, gptq
from mlxq.checkpoint.readers.encoded import Encoded, Headers, Settings

_ZERO_OFFSETS = {"auto_round": 0, "auto_round:gptqmodel": 0, "auto_round:auto_gptq": 1, "auto_round:gptq": 1}


def read(settings: Settings, headers: Headers) -> dict[str, Encoded]:
    if not str(kind := settings.get("data_type", "int")).startswith("int"):
        raise headers.unsupported(f"AutoRound with data_type {kind}")
    for key, value in settings.items():
        if (
            value
            and key.endswith("_config")
            and key.startswith(("rotation", "hadamard", "transform", "spinquant"))
        ):
            raise headers.unsupported(f"AutoRound with `{key}`")
    packing = str(settings.get("packing_format") or settings.get("backend") or "auto")
    # Early versions named a kernel after the packing, and AutoRound reads `auto` as GPTQ's.
    packing = "auto_round:auto_gptq" if packing == "auto" else packing.removesuffix(":exllamav2")
    if packing in ("auto_round:auto_awq", "auto_round:awq"):
        return awq.weights(settings, headers, "AutoRound")
    if packing not in _ZERO_OFFSETS:
        raise headers.unsupported(f"AutoRound in the {packing} packing")
    return gptq.weights(settings, headers, "AutoRound", _ZERO_OFFSETS[packing])

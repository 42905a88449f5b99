"""NVIDIA ModelOpt: NVFP4 and FP8. Each module's tensors say which it has."""

from mlxq.source.readers import fp4, fp8
from mlxq.source.readers.encoded import Encoded, Headers, QuantConfig
from mlxq.source.readers.groups import module_setting
from mlxq.source.readers.settings import Known, check

_KNOWN: Known = {
    "quant_algo": (
        *("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"),
        *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "fp8_block_scales", "mxfp8", "mixed_precision"),
    ),
    **dict.fromkeys(("config_groups", "quantized_layers", "weight_block_size")),
}


def read(settings: QuantConfig, headers: Headers) -> dict[str, Encoded]:
    # hf_quant_config.json keeps the settings one level down.
    settings = settings | settings.get("quantization", {}) | {"quantization": None}
    check(settings, headers, "ModelOpt", _KNOWN)
    for part in ("pre_quant_scale", "svdquant_lora_a"):
        if headers.stems(f".{part}"):
            raise headers.unsupported(f"ModelOpt with a {part}")
    side = settings.get("group_size") or 128
    blocks: list[object] = [
        *module_setting(settings, "", "weight_block_size"),
        [side, side],
        [128, 128],
        [1, 32],
    ]
    found = {}
    for suffix in ("_scale", "_scale_inv"):
        for module in headers.stems(f".weight{suffix}"):
            name, scale = f"{module}.weight", f"{module}.weight{suffix}"
            headers.need(name, ("U8", "F8_E4M3"))
            if headers.entries[name].dtype == "F8_E4M3":
                found[name] = fp8.weight(headers, name, scale, blocks)
            elif f"{scale}_2" in headers.entries:
                found[name] = fp4.nvfp4(headers, name, scale, f"{scale}_2", divides=False)
            else:
                found[name] = fp4.mxfp4(headers, name, scale)
    return found

"""Account for every key of a quantization block, since one that a reader ignores may change its weights."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mlxq.source.readers.encoded import Headers, QuantConfig

Known = Mapping[str, Collection[object] | None]
"""The keys that a reader understands, each with the values that it reads, or None for any."""

_HARMLESS = re.compile(
    "|".join(
        (
            # Who wrote it, and which kernel to run it with.
            r"(quant_)?method|.*version|meta|provider|producer|model_.*|name_or_path|tokenizer|device.*",
            r"(vllm_)?backend|(use|disable)_(exllama.*|cuda.*)|exllama.*|.*fuse.*|dequantize|max_input_length",
            # Which modules it covers, and at what width: the tensors show both.
            r"(w_)?bits|(q_)?group_size|sym|lm_head|dynamic|extra_config|targets|ignore.*|exclude.*|.*modules?.*",
            r".*block_name.*|quant_block_list|quantization_status|global_compression_ratio",
            # Activations and the KV cache, which MLX runs in floating point.
            r"(act|activations?|input|output|kv|static_kv|static_attention)(_.*)?",
            # How the codes were chosen.
            r"damp.*|true_sequential|static_groups|mse|dataset|.*samples|seqlen|batch_size|iters|(minmax_)?lr",
            r"amp|seed|.*_steps|.*_tuning|enable_(quanted_input|torch_compile|alg_ext|adam)|low_[cg]pu.*",
            r"disable_opt_rtn|observer.*|pad_token_id|cache_block_outputs|(scale|zp)_dtype|train_bs|momentum",
            r"v2|v2_.*|gptaq.*|hyb_act|hessian.*|fail_?safe.*|mock_quantization|offload.*|vram.*|gc_mode|duo_scaling",
            r"calib.*|.*_calib(ration)?.*|scale_search.*|pack_impl|auto_clip|enable_deterministic.*|to_quant_block.*",
        )
    )
)
_OFF: tuple[object, ...] = (None, False, "", [], {})


def _sections(settings: QuantConfig) -> Iterator[Mapping[str, Any]]:
    """The block, and each module's overrides."""
    yield settings
    for key in ("dynamic", "extra_config", "quantized_layers"):
        if isinstance(table := settings.get(key), dict):
            yield from (entry for entry in table.values() if isinstance(entry, dict))


def check(settings: QuantConfig, headers: Headers, family: str, known: Known) -> None:
    """Refuse a value that the reader does not read, and a key that is not known to leave weights alone."""
    for key, value in (item for section in _sections(settings) for item in section.items()):
        if key in known:
            allowed = known[key]
            plain = value.lower() if isinstance(value, str) else value
            if value is not None and allowed is not None and plain not in allowed:
                raise headers.unsupported(f"{family} with the {key} {value}")
        elif value not in _OFF and not _HARMLESS.fullmatch(key):
            raise headers.unsupported(f"{family} with `{key}`, which may change what its weights mean")

"""Facts about a language model that its config states, under any of their spellings."""

from collections.abc import Iterator, Mapping
from typing import Any

Config = dict[str, Any]

WINDOW = 512
"""Tokens of a window of calibration or evaluation text."""

_CONTEXT = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length"),
    *("model_max_length", "max_context_length", "n_ctx"),
)
_EXPERTS_PER_TOKEN = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_k"),
    *("moe_topk", "moe_top_k", "num_selected_experts", "n_activated_experts"),
)
_USUAL_EXPERTS_PER_TOKEN = 8


def text_config(config: Config) -> Config:
    """The section that describes the language model."""
    return text if isinstance(text := config.get("text_config"), dict) and text else config


def _counts(config: Config, keys: tuple[str, ...]) -> Iterator[int]:
    """The positive numbers under `keys`. Of a list with one for each layer, the largest."""
    text = text_config(config)
    sections: list[Mapping[str, Any]] = [text, text.get("ffn_config") or {}]
    for value in (section.get(key) for section in sections for key in keys):
        value = max(value, default=0) if isinstance(value, list) else value
        if type(value) is int and value > 0:
            yield value


def context_length(config: Config) -> int | None:
    """The most tokens that the model can attend to."""
    stated, text = next(_counts(config, _CONTEXT), None), text_config(config)
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor") or 1
    if stated and kind in ("yarn", "dynamic", "linear"):  # often added with no other change
        return max(stated, int(factor * (rope.get("original_max_position_embeddings") or stated)))
    return stated


def experts_per_token(config: Config) -> int:
    """For estimates of memory and time. A walk sees the true number in the model's own calls."""
    return next(_counts(config, _EXPERTS_PER_TOKEN), _USUAL_EXPERTS_PER_TOKEN)


def vocabulary_size(config: Config) -> int | None:
    return next(_counts(config, ("vocab_size",)), None)


def attention_heads(config: Config) -> int | None:
    return next(_counts(config, ("num_attention_heads", "n_head", "n_heads")), None)


def window_length(config: Config) -> int:
    return min(WINDOW, context_length(config) or WINDOW)

"""Where mlx-lm will compute something other than transformers does, as sentences for the user."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

import mlx.nn as nn

from mlxq.checkpoint.architecture import Config
from mlxq.checkpoint.translation.settings import Fields, Resolved, text_of
from mlxq.checkpoint.translation.spellings import rope_of

DIFFERS = "The logits will differ from transformers': "

_HARMLESS = re.compile(
    r"drop|init|_ids?$|loss|jitter|cache|^output_(router|attentions|hidden)|kernels|mambapy|associative|fp32"
    r"|time_step_(min|max|floor|scale|rank)|^linear_(a_log|dt)_|pretraining_tp|mtp|nextn|^summary_|dtype|^max_"
    r"|^is_decoder|overlap|logits_to_keep|prenorm|upcast|transformers_version|problem_type|return_dict|max_length"
)
"""Settings of training and of speed."""

_SEEN_ELSEWHERE = re.compile(
    r"(_size|_dim|heads|_rank|layers|expand|_width|n_inner|bias|_replace|experts)$|window|^tie_word"
)
"""Settings that show in the tensors' shapes, or that have a check of their own."""

_FAULTS = {
    "gemma3n_text": "only in a pass with no KV cache, where mlx-lm's last layers share no keys and values",
    "ernie4_5_moe": "mlx-lm leaves out the router's e_score_correction_bias, and so may choose other experts",
    "jamba": "mlx-lm makes the weights of a token's experts add up to one, and transformers does not",
}
"""By the language model's type, what mlx-lm's forward pass does differently whatever the settings."""


def _family(value: object) -> object:
    """GELU's approximations are nearer to each other than 8 bits are to 16."""
    if isinstance(value, str):
        return "gelu" if value.startswith("gelu") else value.replace("swish", "silu")
    return value or None


def _unread(resolved: Resolved, used: set[str]) -> Iterator[str]:
    for key, default in resolved.defaults.items():
        value = resolved.values.get(key, default)
        if key in used or isinstance(value, list | tuple | dict) or _family(value) == _family(default):
            continue
        if not _HARMLESS.search(key) and not _SEEN_ELSEWHERE.search(key):
            yield f"mlx-lm ignores {key}: {json.dumps(value)}"


def _window(c: Config, text: Config, fields: Fields, used: set[str]) -> Iterator[str]:
    window, kinds = c.get("sliding_window"), c.get("layer_types") or ["sliding_attention"]
    applies = window and window < c.get("max_position_embeddings", 2**31) and "sliding_attention" in kinds
    if applies and (
        "sliding_window" not in used or ("layer_types" in fields and not text.get("layer_types"))
    ):
        yield f"mlx-lm ignores sliding_window: {window}, which matters only beyond {window:,} tokens"


def _rope(rope: Config, model: nn.Module) -> Iterator[str]:
    kind = rope["rope_type"]
    found = [m for m in model.modules() if re.search("rope|rotary", type(m).__name__, re.IGNORECASE)]
    plain = [m for m in found if type(m) is nn.RoPE and m.scale == 1]
    if kind not in ("longrope", "su"):  # some models have LongRoPE whatever the config says
        plain += [m for m in found if type(m).__name__ == "SuScaledRoPE"]
    if kind not in ("default", "mrope") and rope.get("factor") != 1 and len(plain) == len(found):
        yield f"mlx-lm ignores the {kind} scaling of RoPE"
    elif kind == "yarn" and rope.get("truncate") is False:
        yield "mlx-lm rounds the ends of YaRN's ramp, though truncate is false; the effect is slight"
    elif kind == "longrope" and rope.get("short_factor") != rope.get("long_factor"):
        yield "mlx-lm uses LongRoPE's long_factor at every length, and ignores short_factor"


def differences(
    resolved: Resolved, fields: Fields, used: set[str], config: Config, model: nn.Module
) -> list[str]:
    """`config` is the translated one, `used` the settings that went into it, and `model` built from it."""
    values = resolved.values
    found = [*_unread(resolved, used), *_window(values, text_of(config), fields, used)]
    with suppress(LookupError):
        found += _rope(rope_of(values), model)
    found += [_FAULTS[values["model_type"]]] if values["model_type"] in _FAULTS else []
    return [f"{DIFFERS}{difference}." for difference in found]

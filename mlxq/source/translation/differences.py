"""Where mlx-lm computes something other than transformers does, and what mlxq does about each case."""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.rope_utils import SuScaledRoPE, YarnRoPE

from mlxq.source.architecture import blocks_of
from mlxq.source.facts import Config, text_config
from mlxq.source.translation import routers
from mlxq.source.translation.rope import LONG_ROPE, SCALINGS, LongRoPE, reread_at, scaled_rope, yarn_periods
from mlxq.source.translation.settings import Fields, Resolved
from mlxq.source.translation.spellings import rope_of
from mlxq.upstream.lm import set_yarn_periods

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

_CHANGES_LOGITS = re.compile(
    r"(^|_)(act|activation)(_fn|_function)?$|softcap|^clip_|multiplier$|^scale_attn|^norm_topk_prob$"
    r"|parallel_residual|(routed|logits?)_scal|_scalar$|bidirectional"
)
"""Settings that change the logits at any other value, wherever transformers' model reads them."""

_CORRECTIONS = {("qwen2_moe", "norm_topk_prob"): routers.normalize_qwen2_shares}


@dataclass(frozen=True)
class Difference:
    text: str
    """What stock mlx-lm does, to follow the words "mlx-lm"."""
    correct: Callable[[nn.Module], None] | None = None
    """Makes a new model compute what transformers does."""
    limit: int | None = None
    """With no correction: the tokens up to which it makes no difference, which may be 0. None if unknown."""


def _family(value: object) -> object:
    """GELU's approximations are nearer to each other than 8 bits are to 16."""
    if isinstance(value, str):
        return "gelu" if value.startswith("gelu") else value.replace("swish", "silu")
    return value or None


def _unread(resolved: Resolved, used: set[str]) -> Iterator[Difference]:
    for key, default in resolved.defaults.items():
        value = resolved.values.get(key, default)
        if key in used or isinstance(value, list | tuple | dict) or _family(value) == _family(default):
            continue
        if not _HARMLESS.search(key) and not _SEEN_ELSEWHERE.search(key) and resolved.reads(key):
            correct = _CORRECTIONS.get((resolved.values["model_type"], key))
            limit = 0 if _CHANGES_LOGITS.search(key) and not correct else None
            yield Difference(f"ignores {key}: {json.dumps(value)}", correct, limit)


def _layer_types(values: Config, model: nn.Module, default: str) -> list[tuple[nn.Module, str]]:
    blocks = list(blocks_of(model).values())
    return list(zip(blocks, values.get("layer_types") or [default] * len(blocks), strict=False))


@cache
def _sliding(kind: type, window: int) -> type:
    def call(self: nn.Module, x: mx.array, mask: Any = None, cache: Any = None) -> Any:
        known = getattr(cache, "offset", 0)
        if not isinstance(known, int) or known + x.shape[1] > window:
            mask = create_attention_mask(x, cache, window, return_array=True)
        return kind.__call__(self, x, mask, cache)

    return type(kind.__name__, (kind,), {"__call__": call})


def _slide(values: Config, model: nn.Module) -> None:
    for block, kind in _layer_types(values, model, "sliding_attention"):
        if kind == "sliding_attention":
            object.__setattr__(block, "__class__", _sliding(block.__class__, values["sliding_window"]))


def _window(
    resolved: Resolved, fields: Fields, used: set[str], text: Config, model: nn.Module
) -> Iterator[Difference]:
    values = resolved.values
    window, kinds = values.get("sliding_window"), values.get("layer_types") or ["sliding_attention"]
    applies = (
        window and window < values.get("max_position_embeddings", 2**31) and "sliding_attention" in kinds
    )
    ignored = "sliding_window" not in used or ("layer_types" in fields and not text.get("layer_types"))
    if applies and ignored and resolved.reads("sliding_window"):
        said = f"ignores sliding_window: {window}, which matters only beyond {window:,} tokens"
        signatures = {tuple(inspect.signature(block).parameters) for block in blocks_of(model).values()}
        if signatures == {("x", "mask", "cache")}:
            yield Difference(said, partial(_slide, values))
        else:
            yield Difference(said, limit=window)


def _ropes(values: Config, model: nn.Module) -> Iterator[tuple[nn.Module, str, Config]]:
    """For each RoPE that transformers scales: the module that holds it, its name there, and the scaling."""
    for block, kind in _layer_types(values, model, "full_attention"):
        with suppress(LookupError):
            if (rope := rope_of(values, kind))["rope_type"] not in ("default", "mrope"):
                for holder in block.modules():
                    yield from ((holder, name, rope) for name in holder if re.search("rope|rotary", name))


def _rope_fault(module: Any, rope: Config) -> str | None:
    kind = rope["rope_type"]
    if type(module) is SuScaledRoPE and kind in LONG_ROPE:
        alike = all(rope.get(f"short_{key}") == rope.get(f"long_{key}") for key in ("factor", "mscale"))
        return None if alike else "uses LongRoPE's long_factor at every length, and ignores short_factor"
    if type(module) is YarnRoPE and rope.get("truncate") is False:
        return "rounds the ends of YaRN's ramp, though truncate is false"
    unscaled = type(module) in (SuScaledRoPE, mx.array) or (type(module) is nn.RoPE and module.scale == 1)
    return f"ignores the {kind} scaling of RoPE" if unscaled and rope.get("factor") != 1 else None


def _scale_ropes(values: Config, model: nn.Module) -> None:
    context, limit = values.get("max_position_embeddings", 1), None
    for holder, name, rope in list(_ropes(values, model)):
        if not _rope_fault(module := holder[name], rope):
            continue
        if type(module) is YarnRoPE:
            set_yarn_periods(module, yarn_periods(module.dims, rope, context))
        elif type(module) is mx.array:  # nanochat's, which turns backwards, and whose norms undo a magnitude
            holder[name] = -yarn_periods(2 * len(module), rope, context)
        else:
            dims = module.dim if type(module) is SuScaledRoPE else module.dims
            if values["model_type"] == "glm":  # mlx-lm's rotates whole heads
                dims = int(dims * rope.get("partial_rotary_factor", 1))
            holder[name] = scaled_rope(dims, getattr(module, "traditional", False), rope, context)
            limit = holder[name].limit if isinstance(holder[name], LongRoPE) else limit
    if limit:
        reread_at(limit, next(module for module in model.modules() if "layers" in module))


def _rope(values: Config, model: nn.Module) -> Iterator[Difference]:
    faults = {
        _rope_fault(h[name], rope): (h[name], rope["rope_type"]) for h, name, rope in _ropes(values, model)
    }
    for fault, (module, kind) in faults.items():
        if fault and kind in (("yarn",) if type(module) is mx.array else SCALINGS):
            yield Difference(fault, partial(_scale_ropes, values))
        elif fault:
            yield Difference(fault, limit=0)


def _of_the_type(kind: str, tensors: Iterable[str]) -> Iterator[Difference]:
    """What mlx-lm's forward pass does differently whatever the settings."""
    if kind == "gemma3n_text":  # mlxq gives it a cache in every pass
        yield Difference(
            "shares no keys and values between layers in a pass with no KV cache", lambda _: None
        )
    if kind == "jamba":
        yield Difference("makes the weights of a token's experts add up to one", routers.keep_jamba_shares)
    if kind == "ernie4_5_moe" and any(map(routers.ERNIE_BIAS.fullmatch, tensors)):
        said = "leaves out the router's e_score_correction_bias, and so may choose other experts"
        yield Difference(said, routers.add_ernie_bias)


def differences(
    resolved: Resolved,
    fields: Fields,
    used: set[str],
    config: Config,
    model: nn.Module,
    tensors: Iterable[str],
) -> tuple[Difference, ...]:
    """`config` is the translated one, `used` the settings that went into it, and `model` built from it."""
    return (
        *_unread(resolved, used),
        *_window(resolved, fields, used, text_config(config), model),
        *_rope(resolved.values, model),
        *_of_the_type(resolved.values["model_type"], tensors),
    )

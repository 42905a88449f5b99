"""The scalings of RoPE that mlx-lm leaves out or gets wrong, as transformers defines them."""

import math
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.rope_utils import initialize_rope

from mlxq.source.facts import Config
from mlxq.upstream.lm import empty_cache

LONG_ROPE = ("longrope", "su")
SCALINGS = ("yarn", "linear", "dynamic", "llama3", *LONG_ROPE)


def _periods(dims: int, base: float) -> mx.array:
    """The inverse of each pair's frequency, which is what `mx.fast.rope` takes."""
    return base ** (mx.arange(0, dims, 2, dtype=mx.float32) / dims)


def _factor(rope: Config, context: int) -> float:
    return rope.get("factor") or context / rope["original_max_position_embeddings"]


def yarn_periods(dims: int, rope: Config, context: int) -> mx.array:
    """Slow pairs are slowed by the factor, fast ones stay, and a ramp lies between."""
    base, original = rope["rope_theta"], rope.get("original_max_position_embeddings") or context
    low, high = (
        dims * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(base))
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dims - 1)
    ramp = mx.clip((mx.arange(dims // 2) - low) / (high - low or 0.001), 0, 1)
    return _periods(dims, base) / (ramp / _factor(rope, context) + 1 - ramp)


def _yarn_magnitude(rope: Config, context: int) -> float:
    slope = 0.1 * math.log(max(_factor(rope, context), 1))
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + slope * rope["mscale"]) / (1 + slope * rope["mscale_all_dim"])
    return 1 + slope


class ScaledRoPE(nn.Module):
    def __init__(self, dims: int, traditional: bool, periods: mx.array, magnitude: float) -> None:
        super().__init__()
        self.dims, self.traditional, self.magnitude, self._periods = dims, traditional, magnitude, periods

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        x = x * mx.where(mx.arange(x.shape[-1]) < self.dims, self.magnitude, 1).astype(x.dtype)
        return mx.fast.rope(
            x,
            self.dims,
            traditional=self.traditional,
            base=None,
            scale=1.0,
            offset=offset,
            freqs=self._periods,
        )


class LongRoPE(nn.Module):
    """`short_factor` for a text that fits the original context, and `long_factor` for a longer one."""

    def __init__(self, dims: int, traditional: bool, rope: Config, context: int) -> None:
        super().__init__()
        self.limit = rope.get("original_max_position_embeddings") or context
        usual = math.sqrt(1 + math.log(max(_factor(rope, context), 1)) / math.log(self.limit))
        self.short, self.long = (
            ScaledRoPE(
                dims,
                traditional,
                mx.array(rope[f"{kind}_factor"], mx.float32) * _periods(dims, rope["rope_theta"]),
                rope.get(f"{kind}_mscale") or rope.get("attention_factor") or usual,
            )
            for kind in ("short", "long")
        )

    def __call__(self, x: mx.array, offset: int = 0) -> mx.array:
        return (self.long if offset + x.shape[-2] > self.limit else self.short)(x, offset)


def scaled_rope(dims: int, traditional: bool, rope: Config, context: int) -> nn.Module:
    """`rope` holds transformers' parameters of one of the `SCALINGS`."""
    if rope["rope_type"] == "yarn":
        return ScaledRoPE(
            dims, traditional, yarn_periods(dims, rope, context), _yarn_magnitude(rope, context)
        )
    if rope["rope_type"] in LONG_ROPE:
        return LongRoPE(dims, traditional, rope, context)
    return initialize_rope(dims, rope["rope_theta"], traditional, rope | {"type": rope["rope_type"]}, context)


@cache
def _with_tokens(kind: type) -> type:
    """A kind of KV cache that remembers its tokens, also once it is quantized."""

    def to_quantized(self: Any, **settings: Any) -> Any:
        quantized = kind.to_quantized(self, **settings)  # type: ignore[attr-defined]
        quantized.tokens, quantized.is_long = self.tokens, self.is_long
        return quantized

    return type(
        kind.__name__, (kind,), {"to_quantized": to_quantized} if hasattr(kind, "to_quantized") else {}
    )


def reread_at(limit: int, body: nn.Module) -> None:
    """Make `body`, the part of a model that takes tokens and caches, read its text again when that grows
    past `limit`, as transformers does: keys that were cached under one factor are useless under the other."""

    class Rereading(type(body)):  # type: ignore[misc]
        rereads = True

        def __call__(self, tokens: mx.array, *more: Any, **named: Any) -> mx.array:
            if not (caches := next((a for a in (*more, *named.values()) if isinstance(a, list)), None)):
                return super().__call__(tokens, *more, **named)
            first, known = caches[0], caches[0].offset
            if not hasattr(first, "tokens"):
                first.__class__ = _with_tokens(first.__class__)
                first.tokens, first.is_long = tokens[:, :0], False
            first.tokens, was_long = mx.concatenate([first.tokens[:, :known], tokens], 1), first.is_long
            first.is_long = first.tokens.shape[1] > limit
            mx.eval(first.tokens)
            if first.is_long == was_long:
                return super().__call__(tokens, *more, **named)
            for layer in caches:
                empty_cache(layer)
            return super().__call__(first.tokens, *more, **named)[:, known:]

    object.__setattr__(body, "__class__", Rereading)


def rereads(model: nn.Module) -> bool:
    """Whether `reread_at` has changed the model, which then takes one text at a time, from its start."""
    return any(getattr(type(module), "rereads", False) for module in model.modules())

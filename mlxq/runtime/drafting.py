"""Speculative decoding: a small model drafts tokens, and the large one checks several at a time."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache, RotatingKVCache, can_trim_prompt_cache, make_prompt_cache

from mlxq.errors import MlxqError
from mlxq.wording import argument


def check_tokenizers(name: str, tokenizer: Any, draft_name: str, draft_tokenizer: Any) -> None:
    """Added tokens may differ, as they do between the sizes of one family."""
    sample = "The 2 models must agree on wörds."
    same_ids = tokenizer.encode(sample) == draft_tokenizer.encode(sample)
    if tokenizer.vocab_size != draft_tokenizer.vocab_size or not same_ids:
        raise MlxqError(
            f"{draft_name} cannot draft for {name}: their tokenizers differ. "
            f"Give a smaller model of the same family as {argument('draft_model')}."
        )


def match_vocabulary(draft: nn.Module, model: nn.Module) -> None:
    """Give `draft` logits as wide as `model`'s. Sizes of one family pad their vocabularies differently."""
    own, wanted = (
        m(mx.zeros((1, 1), mx.int32), cache=make_prompt_cache(m)).shape[-1] for m in (draft, model)
    )

    class Matched(type(draft)):  # type: ignore[misc]
        def __call__(self, tokens: mx.array, *more: Any, **named: Any) -> mx.array:
            logits = super().__call__(mx.minimum(tokens, own - 1), *more, **named)[..., :wanted]
            return mx.pad(logits, [(0, 0), (0, 0), (0, max(0, wanted - own))], constant_values=-math.inf)

    if own != wanted:
        object.__setattr__(draft, "__class__", Matched)


def make_rewindable(name: str, model: nn.Module) -> None:
    """Make sure that rejected tokens can be taken out of `model`'s cache.

    A sliding window's cache cannot be cut back once it is full, and mlx-lm would go on with the rejected
    tokens in it. So such a layer gets a whole cache, which its attention mask limits to the window.
    """
    if make_cache := getattr(model, "make_cache", None):
        model.make_cache = lambda: [KVCache() if type(c) is RotatingKVCache else c for c in make_cache()]
    cache = make_prompt_cache(model)
    # mlx-lm tells the two models' caches apart by counting layers.
    if not can_trim_prompt_cache(cache) or len(cache) != len(model.layers):
        raise MlxqError(
            f"{name} has recurrent layers or layers that share a cache, so mlx-lm cannot take back a "
            f"drafted token. Leave out {argument('draft_model')}."
        )


def cut_back(cache: list[Any], prompt_length: int) -> int:
    """Cut the caches of both models to the part of the prompt that all of them hold, and give its length.

    After a reply they stand at different lengths, and may end in tokens that were rejected.
    """
    lengths = [layer.offset if hasattr(layer, "offset") else layer.size() for layer in cache]
    known = min(prompt_length - 1, *lengths)
    for layer, length in zip(cache, lengths, strict=True):
        layer.trim(length - known)
    return known

"""The memory that a running model takes beside its weights, from shapes alone."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache, CacheList, make_prompt_cache

from mlxq.layout import block_prefix
from mlxq.runtime.settings import DEFAULTS
from mlxq.source.facts import Config, attention_heads, experts_per_token, text_config, vocabulary_size
from mlxq.source.survey import is_expert_stack

_STEP = DEFAULTS["prefill_step_size"]
_FUSED_HEADS = (64, 72, 80, 96, 128)
"""The head sizes for which Metal's attention over a prompt never holds the scores."""


def _leaves(caches: Sequence[Any]) -> Iterator[Any]:
    for cache in caches:
        yield from _leaves(cache.caches) if isinstance(cache, CacheList) else [cache]


def _feed(cache: Any, tokens: int) -> None:
    """Append the keys and values of `tokens` more tokens, lazily."""
    if hasattr(cache, "maybe_trim_front"):
        cache.maybe_trim_front()
    cache.update_and_fetch(
        *(mx.zeros((*a.shape[:2], tokens, a.shape[3]), a.dtype) for a in (cache.keys, cache.values))
    )


class Footprint:
    """Asks the model's own cache objects, so windows, latent keys and recurrent states count as they are.

    `model` is lazy, and nothing is computed. With `on_cpu`, the figures are for mlxq's own CPU kernels, which
    work in float32 and compute the logits of every token. Otherwise they are for Metal.
    """

    def __init__(self, model: nn.Module, config: Config, on_cpu: bool = False) -> None:
        self._model, self._config, self._on_cpu = model, text_config(config), on_cpu
        self._caches = self._after(2)
        stored = next(a for _, a in tree_flatten(model.parameters()) if mx.issubdtype(a.dtype, mx.floating))
        self._itemsize: int = 4 if on_cpu else stored.itemsize
        self._widening: int = self._itemsize // stored.itemsize
        self._block_outputs = self._widest_block()

    def _after(self, *steps: int) -> list[Any]:
        caches = make_prompt_cache(self._model)
        for tokens in steps:
            self._model(mx.zeros((1, tokens), mx.int32), cache=caches)
        return list(_leaves(caches))

    def cache_bytes(self, context: int) -> tuple[int, int]:
        """The caches' bytes once they hold `context` tokens, and the most that they take on the way."""
        if not all(isinstance(c, ArraysCache) or hasattr(c, "update_and_fetch") for c in self._caches):
            nbytes = sum(cache.nbytes for cache in self._after(max(context - 1, 1), 1))
            return self._widening * nbytes, self._widening * nbytes
        # Recurrent layers take a step of Python for each token, so the caches are fed without the model.
        final = most = 0
        for cache in self._caches:
            sizes = [cache.nbytes]
            if getattr(cache, "keys", None) is not None:
                cache = copy.deepcopy(cache)
                while cache.offset < context:
                    # As mlx-lm reads a prompt: whole steps, and the last token alone.
                    _feed(cache, max(1, min(_STEP - cache.offset % _STEP, context - 1 - cache.offset)))
                    sizes.append(cache.nbytes)
            final, most = final + sizes[-1], most + max(sizes)
        return self._widening * final, self._widening * most

    def _widest_block(self) -> int:
        """The most values that one block's matrices put out for a token."""
        top_k, blocks = experts_per_token(self._config), Counter[str]()
        for path, module in self._model.named_modules():
            if "weight" in module and module.weight.ndim > 1 and (block := block_prefix(path)):
                stack = math.prod(module.weight.shape[:-2])
                used = min(stack, top_k) if is_expert_stack(module) else stack
                blocks[block] += used * module.weight.shape[-2]
        return max(blocks.values(), default=0)

    def _scores(self, tokens: int, context: int) -> int:
        """One layer's attention scores, where no fused kernel avoids them."""
        if self._on_cpu:  # each core holds the scores of some queries, and they share a float32 mask
            return 4 * context * (2 * tokens + min(tokens, 128) * (attention_heads(self._config) or 1))
        attending = [cache for cache in self._caches if getattr(cache, "keys", None) is not None]
        capped = self._config.get("attn_logit_softcapping")
        unfused = [
            cache.keys
            for cache in attending
            if capped
            or cache.keys.shape[-1] != cache.values.shape[-1]
            or cache.keys.shape[-1] not in _FUSED_HEADS
        ]
        if not unfused:
            return 0
        heads = attention_heads(self._config) or unfused[0].shape[1]
        return heads * tokens * context * unfused[0].itemsize

    def work(self, tokens: int, context: int) -> int:
        """Bytes for reading `tokens` in one step. Outputs count twice, for the elementwise steps between."""
        logits = (vocabulary_size(self._config) or 0) if self._on_cpu else 0
        return 2 * tokens * (self._block_outputs + logits) * self._itemsize + self._scores(tokens, context)

    def at(self, context: int) -> tuple[int, int]:
        """Bytes of the KV cache with `context` tokens in it, and of the work of reading them as a prompt."""
        kv_cache, most = self.cache_bytes(context)
        return kv_cache, most - kv_cache + self.work(min(context, _STEP), context)

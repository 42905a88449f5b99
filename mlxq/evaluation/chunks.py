"""A long window as chunks, so that attention never holds a score for every pair of its tokens.

As in generation, a chunk finds the earlier ones in the KV cache. But here all the chunks go through one block
before the next is loaded, so only that block's cache is in memory. Each chunk's forward pass makes its masks
from empty caches that have the right offset, and a block is handed the filled one when its turn comes.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import cache as caches

from mlxq.walk.hooks import Call, arrays_in, intercepted, map_arrays
from mlxq.walk.language import block_sites, forward

_PROBE_TOKENS = 7


@dataclass(frozen=True, eq=False)
class Chunk:
    tokens: mx.array
    """[windows, length]."""
    batch: int
    """The same for the chunks of the same windows."""
    start: int = 0
    last: bool = True


def _leaves(cache: Any) -> Iterator[Any]:
    if isinstance(cache, list | caches.CacheList):
        for inner in getattr(cache, "caches", cache):
            yield from _leaves(inner)
    else:
        yield cache


class Chunks:
    """A model's forward pass on a `Chunk`. Within `handing_over()`, each block must meet them in order."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._filled: dict[tuple[int, int], Any] = {}
        """The caches in use, by batch and by place in the model's list."""
        given: Counter[int] = Counter()
        returned: list[tuple[str, list[mx.array]]] = []

        def note(path: str, call: Call) -> Any:
            arguments = [*call.args, *call.kwargs.values()]
            given.update({id(argument) for argument in (*arguments, *arrays_in(arguments))})
            held.append(arguments)
            returned.append((path, arrays_in([output := call.run()])))
            return output

        probe, held = caches.make_prompt_cache(model), list[Any]()  # what is held keeps its id
        with intercepted(block_sites(model), note):
            model(mx.zeros((1, _PROBE_TOKENS), mx.int32), cache=list(probe))
        self.possible = all(given[id(cache)] == 1 for cache in probe if cache is not None) and all(
            type(leaf).__module__ == caches.__name__ for leaf in _leaves(probe) if leaf is not None
        )
        """Whether each cache is one of mlx-lm's own, and belongs to one block. If not, read windows whole."""
        self._unread = {
            path: {i for i, array in enumerate(arrays) if i and array.ndim == 4 and not given[id(array)]}
            for path, arrays in returned[:-1]
        }
        """Keys and values that a block returns and no later one takes. Gemma 4 would hold them all."""

    def forward(self, chunk: Chunk) -> mx.array:
        if chunk.start == 0 and chunk.last:
            return forward(self._model, chunk.tokens)
        empty = caches.make_prompt_cache(self._model)
        for place, cache in enumerate(empty):
            if cache is not None:
                cache.stands_for = (chunk.batch, place), chunk.start == 0, chunk.last
        for leaf in _leaves(empty):
            if hasattr(leaf, "offset"):
                leaf.offset = chunk.start
        return self._model(chunk.tokens, cache=empty)

    def _fill(self, argument: Any) -> Any:
        if not hasattr(argument, "stands_for"):
            return argument
        key, first, last = argument.stands_for
        if first:
            self._filled[key] = deepcopy(argument)
        return self._filled.pop(key) if last else self._filled[key]

    def _run(self, path: str, call: Call) -> Any:
        named = {name: self._fill(value) for name, value in call.kwargs.items()}
        output = call.function(*map(self._fill, call.args), **named)
        if not (unread := self._unread.get(path)):
            return output
        places = count()
        return map_arrays(lambda array: mx.array(mx.nan) if next(places) in unread else array, output)

    def handing_over(self) -> AbstractContextManager[None]:
        return intercepted(block_sites(self._model), self._run)

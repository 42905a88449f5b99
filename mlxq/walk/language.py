"""A language model of mlx-lm's as the subject of a walk: its batches are tokens [B, T]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from mlxq.checkpoint.architecture import blocks_of
from mlxq.checkpoint.source import Source
from mlxq.walk.hooks import Call, Site, arrays_in, hidden, hollow, intercepted, map_arrays
from mlxq.walk.schedule import unwalkable
from mlxq.walk.subject import Subject

_PROBE = (3, 7)


def shares_caches(model: nn.Module) -> bool:
    """Whether later blocks read the keys and values of earlier ones."""
    return len(make_prompt_cache(model)) < len(model.layers)


def caches_for(model: nn.Module, tokens: mx.array) -> list[Any] | None:
    """A cache would grow with the layers, so only a model that needs one gets one."""
    if not shares_caches(model):
        return None
    caches = make_prompt_cache(model)
    for cache in caches:
        cache.step = tokens.shape[1]  # by default it makes room for 256 tokens of every window
    return caches


def forward(model: nn.Module, tokens: mx.array) -> Any:
    return model(tokens, cache=caches) if (caches := caches_for(model, tokens)) else model(tokens)


def language_model(name: str, load: Callable[[], nn.Module], **more: Any) -> Subject:
    blocks, probe = list(blocks_of(more.get("outline", load)())), mx.zeros(_PROBE, mx.int32)
    subject = Subject(name, load, blocks, forward, probe, probe.size, **more)
    if not blocks:
        raise unwalkable(subject, "it has no list of layers")
    return subject


def subject_of(source: Source) -> Subject:
    outline = partial(source.load, shapes_only=True)
    return language_model(
        source.location.name, source.load, outline=outline, read=source.read, read_ahead=source.read_ahead
    )


def block_sites(model: nn.Module) -> list[Site]:
    return [Site(*item) for item in blocks_of(model).items()]


class Ends:
    """The model's own code before and after its blocks, none of which runs.

    Make it outside a walk. Only weights outside the blocks are ever evaluated, so `model` may be lazy.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._sites = model, block_sites(model)
        self._outputs: dict[str, Any] = {}

        def note(path: str, call: Call) -> Any:
            self._outputs[path] = hollow(call.run())
            return self._outputs[path]

        with intercepted(self._sites, note):
            self.vocabulary: int = forward(model, mx.zeros(_PROBE, mx.int32)).shape[-1]
        shape = hidden(next(reversed(self._outputs.values()))).shape
        self._axis = next(axis for axis in range(len(shape)) if shape[axis : axis + 2] == _PROBE)

    def rows(self, states: mx.array) -> mx.array:
        """A block's hidden states as one row a token, [T, ...]. Some models carry several streams a token."""
        return mx.moveaxis(states.flatten(self._axis, self._axis + 1), self._axis, 0)

    def _answer(self, path: str, states: mx.array) -> Any:
        first = arrays_in(self._outputs[path])[0]
        return map_arrays(lambda array: states if array is first else array, self._outputs[path])

    def logits(self, rows: mx.array) -> mx.array:
        """Logits [T, V] from `rows` of the last block's output: the final norm, the head and any scaling."""
        states = mx.expand_dims(mx.moveaxis(rows, 0, self._axis), self._axis)
        with intercepted(self._sites, lambda path, _: self._answer(path, states)):
            return forward(self._model, mx.zeros((1, len(rows)), mx.int32))[0]

    def calls(self, tokens: mx.array) -> dict[str, Call]:
        """The call of each block, if every block gave back what it got."""
        found: dict[str, Call] = {}
        with intercepted(self._sites, lambda path, call: self._answer(path, found.setdefault(path, call).x)):
            forward(self._model, tokens)
        return found

"""A language model of mlx-lm's, prepared for a walk. Its batches are tokens [B, T]."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models.cache import make_prompt_cache

from mlxq.errors import MlxqError
from mlxq.source.architecture import blocks_of
from mlxq.source.checkpoint import Source
from mlxq.walk.hooks import Call, Site, arrays_in, hidden, intercepted, map_arrays, product_site
from mlxq.walk.schedule import unwalkable
from mlxq.walk.walkable import Walkable
from mlxq.wording import argument

_PROBE = (3, 11)
"""Windows and tokens. Some models take up to 8 tokens one at a time, as when they check a draft."""


def shares_caches(model: nn.Module) -> bool:
    """Whether later blocks read the keys and values of earlier ones."""
    return len(make_prompt_cache(model)) < len(model.layers)


def caches_for(model: nn.Module, tokens: mx.array) -> list[Any] | None:
    """KV caches, but only for a model that shares them between layers, since they cost memory."""
    if not shares_caches(model):
        return None
    caches = make_prompt_cache(model)
    for cache in caches:
        cache.step = tokens.shape[1]  # by default it makes room for 256 tokens of every window
    return caches


def forward(model: nn.Module, tokens: mx.array) -> Any:
    return model(tokens, cache=caches) if (caches := caches_for(model, tokens)) else model(tokens)


def language_model(name: str, load: Callable[[], nn.Module], **more: Any) -> Walkable:
    blocks, probe = list(blocks_of(more.get("outline", load)())), mx.zeros(_PROBE, mx.int32)
    walkable = Walkable(name, load, blocks, forward, probe, probe.size, **more)
    if not blocks:
        raise unwalkable(walkable, "it has no list of layers")
    return walkable


def walkable_source(source: Source) -> Walkable:
    outline = partial(source.load, shapes_only=True)
    return language_model(
        source.location.name, source.load, outline=outline, read=source.read, read_ahead=source.read_ahead
    )


def block_sites(model: nn.Module) -> list[Site]:
    return [Site(*item) for item in blocks_of(model).items()]


def _sites_outside_blocks(model: nn.Module) -> list[Site]:
    blocks = [f"{path}." for path in blocks_of(model)]
    return [
        product_site(path, module)
        for path, module in model.named_modules()
        if path
        and callable(module)
        and not any(f"{path}.".startswith(block) or block.startswith(f"{path}.") for block in blocks)
    ]


def _unknown(leaf: Any) -> Any:
    """A stand-in for part of a block's output. It holds no weights alive, and shows as NaN if it is read."""
    if isinstance(leaf, mx.array):
        value = mx.nan if mx.issubdtype(leaf.dtype, mx.floating) else 0
        return mx.broadcast_to(mx.array(value, leaf.dtype), leaf.shape)
    if hasattr(leaf, "__dict__"):
        vars(leaf := copy(leaf)).update(tree_map(_unknown, vars(leaf)))
    return leaf


class EmbedAndHead:
    """Runs the embedding, final norm and head, with the blocks stubbed out.

    A window's logits can be larger than a block, so they are taken a few rows at a time. A row is a token's
    input to the final norm: by then a model has mixed its streams, and all that follows is token by token.

    Make it outside a walk. Only weights outside the blocks are ever evaluated, so `model` may be lazy.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._blocks = model, block_sites(model)
        self._outputs: dict[str, Any] = {}
        outside, widths = {site.path: site for site in _sites_outside_blocks(model)}, dict[str, int]()

        def note(path: str, call: Call) -> Any:
            output = call.run()
            if path not in outside:
                self._outputs[path] = tree_map(_unknown, output)
                widths.clear()
            elif arrays_in(call.args[:1]) and call.x.shape[:-1] == _PROBE:
                widths[path] = call.x.shape[-1]
            return output

        with intercepted([*outside.values(), *self._blocks], note):
            self.vocabulary: int = forward(model, mx.zeros(_PROBE, mx.int32)).shape[-1]
        if not widths:
            raise MlxqError("This model has no norm or head after its blocks, so mlxq cannot score it.")
        matrices = {path for path in widths if getattr(outside[path].module.get("weight"), "ndim", 0) > 1}
        self.norm = outside[min(reversed(widths), key=lambda path: (widths[path], path in matrices))]
        """The final norm, or the head of a model that has none."""
        self.width = widths[self.norm.path]
        shape = hidden(next(reversed(self._outputs.values()))).shape
        self._axis = next(axis for axis in range(len(shape)) if shape[axis : axis + 2] == _PROBE)

    def _answer(self, path: str, states: mx.array) -> Any:
        """A block's output, with these hidden states. All are copies: Gemma 3n changes them in place."""
        first = hidden(self._outputs[path])
        return map_arrays(lambda array: mx.array(states if array is first else array), self._outputs[path])

    def check_rows(self) -> None:
        """Stop unless `rows` can serve this model."""
        self.rows(mx.repeat(hidden(next(reversed(self._outputs.values()))), 2, self._axis + 1))

    def rows(self, states: mx.array) -> mx.array:
        """The rows [T, width] that follow from the last block's hidden states."""
        found: list[mx.array] = []

        def handle(path: str, call: Call) -> Any:
            if path != self.norm.path:
                return self._answer(path, states)
            found.append(call.x)
            return call.run()

        try:
            with intercepted([self.norm, *self._blocks], handle):
                forward(self._model, mx.zeros(states.shape[self._axis : self._axis + 2], mx.int32))
        except ValueError as error:
            raise MlxqError(
                "This model's head reads more than the hidden states of its last block, so mlxq cannot take "
                f"gradients through it. Use a recipe, with {argument('method', 'calibrated')}."
            ) from error
        return found[0].flatten(0, 1)

    def logits(self, rows: mx.array) -> mx.array:
        """Logits [T, V] from rows [T, width]: the final norm, the head and any scaling."""

        def handle(path: str, call: Call) -> Any:
            if path != self.norm.path:
                return map_arrays(mx.array, self._outputs[path])
            return call.function(rows[None], *call.args[1:], **call.kwargs)

        with intercepted([self.norm, *self._blocks], handle):
            return forward(self._model, mx.zeros(_PROBE, mx.int32))[0]

    def calls(self, tokens: mx.array) -> dict[str, Call]:
        """The arguments that each block is called with, when every block returns its input."""
        found: dict[str, Call] = {}
        with intercepted(self._blocks, lambda path, call: self._answer(path, found.setdefault(path, call).x)):
            forward(self._model, tokens)
        return found


def split_windows(windows: mx.array, tokens: int) -> list[mx.array]:
    step = max(1, tokens // windows.shape[1])
    return [windows[start : start + step] for start in range(0, len(windows), step)]

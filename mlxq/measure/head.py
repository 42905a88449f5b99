"""Logits in pieces of rows, from the hidden states that reach a model's head.

A window's logits can be larger than a block. What a model does from its head on (a tied embedding, a scale,
a soft cap) is in its own forward pass, so that pass is run for each piece, with the blocks skipped.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from mlxq.checkpoint.architecture import blocks_of
from mlxq.errors import MlxqError
from mlxq.walk.hooks import Call, Site, intercepted, product_site
from mlxq.walk.language import block_sites

Forward = Callable[[nn.Module, mx.array], mx.array]
"""Runs a model on tokens [batch, length]."""

_PROBE_TOKENS = 7


def _sites_outside_blocks(model: nn.Module) -> list[Site]:
    blocks = [f"{path}." for path in blocks_of(model)]
    return [
        product_site(path, module)
        for path, module in model.named_modules()
        if path
        and callable(module)
        and not any(f"{path}.".startswith(block) or block.startswith(f"{path}.") for block in blocks)
    ]


def _not_a_number(leaf: Any) -> Any:
    """Takes no memory, and would show in the logits if they depended on it."""
    if isinstance(leaf, mx.array) and mx.issubdtype(leaf.dtype, mx.floating):
        return mx.broadcast_to(mx.array(mx.nan, leaf.dtype), leaf.shape)
    return leaf


class Head:
    """The last module of a model to be given its hidden states, and all that follows it."""

    def __init__(self, model: nn.Module, forward: Forward) -> None:
        sites = {site.path: site for site in _sites_outside_blocks(model)}
        widths: dict[str, int] = {}

        def note(path: str, call: Call) -> Any:
            if path not in sites:
                widths.clear()  # a block: the head is still to come
            elif isinstance(call.x, mx.array) and call.x.shape[:-1] == (1, _PROBE_TOKENS):
                widths[path] = call.x.shape[-1]
            return call.run()

        with intercepted([*sites.values(), *block_sites(model)], note):
            self.words: int = forward(model, mx.zeros((1, _PROBE_TOKENS), mx.int32)).shape[-1]
        if not widths:
            raise MlxqError("This model has no norm or head after its blocks, so mlxq cannot score it.")
        self.site = sites[min(reversed(widths), key=widths.__getitem__)]
        self.width = widths[self.site.path]
        self._model, self._forward = model, forward
        self._skipped: dict[tuple[str, int], Any] = {}

    def logits(self, rows: mx.array) -> mx.array:
        """The logits [count, words] of hidden states [count, width] that reached `site`."""

        def handle(path: str, call: Call) -> Any:
            if path == self.site.path:
                return call.function(rows[None], *call.args[1:], **call.kwargs)
            if (key := (path, len(rows))) not in self._skipped:
                self._skipped[key] = tree_map(_not_a_number, call.run())
            return self._skipped[key]

        with intercepted([self.site, *block_sites(self._model)], handle):
            return self._forward(self._model, mx.zeros((1, len(rows)), mx.int32))[0]

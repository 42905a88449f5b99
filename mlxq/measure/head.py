"""Logits in pieces of rows, from the hidden states that reach a model's head.

A window's logits can be larger than a block. What a model does from its head on (a tied embedding, a scale,
a soft cap) is in its own forward pass, so that pass is run for each piece, with the blocks skipped.
Unlike `Ends`, this also serves a model that mixes several outputs of its last block, as DeepSeek-V4.1 does.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.checkpoint.architecture import blocks_of
from mlxq.errors import MlxqError
from mlxq.walk.hooks import Call, Site, arrays_in, intercepted, map_arrays, product_site
from mlxq.walk.language import block_sites, forward

_PROBE = (1, 7)


def _sites_outside_blocks(model: nn.Module) -> list[Site]:
    blocks = [f"{path}." for path in blocks_of(model)]
    return [
        product_site(path, module)
        for path, module in model.named_modules()
        if path
        and callable(module)
        and not any(f"{path}.".startswith(block) or block.startswith(f"{path}.") for block in blocks)
    ]


def _not_a_number(array: mx.array) -> mx.array:
    """Takes no memory, and would show in the logits if they depended on it."""
    floating = mx.issubdtype(array.dtype, mx.floating)
    return mx.broadcast_to(mx.array(mx.nan, array.dtype), array.shape) if floating else array


class Head:
    """The last module of a model to be given its hidden states, and all that follows it.

    `twin` is a lazy copy of the model, which is traced and never evaluated.
    """

    def __init__(self, twin: nn.Module) -> None:
        sites = {site.path: site for site in _sites_outside_blocks(twin)}
        widths: dict[str, int] = {}
        self._skipped: dict[str, Any] = {}

        def note(path: str, call: Call) -> Any:
            output = call.run()
            if path not in sites:
                self._skipped[path] = map_arrays(_not_a_number, output)
                widths.clear()  # a block: the head is still to come
            elif arrays_in(call.args[:1]) and call.x.shape[:-1] == _PROBE:
                widths[path] = call.x.shape[-1]
            return output

        with intercepted([*sites.values(), *block_sites(twin)], note):
            self.words: int = forward(twin, mx.zeros(_PROBE, mx.int32)).shape[-1]
        if not widths:
            raise MlxqError("This model has no norm or head after its blocks, so mlxq cannot score it.")
        self._path = min(reversed(widths), key=widths.__getitem__)
        self.width = widths[self._path]

    def site(self, model: nn.Module) -> Site:
        return product_site(self._path, dict(model.named_modules())[self._path])

    def logits(self, model: nn.Module, pieces: Iterable[mx.array]) -> Iterator[mx.array]:
        """The logits [count, words] of each piece of hidden states [count, width] that reached `site`."""
        sites = [self.site(model), *block_sites(model)]

        def handle(rows: mx.array, path: str, call: Call) -> Any:
            if path != self._path:
                return self._skipped[path]
            return call.function(rows[None], *call.args[1:], **call.kwargs)

        for rows in pieces:
            with intercepted(sites, partial(handle, rows)):
                logits = forward(model, mx.zeros(_PROBE, mx.int32))[0]
            yield logits

"""Which rows of a checkpoint's tensors make each of mlx-lm's weights.

`sanitize()` is run on stand-ins that hold the number of each row. Where it has moved whole rows and done
nothing else, codes can take the same way as the floats, forwards or back.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping

import mlx.core as mx

from mlxq.source.readers.contents import Contents
from mlxq.source.readers.lineage import Origin

MOVES = frozenset(
    ("Concatenate", "Contiguous", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze")
) | {"Transpose", "Unflatten"}
"""The operations that change no value."""

_STAND_IN_WIDTH = 3
"""No real weight is this wide, so an operation on columns shows in the shape."""

Translate = Callable[[dict[str, mx.array]], dict[str, mx.array]]


class RowOrigins:
    """Traces the weights in `origins`. `names` are those that are made of whole rows."""

    def __init__(self, contents: Contents, origins: Mapping[str, Origin], translate: Translate) -> None:
        self._contents, self._origins, self._translate = contents, origins, translate
        self._first_rows: dict[str, int] = {}
        moved = {
            name
            for name, origin in origins.items()
            if origin.operations and origin.operations <= MOVES and self._number_rows(origin)
        }
        self._rows = self._trace(moved) or self._trace_by_kind(moved)
        self._moved = set(self._rows)
        self.names = self._moved | {name for name, origin in origins.items() if not origin.operations}

    def numbers(self, name: str) -> mx.array | None:
        """For each row of a weight, its lazy number among the rows of its sources, taken in their order.

        None for a weight that is its one source, unchanged.
        """
        if name not in self._moved:
            return None
        # Each is handed out once, so that nothing evaluated stays alive here.
        if name not in self._rows:
            self._rows = self._trace(self._moved)
        return self._rows.pop(name)

    def _number_rows(self, origin: Origin) -> bool:
        """Number the rows of a weight's sources in one run, unless another weight needs them otherwise."""
        first, numbers = 0, {}
        for source in origin.sources:
            *rows, width = self._contents.entries[source].shape
            if width != origin.shape[-1] or self._first_rows.get(source, first) != first:
                return False
            numbers[source] = first
            first += math.prod(rows)
        self._first_rows |= numbers
        return True

    def _trace(self, names: set[str]) -> dict[str, mx.array]:
        """The row numbers of those of the named weights whose rows stay whole."""
        if not names:
            return {}
        tensors = self._contents.placeholders()
        for source in {source for name in names for source in self._origins[name].sources}:
            *rows, _ = tensors[source].shape
            first = self._first_rows[source]
            numbers = mx.arange(first, first + math.prod(rows)).reshape(*rows, 1)
            tensors[source] = mx.broadcast_to(numbers, (*rows, _STAND_IN_WIDTH))
        try:
            traced = self._translate(tensors)
        except Exception:  # it counts on the true width somewhere
            return {}
        return {
            name: traced[name][..., 0]
            for name in names
            if name in traced and traced[name].shape == (*self._origins[name].shape[:-1], _STAND_IN_WIDTH)
        }

    def _trace_by_kind(self, names: set[str]) -> dict[str, mx.array]:
        """Keep one kind of module that cannot be traced from spoiling the rest."""
        kinds: dict[str, set[str]] = defaultdict(set)
        for name in names:
            kinds[re.sub(r"\d+", "N", self._origins[name].sources[0])].add(name)
        return self._trace({name for kind in kinds.values() for name in self._trace(kind)})

"""Take a quantized source's codes through `sanitize()` and onto a recipe's grid, with no rounding.

`sanitize()` knows only floats. So it is run on stand-ins that hold the number of each row, and where it
has moved whole rows and done nothing else, the same rows of the codes are gathered.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxq.checkpoint.readers.contents import Contents
from mlxq.checkpoint.readers.encoded import spread
from mlxq.checkpoint.readers.lineage import Origin
from mlxq.grid import Grid
from mlxq.packing import Packed, concatenate, pack, unpack

_MOVES = frozenset(
    ("Concatenate", "Contiguous", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze")
) | {"Transpose", "Unflatten"}

_STAND_IN_WIDTH = 3
"""No real weight is this wide, so an operation on columns shows in the shape."""

_UNIT_SCALE = 127
"""The E8M0 code of 1."""

Sanitize = Callable[[dict[str, mx.array]], dict[str, mx.array]]


def holds(grid: Grid, stored: Grid) -> bool:
    """Whether every weight on `stored` lies on `grid` too."""
    if "affine" not in (grid.mode, stored.mode):
        return grid.mode == stored.mode or (stored.mode, grid.mode) == ("mxfp4", "mxfp8")
    finer = grid.bits >= stored.bits and stored.group_size % grid.group_size == 0
    return grid.mode == stored.mode and finer and (stored.symmetric or not grid.symmetric)


def refine(packed: Packed, grid: Grid) -> Packed:
    """The same weights on a grid that `holds` them."""
    if packed.biases is None:
        if grid.mode == packed.grid.mode:
            return packed
        values = replace(packed, scales=mx.full(packed.scales.shape, _UNIT_SCALE, mx.uint8)).decode()
        return Packed(grid, mx.to_fp8(values).view(mx.uint32), packed.scales)
    words, scales, biases, old = packed.weight, packed.scales, packed.biases, packed.grid
    if grid.bits > old.bits:
        codes = unpack(words, old.bits)
        if grid.symmetric:
            codes = codes + (2 ** (grid.bits - 1) - 2 ** (old.bits - 1))
            biases = scales * -(2 ** (grid.bits - 1))
        words = pack(codes, grid.bits)
    times = old.group_size // grid.group_size
    return Packed(grid, words, *(spread(a, times, a.shape[-1] * times) for a in (scales, biases)))


def _common_grid(grids: list[Grid]) -> Grid | None:
    """The coarsest grid that holds each part of a stacked or fused module."""
    widest, size = max(grids, key=lambda grid: grid.bits), min(grid.group_size for grid in grids)
    common = replace(widest, group_size=size, symmetric=all(grid.symmetric for grid in grids))
    return common if all(holds(common, grid) for grid in grids) else None


@dataclass(frozen=True)
class _Route:
    sources: tuple[str, ...]
    shape: tuple[int, ...]
    grid: Grid


class Carrier:
    """The codes of each weight that `sanitize()` makes from whole rows of quantized ones."""

    def __init__(self, contents: Contents, origins: Mapping[str, Origin], sanitize: Sanitize) -> None:
        self._contents, self._sanitize = contents, sanitize
        self._routes: dict[str, _Route] = {}
        self._moved: set[str] = set()
        self._first_rows: dict[str, int] = {}
        for name, origin in origins.items():
            grids = [weight.grid if (weight := contents.encoded.get(s)) else None for s in origin.sources]
            if not (name.endswith(".weight") and grids and all(grids) and origin.operations <= _MOVES):
                continue
            grid = _common_grid([grid for grid in grids if grid])
            if grid and (not origin.operations or self._number_rows(origin)):
                self._routes[name] = _Route(origin.sources, origin.shape, grid)
                if origin.operations:
                    self._moved.add(name)
        self._rows = self._trace(self._moved) or self._trace_by_kind()
        self._routes = {n: r for n, r in self._routes.items() if n in self._rows or n not in self._moved}
        self._moved = set(self._rows)

    @property
    def grids(self) -> dict[str, Grid]:
        """By the weight's name."""
        return {name: route.grid for name, route in self._routes.items()}

    def _number_rows(self, origin: Origin) -> bool:
        """Number the rows of a weight's sources in one run, unless another weight needs them otherwise."""
        first, numbers = 0, {}
        for source in origin.sources:
            *rows, width = self._contents.encoded[source].shape
            if width != origin.shape[-1] or self._first_rows.get(source, first) != first:
                return False
            numbers[source] = first
            first += math.prod(rows)
        self._first_rows |= numbers
        return True

    def _trace(self, names: set[str]) -> dict[str, mx.array]:
        """For those of the named weights whose rows stay whole, the lazy number of each row."""
        if not names:
            return {}
        tensors = self._contents.placeholders()
        for source in {source for name in names for source in self._routes[name].sources}:
            *rows, _ = tensors[source].shape
            first = self._first_rows[source]
            numbers = mx.arange(first, first + math.prod(rows)).reshape(*rows, 1)
            tensors[source] = mx.broadcast_to(numbers, (*rows, _STAND_IN_WIDTH))
        try:
            traced = self._sanitize(tensors)
        except Exception:  # it counts on the true width somewhere
            return {}
        return {
            name: traced[name][..., 0]
            for name in names
            if name in traced and traced[name].shape == (*self._routes[name].shape[:-1], _STAND_IN_WIDTH)
        }

    def _trace_by_kind(self) -> dict[str, mx.array]:
        """Keep one kind of module that `sanitize()` cannot trace from spoiling the rest."""
        kinds: dict[str, set[str]] = defaultdict(set)
        for name in self._moved:
            kinds[re.sub(r"\d+", "N", self._routes[name].sources[0])].add(name)
        return self._trace({name for kind in kinds.values() for name in self._trace(kind)})

    def packed(self, name: str, grid: Grid) -> Packed | None:
        """Lazy, and on the CPU: Metal's watchdog stops GPU work that waits for a read."""
        with mx.stream(mx.cpu):
            return self._packed(name, grid)

    def _packed(self, name: str, grid: Grid) -> Packed | None:
        route = self._routes.get(name)
        if not route or not holds(grid, route.grid):
            return None
        found = self._contents.packed(route.sources)
        if found is None:
            return None
        parts = [refine(part, grid) for part in found]
        if name not in self._moved:
            return parts[0]
        # Each is handed out once, so that nothing evaluated stays alive here.
        if name not in self._rows:
            self._rows = self._trace(self._moved)
        rows = self._rows.pop(name)
        stack = concatenate([part.map(lambda array: array.flatten(0, -2)) for part in parts])
        return stack.map(lambda array: mx.take(array, rows, axis=0))

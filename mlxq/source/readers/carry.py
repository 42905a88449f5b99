"""Take a quantized source's codes to mlx-lm's modules and onto a recipe's grid, with no rounding."""

from collections.abc import Mapping
from dataclasses import replace

import mlx.core as mx

from mlxq.device import after_reads
from mlxq.grid import Grid
from mlxq.packing import Packed, concatenate, pack, unpack
from mlxq.source.readers.contents import Contents
from mlxq.source.readers.encoded import spread
from mlxq.source.readers.lineage import Origin
from mlxq.source.readers.rows import RowOrigins, Translate

_UNIT_SCALE = 127
"""The E8M0 code of 1."""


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
    return common if all(common.holds(grid) for grid in grids) else None


class Carrier:
    """The codes of each weight that is made from whole rows of quantized ones."""

    def __init__(self, contents: Contents, origins: Mapping[str, Origin], translate: Translate) -> None:
        self._contents, self._origins = contents, origins
        common = {}
        for name, origin in origins.items():
            grids = [weight.grid if (weight := contents.encoded.get(s)) else None for s in origin.sources]
            if name.endswith(".weight") and grids and all(grids):
                common[name] = _common_grid([grid for grid in grids if grid])
        self._rows = RowOrigins(
            contents, {name: origins[name] for name, grid in common.items() if grid}, translate
        )
        self.grids = {name: grid for name, grid in common.items() if grid and name in self._rows.names}
        """By the weight's name."""

    def _has_integer_zeros(self, sources: tuple[str, ...]) -> bool:
        """Whether these affine weights have integer zeros and float16 scales."""
        contents = self._contents
        dtypes = {contents.stored[part].dtype for name in sources for part in contents.encoded[name].parts}
        return contents.format != "mlx" and not dtypes & {"BF16", "F32"}

    def packed(self, name: str, grid: Grid) -> Packed | None:
        """The lazy codes of a weight on `grid`, if they carry over."""
        if name not in self.grids or not grid.holds(self.grids[name]):
            return None
        sources = self._origins[name].sources
        if grid.integer_zero and not self._has_integer_zeros(sources):
            return None
        with after_reads():
            found = self._contents.packed(sources, mx.float32 if grid.integer_zero else None)
            if found is None:
                return None
            parts = [refine(part, grid) for part in found]
            if (rows := self._rows.numbers(name)) is None:
                return parts[0]
            stack = concatenate([part.map(lambda array: array.flatten(0, -2)) for part in parts])
            return stack.map(lambda array: mx.take(array, rows, axis=0))

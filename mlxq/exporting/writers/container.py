"""A GPTQ or AutoRound checkpoint: the source's own tensors, with solved modules in place of its layers."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.exporting.writers import auto_round, gptq, integers
from mlxq.exporting.writers.integers import Layers, block_list, stored_name
from mlxq.exporting.writers.placement import Placement, Unit
from mlxq.grid import Grid
from mlxq.output.shards import ShardWriter
from mlxq.packing import Packed, take_packed
from mlxq.progress import Progress
from mlxq.source.checkpoint import Source
from mlxq.source.facts import text_config
from mlxq.source.readers.contents import float_config
from mlxq.source.tensors import Entry, read_json
from mlxq.upstream.vlm import has_tower

WRITERS = {"gptq": gptq, "auto-round": auto_round}


class Container:
    """The checkpoint of the format `name` in which the modules in `grids` are quantized."""

    def __init__(self, name: str, source: Source, placement: Placement, grids: Mapping[str, Grid]) -> None:
        self.writer, self._source, self._placement, self._grids = WRITERS[name], source, placement, grids
        self._units = [unit for unit in placement.units if unit.unstacked or unit.paths[0] in grids]
        own = source.contents.entries
        self._floats = dict(own)  # with each quantized layer as one weight
        for unit in (unit for unit in self._units if unit.unstacked):
            self._unstack(unit)
        layers = {layer: grids.get(unit.paths[0]) for unit in self._units for layer in unit.layers}
        lists = {block_list(layer) for layer, grid in layers.items() if grid} - {None}
        matrices = {
            tensor.removesuffix(".weight"): math.prod(entry.shape)
            for tensor, entry in self._floats.items()
            if tensor.endswith(".weight") and len(entry.shape) == 2
        }
        in_scope = {n: layers.get(n) for n in matrices if layers.get(n) or block_list(n) in lists}
        self._stored_name = rename = partial(stored_name, architecture=source.config["model_type"])
        self.layers = Layers(
            {rename(name): grid for name, grid in in_scope.items()},
            {rename(name): size for name, size in matrices.items()},
            source.config["model_type"],
            has_tower(source.config),
        )
        self.entries: dict[str, Entry] = {}
        """The tensors as they are stored."""
        for tensor, entry in self._floats.items():
            layer = tensor.removesuffix(".weight")
            if grid := layers.get(layer):
                self.entries |= {rename(f"{layer}.{n}"): e for n, e in self._parts(entry.shape, grid).items()}
            else:
                self.entries[rename(tensor)] = entry

    def _unstack(self, unit: Unit) -> None:
        for kind in ("weight", "bias"):
            if (origin := self._source.origins.get(f"{unit.paths[0]}.{kind}")) and origin.sources:
                dtype = self._source.contents.entries[origin.sources[0]].dtype
                for name in origin.sources:
                    self._floats.pop(name, None)
                for layer, shape in unit.layers.items():
                    self._floats[f"{layer}.{kind}"] = Entry(dtype, shape if kind == "weight" else shape[:1])

    def _parts(self, shape: tuple[int, ...], grid: Grid) -> dict[str, Entry]:
        outputs, inputs = shape
        order = {"g_idx": Entry("I32", (inputs,))} if self.writer.G_IDX else {}
        return integers.entries((outputs, inputs), grid) | order

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())

    def module_bytes(self) -> dict[str, int]:
        """By path, the bytes of each quantized module. Those that share layers share their bytes by rows."""
        found: dict[str, int] = {}
        for unit in (unit for unit in self._units if unit.paths[0] in self._grids):
            grid = self._grids[unit.paths[0]]
            total = sum(e.nbytes for shape in unit.layers.values() for e in self._parts(shape, grid).values())
            sizes = {path: math.prod(self._source.origins[f"{path}.weight"].shape) for path in unit.paths}
            found |= {path: total * size // sum(sizes.values()) for path, size in sizes.items()}
        return found

    def write_config(self, folder: Path) -> None:
        """The source's own config.json with the settings, and the file in which their tool keeps them too."""
        settings = self.writer.settings(self.layers)
        config = float_config(read_json(self._source.folder / "config.json")) | {
            "quantization_config": settings
        }
        config.pop("_name_or_path", None)
        if self.layers.heads:
            for part in (config, text_config(config)):
                part["tie_word_embeddings"] = False
        for name, data in (("config.json", config), (self.writer.SETTINGS_FILE, settings)):
            (folder / name).write_text(json.dumps(data, indent=2) + "\n")

    def _quantized(self, unit: Unit, modules: list[Packed]) -> Iterator[tuple[str, mx.array]]:
        mx.eval([module.arrays() for module in modules])
        split, grid = self._placement.splitter(unit), modules[0].grid
        columns = [split([module.arrays()[name] for module in modules]) for name in modules[0].arrays()]
        for (layer, words), (_, scales), (_, biases) in zip(*columns, strict=True):
            tensors = integers.tensors(Packed(grid, words, scales, biases), int(self.layers.symmetric))
            if self.writer.G_IDX:
                tensors["g_idx"] = mx.arange(unit.layers[layer][1]) // grid.group_size
            mx.eval(tensors)
            yield from ((f"{layer}.{name}", array) for name, array in tensors.items())

    def _tensors(self, unit: Unit, solved: dict[str, Any]) -> Iterator[tuple[str, mx.array]]:
        path = unit.paths[0]
        if grid := self._grids.get(path):
            yield from self._quantized(unit, [take_packed(solved, path, grid) for path in unit.paths])
        for kind in ("weight", "bias") if unit.unstacked else ():
            if self._stored_name(f"{next(iter(unit.layers))}.{kind}") in self.entries:
                mx.eval(stack := solved.pop(f"{path}.{kind}"))
                for layer, rows in self._placement.splitter(unit)([stack.reshape(*stack.shape[:2], -1)]):
                    yield f"{layer}.{kind}", rows if kind == "weight" else rows[:, 0]

    def write(self, solved: dict[str, mx.array], shards: ShardWriter, progress: Progress) -> None:
        """Fill `shards` from the lazy tensors of the solved model, which are used up one unit at a time."""
        done, total = 0, self.nbytes

        def put(name: str, array: mx.array) -> None:
            nonlocal done
            shards.write(self._stored_name(name), array)
            done += array.nbytes
            progress("Packing", done, total)

        for unit in self._units:
            for name, array in self._tensors(unit, solved):
                put(name, array)
        own = self._source.contents.load()
        for name in [n for n in own if (new := self._stored_name(n)) in self.entries and new not in shards]:
            mx.eval(array := own.pop(name))
            put(name, array)

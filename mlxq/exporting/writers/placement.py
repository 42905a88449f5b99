"""The way back from mlx-lm's modules to the linear layers that PyTorch's loaders look for."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlxq.layout import Layout, ModuleInfo
from mlxq.source.checkpoint import Source
from mlxq.source.readers.rows import MOVES, RowOrigins

_PROJECTIONS = {
    **{name: (name,) for name in ("gate_proj", "up_proj", "down_proj")},
    **{"gate_up_proj": ("gate_proj", "up_proj"), "fc1": ("up_proj",), "fc2": ("down_proj",)},
}
"""The layers of one expert that each of mlx-lm's stacks holds."""


@dataclass(frozen=True)
class Unit:
    """Modules of mlx-lm's, and the linear layers that hold the same rows."""

    paths: tuple[str, ...]
    layers: dict[str, tuple[int, int]]
    """The outputs and inputs of each layer, by its name in the checkpoint."""
    sources: tuple[str, ...]
    """The source's tensors that the layers stand for."""
    unstacked: bool = False
    """The source has one tensor for all experts, which loaders of quantized models need one by one."""


def _unstacked(module: ModuleInfo, sources: tuple[str, ...]) -> Unit | None:
    if module.role != "experts" or not (names := _PROJECTIONS.get(module.path.rpartition(".")[2])):
        return None
    block = re.sub(r"(\.(experts|switch_mlp|switch_glu))?\.\w+$", "", sources[0].removesuffix(".weight"))
    count, outputs, inputs = module.shape
    shape = outputs // len(names), inputs
    layers = {f"{block}.experts.{e}.{name}": shape for e in range(count) for name in names}
    return Unit((module.path,), layers, sources, unstacked=True)


class Placement:
    """`units` has each module of the text model that can go back. Embeddings are no linear layers."""

    def __init__(self, source: Source, layout: Layout) -> None:
        self.architecture: str = source.config["model_type"]
        entries, origins = source.contents.entries, source.origins
        sharing: dict[tuple[str, ...], list[ModuleInfo]] = defaultdict(list)
        for module in layout.modules:
            origin = None if module.is_part else origins[f"{module.path}.weight"]
            if origin and origin.sources:
                sharing[origin.sources].append(module)
        flat = {
            sources: modules
            for sources, modules in sharing.items()
            if all(len(entries[name].shape) == 2 and name.endswith(".weight") for name in sources)
        }
        names = [f"{module.path}.weight" for modules in flat.values() for module in modules]
        self._rows = RowOrigins(source.contents, {name: origins[name] for name in names}, source.translate)
        self.units: list[Unit] = []
        for sources, modules in sharing.items():
            whole = sum(m.size for m in modules) == sum(math.prod(entries[name].shape) for name in sources)
            if not whole or any(module.role == "embedding" for module in modules):
                continue
            weights = [f"{module.path}.weight" for module in modules]
            if sources in flat and self._rows.names.issuperset(weights):
                layers = {
                    n.removesuffix(".weight"): (entries[n].shape[0], entries[n].shape[1]) for n in sources
                }
                self.units.append(Unit(tuple(module.path for module in modules), layers, sources))
            elif len(entries[sources[0]].shape) == 3 and all(origins[w].operations <= MOVES for w in weights):
                stacks = [_unstacked(module, sources) for module in modules]
                self.units += filter(None, stacks) if all(stacks) else ()

    def splitter(self, unit: Unit) -> Callable[[Sequence[mx.array]], Iterator[tuple[str, mx.array]]]:
        """A function from an array [..., N, X] for each module to an array [N, X] for each layer."""
        numbers = [] if unit.unstacked else [self._rows.numbers(f"{path}.weight") for path in unit.paths]
        moved = [array.flatten() for array in numbers if array is not None]
        order = mx.argsort(mx.concatenate(moved)) if moved else None

        def split(arrays: Sequence[mx.array]) -> Iterator[tuple[str, mx.array]]:
            rows, start = mx.concatenate([array.flatten(0, -2) for array in arrays]), 0
            for name, (count, _) in unit.layers.items():
                span = slice(start, start + count)
                yield name, rows[span] if order is None else rows[order[span]]
                start += count

        return split

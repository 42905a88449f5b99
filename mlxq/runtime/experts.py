"""A model's experts left on disk, with slots for as many as the memory holds."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

from mlxq.errors import MlxqError
from mlxq.output.report import REPORT, read_report
from mlxq.progress import Progress, silent
from mlxq.routing import ExpertLayer, Routing, share_slots, slot_bytes
from mlxq.runtime.reader import ShardReader
from mlxq.runtime.slots import Slots, Traffic
from mlxq.source.facts import experts_per_token
from mlxq.source.opening import OpenedModel
from mlxq.source.survey import is_expert_stack


def switch_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The MoE layers that run mlx-lm's own code, by path and in the order of the blocks."""
    usual = (SwitchGLU.__call__, SwitchMLP.__call__)
    found = [(path, module) for path, module in model.named_modules() if type(module).__call__ in usual]
    return dict(sorted(found, key=lambda item: (len(item[0]), item[0])))


def stored_experts(model: nn.Module) -> dict[str, nn.Module]:
    """A copy of each stack of experts, by path. Take it before an adapter wraps or replaces them."""
    stacks = {
        f"{path}.{name}": stack
        for path, layer in switch_layers(model).items()
        for name, stack in layer.children().items()
        if is_expert_stack(stack)
    }
    return {path: copy.copy(stack) for path, stack in stacks.items()}


def _reported_routing(opened: OpenedModel) -> dict[str, Routing]:
    with suppress(MlxqError):  # another tool made the folder
        opened.location.fetch([name for name in opened.location.files if name == REPORT])
        return read_report(opened.location.folder).get("routing", {})
    return {}


class _OnDisk(nn.Module):
    def __init__(self, slots: Slots) -> None:
        super().__init__()
        self.slots = slots

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        return self.slots(x, indices)


class DiskExperts:
    """The MoE layers of a lazy `model` whose experts can be read one by one. Nothing changes until `attach`.

    `stacks` are its `stored_experts`.
    """

    def __init__(self, opened: OpenedModel, model: nn.Module, stacks: Mapping[str, nn.Module]) -> None:
        self._model, self._reader, self._slots = model, ShardReader(), list[Slots]()
        spans, routing = opened.spans(stacks), _reported_routing(opened)
        by_array = {
            id(stacks[name.rpartition(".")[0]][name.rpartition(".")[2]]): spans[name] for name in spans
        }
        self._layers, self.sizes = {}, list[ExpertLayer]()
        for path, layer in switch_layers(model).items():
            arrays = {name: a for name, a in tree_flatten(layer.parameters()) if id(a) in by_array}
            if arrays:
                places = {n: list(map(self._reader.place, by_array[id(a)])) for n, a in arrays.items()}
                experts = len(next(iter(arrays.values())))
                nbytes = sum(array.nbytes for array in arrays.values()) // experts
                self._layers[path] = layer, places
                self.sizes.append(
                    ExpertLayer.of(experts, experts_per_token(opened.config), nbytes, routing.get(path))
                )

    def attach(self) -> None:
        """Take these layers' weights out of the model. It can run after `resize`."""
        for (layer, places), sizes in zip(self._layers.values(), self.sizes, strict=True):
            self._slots.append(Slots(layer, places, sizes, self._reader))
        modules = [(path, _OnDisk(slots)) for path, slots in zip(self._layers, self._slots, strict=True)]
        self._model.update_modules(tree_unflatten(modules))

    def resize(self, nbytes: int, progress: Progress = silent) -> None:
        """Share `nbytes` of slots among the layers."""
        counts = zip(self._slots, share_slots(self.sizes, nbytes), strict=True)
        changed = [(slots, count) for slots, count in counts if len(slots) != count]
        for slots, _ in changed:
            slots.release()
        for done, (slots, count) in enumerate(changed, 1):
            slots.allocate(count)
            progress("Loading experts", done, len(changed))

    @property
    def counts(self) -> list[int]:
        return list(map(len, self._slots))

    @property
    def nbytes(self) -> int:
        return slot_bytes(self.sizes, self.counts)

    def traffic(self) -> Traffic:
        _, *totals = map(sum, zip(*(astuple(slots.traffic) for slots in self._slots), strict=True))
        return Traffic(self._slots[0].traffic.tokens, *totals)

    def close(self) -> None:
        """End the threads that read. A later step starts new ones."""
        self._reader.stop()

"""How a plan runs on a Mac: whole, with its experts on disk, or not at all."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import mlx.core as mx
import psutil

from mlxq.errors import MlxqError
from mlxq.output.report import MacReport, MemoryReport
from mlxq.recipe import Plan, Row, parse_size
from mlxq.routing import ExpertLayer, Routing, predicted_reads, share_slots, slot_bytes
from mlxq.runtime.footprint import Footprint
from mlxq.runtime.memory import SPARE
from mlxq.source.checkpoint import Source
from mlxq.source.facts import experts_per_token
from mlxq.wording import argument, size_text, summary

CONTEXT = 8192

MARGIN = 0.05
"""The share of the GPU's memory that a plan leaves unused, for other programs and for errors of the sums."""

_MACS = (8, 16, 18, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512)


def gpu_share(memory: int) -> int:
    """What macOS lets the GPU hold of `memory` bytes. Its newer versions allow a little more."""
    return memory * 2 // 3 if memory <= 32 << 30 else memory * 3 // 4


@dataclass(frozen=True)
class Fit:
    """How a machine's memory is spent, in bytes."""

    machine: str
    usable: int
    """What its GPU may hold."""
    context: int
    kv_cache: int
    working_set: int
    margin: int
    weights: int
    """Those in memory."""
    resident_experts: float = 1.0
    """The share of the experts' bytes that is in memory."""
    read_per_token: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.working_set

    @property
    def runs(self) -> bool:
        return self.total + self.margin <= self.usable

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"total": self.total}

    def __str__(self) -> str:
        text = (
            f"On {self.machine}: weights {size_text(self.weights)} + KV cache {size_text(self.kv_cache)} "
            f"({self.context:,} tokens) + working set {size_text(self.working_set)} = "
            f"{size_text(self.total)}, of the {size_text(self.usable)} that the GPU may use, "
            f"less a margin of {size_text(self.margin)}."
        )
        if self.resident_experts < 1:
            text += (
                f" That holds {self.resident_experts:.0%} of the experts. The rest stay on disk, and "
                f"a token reads about {size_text(self.read_per_token)}."
            )
        return text


def unloaded_bytes(plan: Plan) -> int:
    """Bytes of the MTP head, which stays on disk when the model runs."""
    rows = sum(row.nbytes for row in plan.rows if row.module.role == "mtp")
    return rows + sum(tensor.nbytes for tensor in plan.layout.others if tensor.role == "mtp")


def expert_rows(plan: Plan) -> dict[str, list[Row]]:
    """By path, the rows of each MoE layer: a module that holds nothing but stacks of experts."""
    siblings = defaultdict(list)
    for row in plan.rows:
        siblings[row.module.path.rpartition(".")[0]].append(row)
    return {
        path: rows
        for path, rows in siblings.items()
        if all(row.module.role == "experts" and len(row.module.shape) == 3 for row in rows)
    }


@dataclass(frozen=True)
class Machine:
    """A machine that runs one model at one length of context."""

    name: str
    usable: int
    context: int
    kv_cache: int
    work: int
    top_k: int

    @property
    def _empty(self) -> Fit:
        working_set, margin = self.work + int(SPARE * self.usable), int(MARGIN * self.usable)
        return Fit(self.name, self.usable, self.context, self.kv_cache, working_set, margin, 0)

    @property
    def room(self) -> int:
        """Bytes for weights."""
        return self.usable - self._empty.total - self._empty.margin

    def whole(self, plan: Plan) -> Fit:
        return replace(self._empty, weights=plan.nbytes - unloaded_bytes(plan))

    def fit(self, plan: Plan, routing: Mapping[str, Routing]) -> Fit:
        """With as many experts in memory as there is room for, and no fewer than one token uses."""
        if (whole := self.whole(plan)).runs or not (by_layer := expert_rows(plan)):
            return whole
        layers = []
        for path, rows in by_layer.items():
            experts, nbytes = rows[0].module.shape[0], sum(row.nbytes for row in rows)
            layers.append(ExpertLayer.of(experts, self.top_k, nbytes // experts, routing.get(path)))
        rest, fewest = whole.weights - slot_bytes(layers), slot_bytes(layers, [one.top_k for one in layers])
        slots = share_slots(layers, max(self.room - rest, fewest))
        return replace(
            whole,
            weights=rest + slot_bytes(layers, slots),
            resident_experts=slot_bytes(layers, slots) / slot_bytes(layers),
            read_per_token=predicted_reads(layers, slots),
        )

    def as_mac(self, gigabytes: int) -> "Machine":
        return replace(self, name=f"a Mac with {gigabytes} GB", usable=gpu_share(gigabytes << 30))

    def smallest_mac(self, plan: Plan) -> int | None:
        """The GB of the smallest Mac that holds all of `plan`."""
        return next((size for size in _MACS if self.as_mac(size).whole(plan).runs), None)


def _memory_size(size: int | str) -> int:
    """Memory is sold in powers of 1024: a "16 GB" Mac has 16 GiB."""
    parse_size(text := str(size))  # so that a message quotes what was typed
    return parse_size(re.sub(r"(?i)([kmgt])(?=b|\s*$)", r"\1i", text))


def read_machine(fit: int | str, gpu_memory: int | str | None) -> tuple[str, int]:
    """The machine's name in messages, and the bytes that its GPU may hold."""
    if isinstance(fit, str) and fit.strip().lower() == "here":
        device: dict[str, Any] = mx.device_info() if mx.default_device() == mx.gpu else {}
        name, memory = "this machine", device.get("total_memory") or psutil.virtual_memory().total
        usable = device.get("max_recommended_working_set_size") or device.get("total_memory")
    else:
        memory, usable = _memory_size(fit), None
        name = "a Mac with " + (
            f"{memory / 2**30:.4g} GB" if memory >= 1 << 30 else f"{memory / 2**20:.4g} MB"
        )
    if gpu_memory is not None and (usable := _memory_size(gpu_memory)) > memory:
        raise MlxqError(f"{argument('gpu_memory', gpu_memory)} is more than {name} has. Give less.")
    return name, usable or gpu_share(memory)


def machine_for(source: Source, name: str, usable: int, context: int) -> tuple[Machine, Footprint]:
    model = source.load(shapes_only=True)
    try:
        kv_cache, work = (footprint := Footprint(model, source.config)).at(context)
    except Exception as error:
        raise MlxqError(
            f"The KV cache of {source.location.name} cannot be sized ({summary(error, 160)}). "
            f"Give {argument('target_size')} instead."
        ) from error
    return Machine(name, usable, context, kv_cache, work, experts_per_token(source.config)), footprint


def running_memory(source: Source, plan: Plan, routing: Mapping[str, Routing]) -> MemoryReport | None:
    """What the model of `plan` takes at the default context, unless its caches cannot be sized."""
    try:
        machine, _ = machine_for(source, "", 0, min(CONTEXT, source.context or CONTEXT))
    except MlxqError:
        return None
    mac = machine.smallest_mac(plan)
    report = MemoryReport(context=machine.context, total=machine.whole(plan).total, mac=mac)
    fits = {size: machine.as_mac(size).fit(plan, routing) for size in _MACS if not mac or size < mac}
    report["on_disk"] = [
        MacReport(
            mac=size, resident_experts=round(fit.resident_experts, 3), read_per_token=fit.read_per_token
        )
        for size, fit in fits.items()
        if fit.runs
    ]
    return report

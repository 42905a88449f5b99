"""The size that the user asks for: bits a weight, bytes, or a machine that the model must fit."""

import bisect
import math
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

import mlx.core as mx
import psutil

from mlxq.errors import MlxqError
from mlxq.layout import Layout
from mlxq.output.report import MemoryReport
from mlxq.progress import notice
from mlxq.recipe import Plan, parse_size
from mlxq.runtime.footprint import Footprint
from mlxq.source.checkpoint import Source
from mlxq.wording import argument, size_text, summary

CONTEXT = 8192
_MOST_CONTEXT = 1 << 24
_SPARE = 0.03
"""The share of the GPU's memory that is left for MLX's freed buffers, the logits and a growing cache."""
_MACS = (8, 16, 18, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512)


def gpu_share(memory: int) -> int:
    """What macOS lets the GPU hold of `memory` bytes. Its newer versions allow a little more."""
    return memory * 2 // 3 if memory <= 32 << 30 else memory * 3 // 4


def _smallest_mac(nbytes: int) -> int | None:
    """The GB of the smallest Mac whose GPU holds `nbytes`, with room to spare."""
    return next((size for size in _MACS if gpu_share(size << 30) * (1 - _SPARE) >= nbytes), None)


@dataclass(frozen=True)
class Fit:
    """How a machine's memory is spent, in bytes."""

    machine: str
    usable: int
    """What its GPU may hold."""
    context: int
    kv_cache: int
    working_set: int
    weights: int

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.working_set

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"total": self.total}

    def __str__(self) -> str:
        return (
            f"On {self.machine}: weights {size_text(self.weights)} + KV cache {size_text(self.kv_cache)} "
            f"({self.context:,} tokens) + working set {size_text(self.working_set)} = "
            f"{size_text(self.total)}, of the {size_text(self.usable)} that the GPU may use."
        )


def _machine(fit: int | str) -> tuple[str, int]:
    """The machine's name in messages, and the bytes that its GPU may hold."""
    if isinstance(fit, str) and fit.strip().lower() == "here":
        device: dict[str, Any] = mx.device_info() if mx.default_device() == mx.gpu else {}
        usable = device.get("max_recommended_working_set_size") or device.get("total_memory")
        return "this machine", usable or gpu_share(psutil.virtual_memory().total)
    # Memory is sold in powers of 1024: a "16 GB" Mac has 16 GiB.
    memory = parse_size(str(fit))
    if "i" not in str(fit).lower():
        memory = parse_size(re.sub(r"(?i)([kmgt])(?=b|\s*$)", r"\1i", str(fit)))
    name = f"{memory / 2**30:.4g} GB" if memory >= 1 << 30 else f"{memory / 2**20:.4g} MB"
    return f"a Mac with {name}", gpu_share(memory)


def _unloaded(layout: Layout, plan: Plan | None = None) -> int:
    """Bytes of the MTP head, which stays on disk when the model runs."""
    rows = sum(row.nbytes for row in plan.rows if row.module.role == "mtp") if plan else 0
    return rows + sum(tensor.nbytes for tensor in layout.others if tensor.role == "mtp")


@dataclass(frozen=True)
class Target:
    """At most `nbytes` of weights, for one model."""

    nbytes: int
    description: str
    """For the recipe and the card."""

    def require(self, smallest: Plan, name: str) -> None:
        """Stop unless `smallest`, the least that the model `name` can be made, meets the target."""
        if self.limit(smallest) < smallest.nbytes:
            raise MlxqError(
                f"{name} cannot be made as small as {self.nbytes:,} bytes. The smallest size is "
                f"{smallest.nbytes:,} bytes, {math.ceil(smallest.bits_per_weight * 1000) / 1000} "
                "bits a weight: ask for that or more."
            )

    def limit(self, plan: Plan) -> int:
        """The most bytes for a plan that pins what `plan` pins."""
        return self.nbytes

    def fit(self, plan: Plan) -> Fit | None:
        return None


@dataclass(frozen=True)
class MachineTarget(Target):
    """The weights that leave room to run on a machine."""

    full: Fit
    """With as many weights as there is room for."""
    footprint: Footprint

    def limit(self, plan: Plan) -> int:
        return self.nbytes + _unloaded(plan.layout, plan)

    def fit(self, plan: Plan) -> Fit:
        return replace(self.full, weights=plan.nbytes - _unloaded(plan.layout, plan))

    def require(self, smallest: Plan, name: str) -> None:
        fit = self.fit(smallest)
        if fit.total <= fit.usable:
            return
        spare = int(_SPARE * fit.usable)
        room = fit.usable - spare - fit.weights
        context = bisect.bisect(range(1, fit.context), room, key=lambda n: sum(self.footprint.at(n)))
        remedies = [
            f"It would fit with {argument('context', context)}." if context else "No context would fit."
        ]
        if mac := _smallest_mac(fit.total - spare):
            remedies.append(f"At this context it needs a Mac with {mac} GB.")
        if any(row.module.role in ("vision", "audio") for row in smallest.rows):
            remedies.append(f"{argument('text_only', True)} drops its towers.")
        raise MlxqError(
            f"{name} does not fit, even at its smallest size of {smallest.nbytes:,} bytes "
            f"({smallest.bits_per_weight:.3f} bits a weight). {fit} {' '.join(remedies)}"
        )


def _machine_target(source: Source, layout: Layout, fit: int | str, context: int | None) -> MachineTarget:
    machine, usable = _machine(fit)
    longest = source.context
    if context is None:
        context = min(CONTEXT, longest or CONTEXT)
    elif not (isinstance(context, int) and 0 < context <= _MOST_CONTEXT):
        raise MlxqError(f"{argument('context')} is {context}. Give a number of tokens, such as {CONTEXT}.")
    elif longest and context > longest:
        notice(f"A context of {context:,} tokens is counted, though the model's config states {longest:,}.")
    model = source.load(shapes_only=True)
    try:
        footprint = Footprint(model, layout, source.config)
        kv_cache, working_set = footprint.at(context)
    except Exception as error:
        raise MlxqError(
            f"The KV cache of {source.location.name} cannot be sized ({summary(error, 160)}). "
            f"Give {argument('target_size')} instead."
        ) from error
    working_set += int(_SPARE * usable)
    room = usable - kv_cache - working_set
    full = Fit(machine, usable, context, kv_cache, working_set, room)
    where = f"{size_text(usable)} of GPU memory" if machine == "this machine" else machine
    return MachineTarget(room, f"Made to fit {where}, with {context:,} tokens of context", full, footprint)


def running_memory(source: Source, plan: Plan) -> MemoryReport | None:
    """What the model of `plan` takes at the default context, unless its caches cannot be sized."""
    context = min(CONTEXT, source.context or CONTEXT)
    try:
        beside = sum(Footprint(source.load(shapes_only=True), plan.layout, source.config).at(context))
    except Exception:
        return None
    total = plan.nbytes - _unloaded(plan.layout, plan) + beside
    return MemoryReport(context=context, total=total, mac=_smallest_mac(total))


def read_target(
    source: Source,
    layout: Layout,
    bits: float | None = None,
    size: int | str | None = None,
    fit: int | str | None = None,
    context: int | None = None,
    required: bool = False,
) -> Target | None:
    """The one target among the arguments, if there is any."""
    if not required <= sum(value is not None for value in (bits, size, fit)) <= 1:
        raise MlxqError(
            f"Give one target: {argument('fit', '16GB')}, {argument('target_bits', 3.5)} "
            f"or {argument('target_size', '12GB')}, say."
        )
    if fit is not None:
        return _machine_target(source, layout, fit, context)
    if context is not None:
        raise MlxqError(
            f"{argument('context')} counts only with {argument('fit')}. Add that, or leave it out."
        )
    if size is not None:
        nbytes = parse_size(size) if isinstance(size, str) else size
        return Target(nbytes, f"Searched for a size of {nbytes:,} bytes")
    if bits is None:
        return None
    if not 0 < bits <= 64:
        raise MlxqError(f"{argument('target_bits')} is {bits}. Give the bits a weight, such as 3.5.")
    return Target(math.floor(bits * layout.size / 8), f"Searched for {bits:g} bits a weight")

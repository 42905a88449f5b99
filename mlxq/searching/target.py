"""The size that the user asks for: bits a weight, bytes, or a machine that the model must fit."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass

from mlxq.errors import MlxqError
from mlxq.layout import Layout
from mlxq.progress import notice
from mlxq.recipe import Plan, parse_size
from mlxq.routing import Routing
from mlxq.runtime.footprint import Footprint
from mlxq.searching.machine import (
    CONTEXT,
    Fit,
    Machine,
    expert_rows,
    machine_for,
    read_machine,
    unloaded_bytes,
)
from mlxq.source.checkpoint import Source
from mlxq.wording import argument, size_text

_MOST_CONTEXT = 1 << 24

_EXTRA_READS = 1.1
"""With pinned experts on disk and no limit given, better grids elsewhere may raise the reads this much."""

_MOST_OVERSTATED = 10
"""Even routing overstates the reads, threefold on Granite. Within this factor, a measurement decides."""


@dataclass(frozen=True)
class Target:
    """At most `nbytes` of weights, for one model."""

    nbytes: int
    description: str
    """For the recipe and the card."""

    def require(self, smallest: Plan, name: str, routing: Mapping[str, Routing] | None) -> None:
        """Stop unless `smallest`, the least that the model `name` can be made, may meet the target.

        `routing` is None until it has been measured.
        """
        if self.nbytes < smallest.nbytes:
            raise MlxqError(
                f"{name} cannot be made as small as {self.nbytes:,} bytes. The smallest size is "
                f"{smallest.nbytes:,} bytes, {math.ceil(smallest.bits_per_weight * 1000) / 1000} "
                "bits a weight: ask for that or more."
            )

    def limit(self, plan: Plan) -> int:
        """The most bytes for a plan that pins what `plan` pins, with no expert on disk."""
        return self.nbytes

    def fit(self, plan: Plan, routing: Mapping[str, Routing]) -> Fit | None:
        return None

    def allowed_reads(self, smallest: Plan, routing: Mapping[str, Routing]) -> int:
        """The bytes that a search may have each token read, to gain quality."""
        return 0

    def is_met_unsearched(self, finest: Plan, smallest: Plan) -> bool:
        return False


def _refuse_reads(fit: Fit, name: str, max_read: int) -> None:
    if fit.read_per_token > max_read:
        raise MlxqError(
            f"{name} reads more than {size_text(max_read)} for a token. {fit} "
            f"Give {_reads_flag(fit)} or more."
        )


def _reads_flag(fit: Fit) -> str:
    step = 10 ** max(0, len(str(fit.read_per_token)) - 2)
    return argument(
        "max_read", f"{-(-fit.read_per_token // step) * step / 1e6:f}".rstrip("0").rstrip(".") + "MB"
    )


@dataclass(frozen=True)
class MachineTarget(Target):
    """The best model that runs on a machine. `nbytes` is its room for weights."""

    machine: Machine
    footprint: Footprint
    max_read: int | None

    def limit(self, plan: Plan) -> int:
        return self.nbytes + unloaded_bytes(plan)

    def fit(self, plan: Plan, routing: Mapping[str, Routing]) -> Fit:
        return self.machine.fit(plan, routing)

    def allowed_reads(self, smallest: Plan, routing: Mapping[str, Routing]) -> int:
        if self.max_read is not None:
            return self.max_read
        is_pinned = any(row.rule for rows in expert_rows(smallest).values() for row in rows)
        return int(_EXTRA_READS * self.fit(smallest, routing).read_per_token) if is_pinned else 0

    def is_met_unsearched(self, finest: Plan, smallest: Plan) -> bool:
        return (fit := self.fit(finest, {})).runs and fit.read_per_token <= self.allowed_reads(smallest, {})

    def require(self, smallest: Plan, name: str, routing: Mapping[str, Routing] | None) -> None:
        fit, allowed = self.fit(smallest, routing or {}), self.allowed_reads(smallest, routing or {})
        if not fit.runs or (fit.read_per_token and not allowed):
            raise MlxqError(
                f"{name} does not fit, even at its smallest size of {smallest.nbytes:,} bytes "
                f"({smallest.bits_per_weight:.3f} bits a weight). {self.remedies(smallest, fit)}"
            )
        if routing is not None or fit.read_per_token > _MOST_OVERSTATED * allowed:
            _refuse_reads(fit, f"Even at its smallest, {name}", allowed)

    def remedies(self, plan: Plan, fit: Fit) -> str:
        """For a plan that does not fit whole. `fit` has its experts on disk, if it has any."""
        shown = self.machine.whole(plan) if fit.runs else fit
        room = self.machine.room + self.machine.kv_cache + self.machine.work - shown.weights
        context = bisect.bisect(range(1, fit.context), room, key=lambda n: sum(self.footprint.at(n)))
        sentences = [str(shown)]
        if fit.runs:
            sentences.append(f"It would run with experts on disk, given {_reads_flag(fit)} or more.")
        sentences.append(
            f"It would fit with {argument('context', context)}." if context else "No context would fit."
        )
        if mac := self.machine.smallest_mac(plan):
            sentences.append(f"At this context it needs a Mac with {mac} GB.")
        if any(row.module.role in ("vision", "audio") for row in plan.rows):
            sentences.append(f"{argument('text_only', True)} drops its towers.")
        return " ".join(sentences)


@dataclass(frozen=True)
class SizeOnMachine(Target):
    """The best model of a size, which must also run on a machine, with experts on disk if need be."""

    runner: MachineTarget

    def fit(self, plan: Plan, routing: Mapping[str, Routing]) -> Fit:
        if not (fit := self.runner.fit(plan, routing)).runs:
            raise MlxqError(f"A model of this size does not fit. {self.runner.remedies(plan, fit)}")
        _refuse_reads(fit, "A model of this size", self.runner.max_read or fit.read_per_token)
        return fit


def _bytes(size: int | str) -> int:
    return parse_size(size) if isinstance(size, str) else size


def _machine_target(
    source: Source,
    fit: int | str,
    context: int | None,
    max_read: int | str | None,
    gpu_memory: int | str | None,
) -> MachineTarget:
    name, usable = read_machine(fit, gpu_memory)
    longest = source.context
    if context is None:
        context = min(CONTEXT, longest or CONTEXT)
    elif not (isinstance(context, int) and 0 < context <= _MOST_CONTEXT):
        raise MlxqError(f"{argument('context')} is {context}. Give a number of tokens, such as {CONTEXT}.")
    elif longest and context > longest:
        notice(f"A context of {context:,} tokens is counted, though the model's config states {longest:,}.")
    if (reads := None if max_read is None else _bytes(max_read)) is not None and reads < 0:
        raise MlxqError(f"{argument('max_read')} is {reads}. Give the bytes for a token, such as 500MB.")
    machine, footprint = machine_for(source, name, usable, context)
    where = f"{size_text(usable)} of GPU memory" if name == "this machine" or gpu_memory else name
    description = f"Made to fit {where}, with {context:,} tokens of context"
    description += f", reading at most {size_text(reads)} of experts for a token" if reads else ""
    return MachineTarget(machine.room, description, machine, footprint, reads)


def _size_target(layout: Layout, bits: float | None, size: int | str | None) -> Target | None:
    if size is not None:
        return Target(_bytes(size), f"Searched for a size of {_bytes(size):,} bytes")
    if bits is None:
        return None
    if not 0 < bits <= 64:
        raise MlxqError(f"{argument('target_bits')} is {bits}. Give the bits a weight, such as 3.5.")
    return Target(math.floor(bits * layout.size / 8), f"Searched for {bits:g} bits a weight")


def read_target(
    source: Source,
    layout: Layout,
    bits: float | None = None,
    size: int | str | None = None,
    fit: int | str | None = None,
    context: int | None = None,
    max_read: int | str | None = None,
    gpu_memory: int | str | None = None,
    required: bool = False,
) -> Target | None:
    """The target among the arguments, if there is any."""
    if None not in (bits, size) or (required and bits is size is fit is None):
        raise MlxqError(
            f"Give one target: {argument('fit', '16GB')}, {argument('target_bits', 3.5)} "
            f"or {argument('target_size', '12GB')}, say."
        )
    sized = _size_target(layout, bits, size)
    if fit is not None:
        runner = _machine_target(source, fit, context, max_read, gpu_memory)
        return SizeOnMachine(sized.nbytes, sized.description, runner) if sized else runner
    for name, value in {"context": context, "max_read": max_read, "gpu_memory": gpu_memory}.items():
        if value is not None:
            raise MlxqError(
                f"{argument(name)} counts only with {argument('fit')}. Add that, or leave it out."
            )
    return sized

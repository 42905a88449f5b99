"""The memory, disk and time that a job will take, and the budget that it gets."""

import bisect
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mlxq.device import on_cpu
from mlxq.device.threads import cores
from mlxq.errors import MlxqError
from mlxq.layout import block_prefix
from mlxq.progress import notice
from mlxq.recipe import Plan
from mlxq.source.checkpoint import Source
from mlxq.source.facts import vocabulary_size
from mlxq.source.side_files import side_files
from mlxq.walk.budget import Budget
from mlxq.walk.costs import Cost, CostModel, Phase
from mlxq.wording import argument, size_text

_SPARE_BYTES = 16 << 20
"""On disk, for headers, the report and the card."""

_SHRINKS = (1, 1.5, 2, 3, 4)
"""A block's weights and its largest Hessian take what they take, so the rest may have to do with less."""

_LIMITS = [digits * 10**power for power in range(7, 12) for digits in range(10, 100)]
"""The budgets that a message may advise: those of two digits."""

_LONG_SECONDS = 120


def duration_text(seconds: float) -> str:
    unit, name = next(
        (u, n) for u, n in ((3600, "hours"), (60, "minutes"), (1, "seconds")) if seconds >= 2 * u or u == 1
    )
    return f"{max(2, round(seconds / unit))} {name}"


@dataclass(frozen=True)
class Estimate:
    """The memory, disk and time of a job on this machine. Sizes are in bytes."""

    peak_memory: int
    disk: int
    """The output and the saved states, without a source that has yet to be downloaded."""
    seconds: int
    least_memory: int
    """The smallest `max_memory` that would do."""
    budget: Budget = field(repr=False)
    obstacle: str | None = None
    """Why the job would be refused."""

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("peak_memory", "disk", "seconds", "least_memory")}

    def __str__(self) -> str:
        return (
            f"about {size_text(self.peak_memory)} of memory, "
            f"{size_text(self.disk)} of disk and, very roughly, {duration_text(self.seconds)}"
        )

    def require(self) -> None:
        if self.obstacle:
            raise MlxqError(self.obstacle)

    def announce(self, work: str) -> None:
        if self.seconds > _LONG_SECONDS:
            notice(f"{work} will take {self}.")


def _seconds(cost: Cost) -> float:
    """Fixed rates, so that a plan is the same each time. Only the CPU's was measured."""
    rate = 4.5e10 * min(cores(), 8) if on_cpu() else 2e12 if sys.platform == "darwin" else 1e13
    return cost.flops / rate + cost.traffic / 1e9


def _library_bytes() -> int:
    """The memory of Python and its libraries, with PyTorch if transformers can see it."""
    from transformers.utils import is_torch_available

    return 130_000_000 + 600_000_000 * is_torch_available()


def _process_bytes(source: Source) -> int:
    words = vocabulary_size(source.config) or 0
    tokenizer = min(700 * words, 30 * _side_bytes(source))
    return _library_bytes() + tokenizer + 4000 * len(source.contents.entries)


def _side_bytes(source: Source) -> int:
    return sum((source.folder / name).stat().st_size for name in side_files(source.folder))


def _as_flag(limit: int) -> str:
    return argument("max_memory", f"{limit / 1e9:g}GB" if limit >= 1e9 else f"{limit / 1e6:g}MB")


def require_block_room(name: str, sizes: Mapping[str, int], limit: int) -> None:
    """Stop unless `limit` holds a forward pass through tensors of these sizes, a block at a time."""
    blocks: Counter[str] = Counter()
    for path, size in sizes.items():
        blocks[block_prefix(path)] += size
    needed = _library_bytes() + blocks.pop("", 0) + max(blocks.values(), default=0)
    if needed > limit:
        least = _LIMITS[bisect.bisect_left(_LIMITS, needed)]
        raise MlxqError(
            f"Checking {name} needs at least {size_text(least)} of memory, and {argument('max_memory')} "
            f"allows {size_text(limit)}. Give {_as_flag(least)} or more."
        )


def _refusal(name: str, least: int, limit: int, given: bool) -> str:
    enough = _as_flag(least)
    cause = f"this machine has {size_text(limit)} to give. To try all the same, with swap, give {enough}"
    if given:
        cause = f"{argument('max_memory')} allows {size_text(limit)}. Give {enough} or more"
    return f"The work on {name} needs at least {size_text(least)} of memory, and {cause}"


def estimate(
    source: Source, phases: list[Phase], max_memory: int | None, lighter: str, output: Plan | None = None
) -> Estimate:
    """What `phases` take, and then the folder of the plan `output`, if there is one. Reads no weights.

    `lighter` ends the advice of a refusal.
    """
    process, written, scoring = _process_bytes(source), 0, 0
    if output:
        model = CostModel(output, source.config, 0)
        phases, written = [model.rtn_cost, *phases], output.nbytes + _side_bytes(source)
        scoring = process + model.scoring_memory()

    def peak(budget: Budget) -> int:
        return process + int(max(phase(budget).memory for phase in phases))

    def fitting(limit: int) -> Budget | None:
        return next((b for shrink in _SHRINKS if peak(b := Budget(int(limit / shrink))) <= limit), None)

    least = _LIMITS[bisect.bisect(_LIMITS, False, hi=len(_LIMITS) - 1, key=lambda n: bool(fitting(n)))]
    usual = Budget.default().limit
    # By default a quarter of the machine is left to other programs, unless the job cannot do without it.
    limit = max(usual, min(least, usual * 4 // 3)) if max_memory is None else max_memory
    budget = fitting(limit) if limit >= _LIMITS[0] else None
    refusal = _refusal(source.location.name, least, limit, max_memory is not None)
    obstacle, budget = None if budget else f"{refusal}{lighter}.", budget or Budget(least // _SHRINKS[-1])
    costs = [phase(budget) for phase in phases]
    disk = int(max(cost.disk for cost in costs)) + _SPARE_BYTES + written
    seconds = round(5 + sum(map(_seconds, costs)))
    return Estimate(max(peak(budget), min(limit, scoring)), disk, seconds, least, budget, obstacle)

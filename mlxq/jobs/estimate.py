"""The memory, disk and time that a job will take, and the budget that it gets."""

import bisect
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mlxq.checkpoint.facts import vocabulary_size
from mlxq.checkpoint.side_files import (
    side_files,
)
from mlxq.checkpoint.source import Source
from mlxq.corpus.images import split_images
from mlxq.corpus.tokens import window_length
from mlxq.device import on_cpu
from mlxq.errors import MlxqError
from mlxq.jobs.inputs import Options, as_list, default_tokens, training_tokens
from mlxq.jobs.stages import Shapes, Stage, block_of, is_calibrated
from mlxq.progress import notice
from mlxq.recipe import Plan, Recipe
from mlxq.runtime.footprint import Footprint
from mlxq.walk.budget import Budget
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
    """For this machine. Sizes are in bytes."""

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


def _seconds(stage: Stage) -> float:
    """Fixed rates, so that a plan is the same each time. A Mac is taken for a Pro chip."""
    if on_cpu():
        flops, steps, launch = 4e10 * min(os.cpu_count() or 1, 8), 1e9, 2e-5
    else:
        flops, steps, launch = (4e12, 3e10, 3e-5) if sys.platform == "darwin" else (3e13, 3e11, 2e-5)
    return stage.flops / flops + stage.steps / steps + stage.launches * launch + stage.traffic / 1.5e9


def _library_bytes() -> int:
    """transformers imports PyTorch wherever it finds it, but most commands hide it."""
    from transformers.utils import is_torch_available

    return 130_000_000 + 600_000_000 * is_torch_available()


def _process_bytes(source: Source) -> int:
    words = vocabulary_size(source.config) or 0
    tokenizer = min(700 * words, 30 * _side_bytes(source))
    return _library_bytes() + tokenizer + 4000 * len(source.contents.entries)


def _side_bytes(source: Source) -> int:
    return sum((source.folder / name).stat().st_size for name in side_files(source.folder))


def _stages(
    source: Source, plan: Plan, recipe: Recipe | None, options: Options, searching: bool, making: bool
) -> list[Callable[[Budget], Stage]]:
    recorded = recipe.calibration if recipe else {}
    default = default_tokens(plan.layout, source.config, options.method)
    shapes = Shapes(plan, source.config, options.calibration_tokens or recorded.get("tokens", default))
    calibrating = making and options.method != "rtn" and any(map(is_calibrated, plan.rows))
    names = as_list(options.calibration) or [recorded.get("text", "")]
    distilling = calibrating and options.method == "distilled"
    tuned = options.method == "tuned" or (distilling and not shapes.routed)
    _, images = split_images(as_list(options.calibration), folders="vision" in source.parts.roles.values())
    wanted: list[tuple[bool, Callable[[Budget], Stage]]] = [
        ((searching or calibrating) and "self" in names, shapes.writing),
        (searching, partial(shapes.gradients, covariances=False)),
        (searching, shapes.trying),
        (making, shapes.reading),
        (calibrating and tuned, partial(shapes.gradients, covariances=True)),
        (calibrating, shapes.calibrating),
        (making and options.method != "rtn" and bool(images), shapes.seeing),
    ]
    stages = [stage for needed, stage in wanted if needed]
    if distilling:
        tokens = training_tokens(plan.layout, recipe, options)
        footprint = Footprint(source.load(shapes_only=True), plan.layout, source.config)
        cache, _ = footprint.at(window_length(source.config))
        stages.append(partial(shapes.student_writing, tokens=tokens, cache_bytes=cache))
        stages += [partial(stage, tokens=tokens) for stage in (shapes.labelling, shapes.distilling)]
    return stages


def _as_flag(limit: int) -> str:
    return argument("max_memory", f"{limit / 1e9:g}GB" if limit >= 1e9 else f"{limit / 1e6:g}MB")


def require_block_room(name: str, sizes: Mapping[str, int], limit: int) -> None:
    """Stop unless `limit` holds a forward pass through tensors of these sizes, a block at a time."""
    blocks: Counter[str] = Counter()
    for path, size in sizes.items():
        blocks[block_of(path)] += size
    needed = _library_bytes() + blocks.pop("", 0) + max(blocks.values(), default=0)
    if needed > limit:
        least = _LIMITS[bisect.bisect_left(_LIMITS, needed)]
        raise MlxqError(
            f"Checking {name} needs at least {size_text(least)} of memory, and {argument('max_memory')} "
            f"allows {size_text(limit)}. Give {_as_flag(least)} or more."
        )


def _refusal(name: str, least: int, options: Options, limit: int) -> str:
    enough = _as_flag(least)
    if options.max_memory is None:
        cause = f"this machine has {size_text(limit)} to give. To try all the same, with swap, give {enough}"
    else:
        cause = f"{argument('max_memory')} allows {size_text(limit)}. Give {enough} or more"
    if options.method == "distilled":
        lighter = f", or {argument('method', 'calibrated')}: distillation holds the whole quantized model"
    elif "self" in as_list(options.calibration):
        lighter = f", or other text: {argument('calibration', 'self')} needs the whole model in memory"
    else:
        lighter = f", or {argument('method', 'rtn')} with a recipe" * (options.method != "rtn")
    return f"The work on {name} needs at least {size_text(least)} of memory, and {cause}{lighter}."


def estimate(
    source: Source,
    plan: Plan,
    recipe: Recipe | None,
    options: Options,
    *,
    searching: bool = False,
    making: bool = True,
) -> Estimate:
    """What it takes to search for a plan like `plan`, to make its folder, or both. Reads no weights."""
    stages, process = _stages(source, plan, recipe, options, searching, making), _process_bytes(source)

    def peak(budget: Budget) -> int:
        return process + int(max(stage(budget).memory for stage in stages))

    def fitting(limit: int) -> Budget | None:
        return next((b for shrink in _SHRINKS if peak(b := Budget(int(limit / shrink))) <= limit), None)

    least = _LIMITS[bisect.bisect(_LIMITS, False, hi=len(_LIMITS) - 1, key=lambda n: bool(fitting(n)))]
    usual = Budget.default().limit
    # By default a quarter of the machine is left to other programs, unless the job cannot do without it.
    limit = max(usual, min(least, usual * 4 // 3)) if options.max_memory is None else options.max_memory
    budget = fitting(limit) if limit >= _LIMITS[0] else None
    obstacle = None if budget else _refusal(source.location.name, least, options, limit)
    budget = budget or Budget(least // _SHRINKS[-1])
    costs = [stage(budget) for stage in stages]
    disk = int(max(cost.disk for cost in costs)) + _SPARE_BYTES + making * (plan.nbytes + _side_bytes(source))
    scoring = making * min(limit, process + Shapes(plan, source.config, 0).scoring())
    return Estimate(
        max(peak(budget), scoring), disk, round(5 + sum(map(_seconds, costs))), least, budget, obstacle
    )

"""The recipe that loses least at a given size."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mlxq.checkpoint.source import Source
from mlxq.checkpoint.survey import survey
from mlxq.checkpoint.workspace import check_writable, write_file
from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.jobs import sensitivity
from mlxq.jobs.choices import Choices, Harms, harm_of
from mlxq.jobs.estimate import estimate
from mlxq.jobs.following import shared_run
from mlxq.jobs.inputs import (
    CalibrationText,
    Files,
    Options,
    PathLike,
    RecipeLike,
    calibration_text,
    choose_method,
    open_inputs,
    parse_memory,
)
from mlxq.jobs.lossless import settle
from mlxq.jobs.target import Fit, Target, read_target
from mlxq.layout import Layout
from mlxq.measure.trials import candidates
from mlxq.progress import Progress, notice, silent
from mlxq.recipe import (
    Plan,
    Recipe,
    dump_recipe,
    folded_recipe,
    make_plan,
    name_paths,
    read_recipe,
    saliency_report,
)
from mlxq.walk.language import subject_of
from mlxq.walk.schedule import Schedule, schedule

_NEIGHBOURS = (0.8, 0.9, 1.0, 1.1, 1.2)
_SALIENCY_BITS = 4


@dataclass(frozen=True, repr=False)
class Search:
    plan: Plan
    recipe: dict[str, Any]
    predicted_kl: float | None
    """None if nothing was measured, since a machine has room for 8 bits or for the recipe given."""
    neighbours: list[tuple[int, float]]
    """Bytes and predicted KL of the best recipes around the target."""
    harms: Harms
    fit: Fit | None = None

    def __repr__(self) -> str:
        kl = "" if self.predicted_kl is None else f", predicted KL {self.predicted_kl:.4f}"
        return f"<Search: {self.plan.nbytes:,} bytes, {self.plan.bits_per_weight:.3f} bits a weight{kl}>"


@dataclass
class Searcher:
    """Recipes for any number of targets, from one measurement. `base` pins what it names."""

    source: Source
    layout: Layout
    base: Recipe | None
    options: Options
    progress: Progress = silent
    split_gate_up: bool = False
    reads_weights: bool = True
    """If not, `lossless` pins are not proven."""

    @property
    def _name(self) -> str:
        return self.source.location.name + (" with this recipe" if self.base else "")

    @cached_property
    def _pins(self) -> Plan | None:
        pins = make_plan(self.base, self.layout) if self.base else None
        return settle(self.source, pins, self.progress) if pins and self.reads_weights else pins

    @cached_property
    def _schedule(self) -> Schedule:
        return schedule(subject_of(self.source))

    @cached_property
    def _choices(self) -> Choices:
        return Choices(self.layout, self._pins, {} if self.split_gate_up else self._schedule.leaders)

    @cached_property
    def _text(self) -> CalibrationText:
        options, recorded = self.options, self.base.calibration if self.base else {}
        return calibration_text(
            self.source,
            options.calibration,
            options.calibration_tokens,
            recorded,
            1 / sensitivity.PROBE_SHARE,
        )

    @cached_property
    def harms(self) -> Harms:
        source, harms = self.source, Harms()
        calibrated = self.options.method != "rtn"
        cost = estimate(source, self._choices.smallest, self.base, self.options, searching=True, making=False)
        measured = sensitivity.measure(source, self._schedule, self._text, calibrated, cost, self.progress)
        for module in self.layout.modules:
            if module.path in measured:
                tried = dict(zip(candidates(module.shape[-1]), measured[module.path], strict=True))
                # A quantized source loses nothing on its own grid, or on any that holds its codes.
                own = [module.stored, *(g for g in tried if module.stored and source.stored(module.path, g))]
                harms[module.path] = dict([(None, 0.0), *tried.items(), *((grid, 0.0) for grid in own)])
        if unmeasured := self._choices.settle_unmeasured(harms):
            among = [module.path for module in self.layout.modules]
            notice(f"No gradient reaches {name_paths(unmeasured, among)}, so 8 bits are used there.")
        return harms

    def is_measured(self) -> bool:
        return sensitivity.is_measured(self.source, self._text, self.options.method != "rtn")

    def unsearched(self, target: Target) -> Plan | None:
        """The plan, if it takes no search: a machine has room for 8 bits. Refuses a target out of reach."""
        choices = Choices(self.layout, self._pins, {})
        fit = target.fit(finest := choices.finest)
        if not (fit or choices.units):
            raise MlxqError(
                "The recipe pins every module, so nothing is left to search. Remove its `*` rule."
            )
        target.require(choices.smallest, self._name)
        return finest if fit and fit.total <= fit.usable else None

    def _best(self, harms: Harms, target: Target) -> Plan:
        target.require(smallest := self._choices.smallest, self._name)
        return self._choices.best(harms, target.limit(smallest))

    def draft(self, target: Target) -> Plan:
        """A plan that meets the target, from shapes alone."""
        return self.unsearched(target) or self._best(self._choices.guessed_harms(), target)

    def predicted_kl(self, plan: Plan) -> float:
        rounded = [row for row in plan.rows if row.module.path in self.harms and not row.lossless]
        return sum(harm_of(self.harms[row.module.path], row.grid) for row in rounded)

    def plan(self, target: Target) -> Plan:
        """The plan with the least predicted KL that meets the target."""
        if plan := self.unsearched(target):
            return plan
        plan = self._best(self.harms, target)
        if (used := plan.nbytes / target.limit(plan)) < 0.99:
            notice(f"The recipe uses {used:.1%} of the target: no grid that fits in the rest would help.")
        return plan

    def neighbours(self, target: Target) -> list[tuple[int, float]]:
        smallest = self._choices.smallest
        sizes = [int(target.limit(smallest) * share) for share in _NEIGHBOURS]
        plans = [self._choices.best(self.harms, nbytes) for nbytes in sizes if nbytes >= smallest.nbytes]
        return sorted({plan.nbytes: self.predicted_kl(plan) for plan in plans}.items())

    def recipe(self, plan: Plan, target: Target) -> dict[str, Any]:
        """`plan` as a short recipe, with the base's settings of its method."""
        location, header = self.source.location, dict[str, Any]({"$description": target.description})
        if location.repo:
            header |= {"$model": location.repo, "$revision": str(location.revision)}
        if self.options.method != "calibrated":
            header["$method"] = self.options.method
        if self.base:
            kept = {"$tuning": self.base.tuning, "$calibration": self.base.calibration}
            kept["$distillation"] = self.base.distillation
            header |= {key: value for key, value in kept.items() if value}
        return header | folded_recipe(plan)

    def rules(self, plan: Plan, target: Target) -> Recipe:
        return read_recipe(self.recipe(plan, target))


@shared_run
def search(
    model: PathLike | None = None,
    output: PathLike | None = None,
    *,
    fit: int | str | None = None,
    context: int | None = None,
    target_bits: float | None = None,
    target_size: int | str | None = None,
    recipe: RecipeLike | None = None,
    report: PathLike | None = None,
    method: str | None = None,
    split_gate_up: bool = False,
    calibration: Files = (),
    calibration_tokens: int | None = None,
    max_memory: int | str | None = None,
    text_only: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> Search:
    """Find the recipe with the least predicted KL within a target, and write it to `output`.

    The target is `target_bits`, `target_size`, or `fit`: a Mac's memory or `"here"`, with room for `context`
    tokens. `recipe` pins what it names. `method` is the rounding that `quantize` will use. Sensitivities are
    cached, so another target for the same model and text takes seconds.

        mlxq.search("HuggingFaceTB/SmolLM2-135M-Instruct", "smol.json", target_bits=4.5)
    """
    source, base = open_inputs(model, recipe, revision, trust_remote_code, text_only=text_only)
    options = Options(choose_method(method, base), calibration, calibration_tokens, parse_memory(max_memory))
    layout = survey(source)
    target = read_target(source, layout, target_bits, target_size, fit, context, required=True)
    assert target
    output, report = (None if path is None else Path(path).expanduser() for path in (output, report))
    for path in filter(None, (output, report)):
        check_writable(path)
    searcher = Searcher(source, layout, base, options, progress, split_gate_up)
    plan = searcher.plan(target)
    found = Search(plan, searcher.recipe(plan, target), None, [], {}, target.fit(plan))
    if not searcher.unsearched(target):
        kl, neighbours = searcher.predicted_kl(plan), searcher.neighbours(target)
        found = replace(found, predicted_kl=kl, neighbours=neighbours, harms=searcher.harms)
    if output is not None:
        write_file(output, dump_recipe(found.recipe))
    if report is not None:
        saliency = {path: harm_of(harms, Grid(_SALIENCY_BITS)) for path, harms in searcher.harms.items()}
        bits = target_bits or 8 * target.limit(plan) / layout.size
        write_file(
            report, json.dumps(saliency_report(plan, saliency, bits, source.location.name), indent=1) + "\n"
        )
    return found

"""Plans for any number of targets, from one measurement."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from mlxq.corpus.calibration import CALIBRATION_TOKENS, CalibrationText, calibration_text
from mlxq.errors import MlxqError
from mlxq.methods.lossless import prove_lossless
from mlxq.methods.protocol import Request
from mlxq.progress import Progress, notice, silent
from mlxq.recipe import Plan, folded_recipe, make_plan, name_paths
from mlxq.recipe.plan import row_notes
from mlxq.recipe.rules import DEFAULT_METHOD
from mlxq.routing import Routing
from mlxq.searching import cache
from mlxq.searching.choices import Choices, Harms, harm_of
from mlxq.searching.machine import Fit
from mlxq.searching.target import MachineTarget, Target
from mlxq.searching.trials import candidates
from mlxq.walk.costs import CostModel, Phase
from mlxq.walk.estimate import estimate

_NEIGHBOURS = (0.8, 0.9, 1.1, 1.2)


def _total_harm(harms: Harms, plan: Plan) -> float:
    rounded = [row for row in plan.rows if row.module.path in harms and not row.lossless]
    return sum(harm_of(harms[row.module.path], row.grid) for row in rounded)


@dataclass
class Searcher:
    """Finds plans for targets. The recipe of `request` pins the modules that it names."""

    request: Request
    progress: Progress = silent
    split_gate_up: bool = False
    reads_weights: bool = True
    """If not, `lossless` pins are not proven."""

    @property
    def _name(self) -> str:
        return self.request.source.location.name + (" with this recipe" if self.request.recipe else "")

    @cached_property
    def _pins(self) -> Plan | None:
        pins = make_plan(self.request.recipe, self.request.layout) if self.request.recipe else None
        return (
            prove_lossless(self.request.source, pins, self.progress) if pins and self.reads_weights else pins
        )

    @cached_property
    def _choices(self) -> Choices:
        return Choices(
            self.request.layout,
            self._pins,
            {} if self.split_gate_up else self.request.schedule.first_with_input,
        )

    @cached_property
    def _text(self) -> CalibrationText:
        request, extra = self.request, 1 / cache.PROBE_SHARE
        return calibration_text(
            request.source,
            request.calibration,
            request.calibration_tokens,
            request.recorded_calibration,
            extra,
        )

    def costs(self, plan: Plan) -> list[Phase]:
        """The memory, disk and time of the measurement, which are the same for every target."""
        request, config = self.request, self.request.source.config
        model = CostModel(plan, config, request.likely_tokens(CALIBRATION_TOKENS))
        phases: list[Phase] = [partial(model.gradient_cost, covariances=False), model.search_cost]
        return [model.sampling_cost, *phases] if request.writes_own_text else phases

    @cached_property
    def _measurement(self) -> cache.Measurement:
        request, plan = self.request, self._choices.smallest
        lighter = request.method(request, plan).lighter()
        cost = estimate(request.source, self.costs(plan), request.max_memory, lighter)
        return cache.measurement(request, self._text, cost, self.progress)

    @cached_property
    def harms(self) -> Harms:
        source, harms, measured = self.request.source, Harms(), self._measurement["harms"]
        for module in self.request.layout.modules:
            if module.path in measured:
                tried = dict(zip(candidates(module.shape[-1]), measured[module.path], strict=True))
                # A quantized source loses nothing on its own grid, or on any that holds its codes.
                own = [module.stored, *(g for g in tried if module.stored and source.stored(module.path, g))]
                harms[module.path] = dict([(None, 0.0), *tried.items(), *((grid, 0.0) for grid in own)])
        if unmeasured := self._choices.settle_unmeasured(harms):
            among = [module.path for module in self.request.layout.modules]
            notice(f"No gradient reaches {name_paths(unmeasured, among)}, so 8 bits are used there.")
        return harms

    def is_measured(self) -> bool:
        return cache.is_measured(self.request.source, self._text, self.request.method.calibrates)

    def unsearched(self, target: Target) -> Plan | None:
        """The plan, if it takes no search: a machine has room for 8 bits. Refuses a target out of reach."""
        choices = Choices(self.request.layout, self._pins, {})
        if not (isinstance(target, MachineTarget) or choices.units):
            raise MlxqError(
                "The recipe pins every module, so nothing is left to search. Remove its `*` rule."
            )
        target.require(choices.smallest, self._name, None)
        return finest if target.is_met_unsearched(finest := choices.finest, choices.smallest) else None

    def _best(self, harms: Harms, target: Target, measured: Mapping[str, Routing] | None) -> Plan:
        choices, smallest, routing = self._choices, self._choices.smallest, measured or {}
        target.require(smallest, self._name, measured)
        limit, reads = target.limit(smallest), target.allowed_reads(smallest, routing)
        plans = [choices.best(harms, limit)] if smallest.nbytes <= limit else []

        def is_allowed(plan: Plan) -> bool:
            return bool((fit := target.fit(plan, routing)) and fit.runs and fit.read_per_token <= reads)

        if reads and self.request.layout.has_experts:
            plans += choices.largest_allowed(harms, is_allowed)
        return min(plans, key=partial(_total_harm, harms))

    def draft(self, target: Target) -> Plan:
        """A plan that meets the target, from shapes alone; or the smallest, if routing may decide."""
        plan = self.unsearched(target) or self._best(self._choices.guessed_harms(), target, None)
        target.fit(plan, {})  # refuses a size that the machine cannot run
        return plan

    def fit(self, plan: Plan, target: Target) -> Fit | None:
        """How a result of `plan` runs on the target's machine."""
        return target.fit(plan, {} if self.unsearched(target) else self._measurement["routing"])

    def predicted_kl(self, plan: Plan) -> float:
        return _total_harm(self.harms, plan)

    def plan(self, target: Target) -> Plan:
        """The plan with the least predicted KL that meets the target."""
        if plan := self.unsearched(target):
            return plan
        plan = self._best(self.harms, target, self._measurement["routing"])
        if plan.nbytes < 0.99 * (limit := target.limit(plan)):
            used = plan.nbytes / limit
            notice(f"The recipe uses {used:.1%} of the target: no grid that fits in the rest would help.")
        return plan

    def neighbours(self, plan: Plan, target: Target) -> list[tuple[int, float]]:
        """The bytes and predicted KL of `plan`, and of the best plans around its size."""
        sizes = [int(max(target.limit(plan), plan.nbytes) * share) for share in _NEIGHBOURS]
        plans = [self._choices.best(self.harms, n) for n in sizes if n >= self._choices.smallest.nbytes]
        return sorted({one.nbytes: self.predicted_kl(one) for one in [*plans, plan]}.items())

    def recipe(self, plan: Plan, target: Target) -> dict[str, Any]:
        """`plan` as a short recipe, with the base's settings of its method."""
        location, header = self.request.source.location, dict[str, Any]({"$description": target.description})
        if location.repo:
            header |= {"$model": location.repo, "$revision": str(location.revision)}
        if self.request.method.name() != DEFAULT_METHOD:
            header["$method"] = self.request.method.name()
        if self.request.recipe:
            kept = {"$tuning": self.request.recipe.tuning, "$calibration": self.request.recipe.calibration}
            kept["$distillation"] = self.request.recipe.distillation
            header |= {key: value for key, value in kept.items() if value}
        return header | folded_recipe(plan)

    def choose(self, target: Target) -> Plan:
        """`plan`, with the notes and notices of a model that is about to be made."""
        plan = self.plan(target)
        if fit := self.fit(plan, target):
            notice(str(fit))
        size = f"{plan.bits_per_weight:.3f} bits a weight"
        if self.unsearched(target):
            notice(f"There is room for {size}, so nothing needs searching.")
        else:
            notice(f"Found a recipe of {size}, with a predicted KL of {self.predicted_kl(plan):.4f}.")
        return replace(plan, notes=tuple(row_notes(None, plan.layout, plan.rows)))

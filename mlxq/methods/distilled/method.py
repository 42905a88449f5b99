"""The `distilled` method: calibrate, then train scales, biases and norms against the source."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlxq.corpus import tokens
from mlxq.corpus.calibration import MOST_DEFAULT_TOKENS, CalibrationText
from mlxq.device import on_cpu
from mlxq.device.gradients import with_gradients
from mlxq.disk import write_atomically
from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.methods.calibrated import Calibrated
from mlxq.methods.distilled.costs import TrainingCostModel
from mlxq.methods.distilled.optimizer import RATES, Trainable
from mlxq.methods.distilled.session import Setup, distil
from mlxq.methods.distilled.student import differentiable
from mlxq.methods.distilled.text import HELD_OUT_TOKENS, STEP_TOKENS, TrainingText, lay_out
from mlxq.methods.distilled.trainer import Outcome
from mlxq.output.report import DistillationReport
from mlxq.output.results import Done, Result, Results, latest_figures
from mlxq.packing import take_packed
from mlxq.progress import Progress, notice, silent
from mlxq.recipe import Plan
from mlxq.runtime.footprint import Footprint
from mlxq.solvers.calibrated import MOST_BITS
from mlxq.solvers.plain import relative_error
from mlxq.source.checkpoint import Source
from mlxq.source.facts import window_length
from mlxq.walk import store
from mlxq.walk.budget import Resources
from mlxq.walk.costs import Phase
from mlxq.walk.language import walkable_source
from mlxq.walk.schedule import Schedule, schedule
from mlxq.wording import argument, summary

_TOKENS = 131072
_LARGE_FOR_A_CPU = 500_000_000
"""Weights. Beyond this, a CPU takes hours to write more text than it is given, and to train on it."""


def _notes(record: DistillationReport) -> list[str]:
    before, after, seen = record["kl_before"], record["kl_after"], record["best_tokens"]
    notes = [f"Distillation took the held-out KL from {before:.4f} to {after:.4f}."]
    if not seen:
        notes = [f"Distillation did not lower the held-out KL of {before:.4f}, so its start is kept."]
    if record["diverged"]:
        notes.append(f"Distillation diverged and ended early. The best state is that after {seen:,} tokens.")
    return notes


def _lookups(plan: Plan) -> set[str]:
    return {module.path for module in plan.layout.modules if module.role == "embedding" and not module.tied}


def _trained(source: Source, plan: Plan, rounded: Mapping[str, Grid], routers: bool) -> Trainable:
    named = dict(source.load(shapes_only=True).named_modules())
    paths = set(rounded) & set(named) - _lookups(plan)
    norms = [f"{path}.weight" for path, m in named.items() if "Norm" in type(m).__name__ and "weight" in m]
    kept = [f"{r.module.path}.weight" for r in plan.rows if r.module.role == "router" and not r.grid]
    kept += [tensor.name for tensor in plan.layout.others if tensor.role == "router"]
    if routers and not kept:
        notice("The recipe keeps no router unquantized, so there is none to train as well.")
    modules = sorted(path for path in paths if rounded[path].mode == "affine")
    return Trainable(tuple(modules), tuple(sorted(norms)), tuple(kept) if routers else ())


def _check_gradients(source: Source, schedule: Schedule, trained: Trainable) -> None:
    """Build the backward pass lazily, which fails if an operation has no gradient."""
    model, walkable = differentiable(source.load(shapes_only=True)), schedule.walkable

    def total(weights: dict[str, mx.array]) -> mx.array:
        return walkable.forward(model.update(tree_unflatten(list(weights.items()))), walkable.probe).sum()

    names = trained.weights
    try:
        with with_gradients():
            mx.grad(total)({name: array for name, array in tree_flatten(model.parameters()) if name in names})
    except (ValueError, RuntimeError) as error:
        raise MlxqError(
            f"MLX cannot take gradients through {source.location.name} ({summary(error, 150)}), so it cannot "
            f"be distilled. Use {argument('method', 'calibrated')}."
        ) from error


def follow(source: Source, resources: Resources, setup: dict[str, Any]) -> None:
    """What a rank other than the first does during distillation."""
    distil(schedule(walkable_source(source)), Setup.from_json(setup), {}, resources, silent)


class Distilled(Calibrated):
    trains = True

    @property
    def weighs_outputs(self) -> bool:
        """Feedback across rows gains nothing on experts, and is slow there."""
        return not self.plan.layout.has_experts

    @property
    def default_tokens(self) -> int:
        return MOST_DEFAULT_TOKENS

    @property
    def _recorded(self) -> dict[str, Any]:
        return self.request.recipe.distillation if self.request.recipe else {}

    @property
    def default_training_tokens(self) -> int:
        return MOST_DEFAULT_TOKENS if on_cpu() and self.plan.layout.size > _LARGE_FOR_A_CPU else _TOKENS

    @property
    def training_tokens(self) -> int:
        """How many tokens to train on: as asked, or as the recipe records, or a default."""
        return self.request.distil_tokens or self._recorded.get("tokens", self.default_training_tokens)

    @property
    def wants_training(self) -> bool:
        return bool(self.lossy)

    @property
    def trains_routers(self) -> bool:
        return self.request.train_routers or self._recorded.get("routers", False)

    @cached_property
    def text(self) -> CalibrationText:
        return self.read_text(self.request.recorded_calibration, later=self.training_tokens)

    @cached_property
    def trainable(self) -> Trainable:
        """The tensors that may be trained. A module that turns out to be exact is dropped later."""
        trainable = _trained(self.request.source, self.plan, self.lossy, self.trains_routers)
        _check_gradients(self.request.source, self.request.schedule, trainable)
        return trainable

    @cached_property
    def _training_text(self) -> TrainingText:
        source = self.request.source
        length = window_length(source.config)
        rows = -(-STEP_TOKENS // length)
        steps = -(-self.training_tokens // (rows * length))
        calibrated = 0 if self.text.given is None else self.text.given.size
        wanted = steps * rows * length + HELD_OUT_TOKENS + calibrated
        ids = tokens.token_ids(self.text.documents, source.tokenizer, wanted)
        return lay_out(ids, calibrated, source.tokenizer, steps, (rows, length))

    @property
    def _cache_bytes(self) -> int:
        """The size of one window's KV cache."""
        source = self.request.source
        footprint = Footprint(source.load(shapes_only=True), source.config)
        return footprint.at(window_length(source.config))[0]

    @property
    def header(self) -> dict[str, Any]:
        if not self.lossy:
            notice(f"The recipe rounds nothing to {MOST_BITS} bits or fewer, so there is nothing to distil.")
            return {}
        return {
            "$distillation": {"tokens": self._training_text.tokens, "routers": bool(self.trainable.routers)}
        }

    def fingerprint(self) -> list[Any] | None:
        if not (start := super().fingerprint()) or not self.wants_training:
            return start
        return [*start, tokens.digest(mx.array(self._training_text.windows)), self._training_text.rows, RATES]

    def costs(self, exact: bool) -> list[Phase]:
        start = super().costs(exact)
        return start and start + self.training_costs(exact)

    def training_costs(self, exact: bool) -> list[Phase]:
        count = self._training_text.tokens if exact else self.training_tokens
        model = TrainingCostModel(self.plan, self.request.source.config, count)
        if exact:
            written = self._training_text.written_tokens
        else:  # the user's own text is not read yet
            written = count if self.request.calibration else max(0, count - tokens.BUNDLED_TOKENS)
        return [
            *[partial(model.writing_cost, written=written, cache_bytes=self._cache_bytes)] * bool(written),
            model.labelling_cost,
            model.training_cost,
        ]

    def lighter(self) -> str:
        return f", or {argument('method', 'calibrated')}: distillation holds the whole quantized model"

    def run(self, done: Done, resources: Resources, progress: Progress) -> Results:
        yield from super().run(done, resources, progress)
        if self.wants_training and not any(record["distillation"] for record in done.records):
            yield from self.distil(done, resources, progress)

    def distil(self, done: Done, resources: Resources, progress: Progress) -> Results:
        """Train the calibrated model that `done` holds, and yield its best state."""
        start = latest_figures(done.records)
        if not (rounded := {path for path in start if start[path]["solver"] not in ("exact", "carried")}):
            notice("No weight had to be rounded, so there is nothing to distil.")
            return
        trainable = replace(self.trainable, modules=tuple(p for p in self.trainable.modules if p in rounded))
        # Saved states belong to one start.
        root, key = cast(Path, resources.folder), hashlib.sha256(json.dumps(start).encode()).hexdigest()[:16]
        (folder := root / f"distillation-{key}").mkdir(exist_ok=True)
        for stale in set(root.glob("distillation-*")) - {folder}:
            shutil.rmtree(stale)
        if not (file := folder / "record.json").exists():
            outcome = self._train(done, trainable, replace(resources, folder=folder), progress)
            write_atomically(file, json.dumps(self._record(outcome, trainable)).encode())
        result = Result(notes=_notes(record := json.loads(file.read_text())), distillation=record)
        if record["best_tokens"]:
            best = partial(mx.load, str(store.file_of(folder, "best")))
            result.errors, result.tensors = self._errors(done, trainable, done.tensors() | best()), best()
        yield result
        shutil.rmtree(folder)

    def _train(self, done: Done, trainable: Trainable, resources: Resources, progress: Progress) -> Outcome:
        own = {module.path for module in self.plan.layout.modules if not module.is_part}
        grids = {path: grid for path, grid in done.grids.items() if path in own}
        setup = Setup(grids, sorted(_lookups(self.plan)), trainable, self._training_text, self._cache_bytes)
        with self.request.cluster.share(
            self.request.source, resources, follow, setup=setup.to_json()
        ) as shared:
            return distil(self.request.schedule, setup, done.tensors(), shared, progress)

    def _record(self, outcome: Outcome, trainable: Trainable) -> DistillationReport:
        text, (seen, kl) = self._training_text, outcome.best
        return {
            "tokens": text.tokens,
            "written_tokens": text.written_tokens,
            "steps": text.steps,
            "rates": {name: rate for name, rate in RATES.items() if name != "routers" or trainable.routers},
            "held_out_tokens": text.windows[: text.held_out].size,
            "kl_before": round(outcome.checks[0][1], 6),
            "kl_after": round(kl, 6),
            "best_tokens": seen,
            "checks": [[at, round(value, 6)] for at, value in outcome.checks],
            "diverged": outcome.diverged,
            "tensors": [*trainable.norms, *trainable.routers] if seen else [],
        }

    def _errors(self, done: Done, trainable: Trainable, tensors: dict[str, mx.array]) -> dict[str, float]:
        errors = {}
        for name, weight in self.request.source.read([f"{path}.weight" for path in trainable.modules]):
            packed = take_packed(tensors, path := name.removesuffix(".weight"), done.grids[path])
            mx.eval(packed.arrays())
            errors[path] = relative_error(weight, packed)
        return errors

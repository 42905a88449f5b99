"""The last part of a `distilled` run: what is trained, on what text, and how it reaches the shards."""

import hashlib
import json
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlxq.checkpoint.architecture import summary
from mlxq.checkpoint.report import DistillationReport
from mlxq.checkpoint.source import Source
from mlxq.checkpoint.workspace import write_atomically
from mlxq.corpus import tokens
from mlxq.device.gradients import with_gradients
from mlxq.distil.optimizer import RATES, Trained
from mlxq.distil.stages import Setup, distil
from mlxq.distil.student import Tensors, differentiable
from mlxq.distil.text import HELD_OUT_TOKENS, STEP_TOKENS, Text, lay_out
from mlxq.distil.trainer import Outcome
from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.jobs.inputs import CalibrationText, Options, training_tokens
from mlxq.jobs.launch import together
from mlxq.jobs.rounding import Rounder
from mlxq.packing import take_packed
from mlxq.progress import Progress, notice
from mlxq.recipe import Plan, Recipe
from mlxq.runtime.footprint import Footprint
from mlxq.solvers.plain import relative_error
from mlxq.walk import store
from mlxq.walk.schedule import Schedule
from mlxq.wording import argument


@dataclass(frozen=True)
class Distillation:
    source: Source
    plan: Plan
    schedule: Schedule
    trained: Trained
    """The most that is trained. A module that turns out to be exact is not."""
    text: Text

    @property
    def header(self) -> dict[str, Any]:
        return {"$distillation": {"tokens": self.text.tokens, "routers": bool(self.trained.routers)}}

    def fingerprint(self) -> list[Any]:
        return [tokens.digest(mx.array(self.text.windows)), self.text.rows, RATES]

    def _train(self, rounder: Rounder, trained: Trained, folder: Path, progress: Progress) -> Outcome:
        layout, length = self.plan.layout, self.text.windows.shape[1]
        own = {module.path for module in layout.modules if not module.is_part}
        grids = {path: grid for path, grid in rounder.grids.items() if path in own}
        cache, _ = Footprint(self.source.load(shapes_only=True), layout, self.source.config).at(length)
        setup = Setup(grids, sorted(_lookups(self.plan)), trained, self.text, cache)
        with together(
            self.source, {"task": "distil", "setup": setup.to_json()}, rounder.budget, folder
        ) as ours:
            return distil(self.schedule, setup, rounder.writer.load(), ours, progress)

    def _record(self, outcome: Outcome, trained: Trained) -> DistillationReport:
        text, (seen, kl) = self.text, outcome.best
        return {
            "tokens": text.tokens,
            "written_tokens": text.written_tokens,
            "steps": text.steps,
            "rates": {name: rate for name, rate in RATES.items() if name != "routers" or trained.routers},
            "held_out_tokens": text.windows[: text.held_out].size,
            "kl_before": round(outcome.checks[0][1], 6),
            "kl_after": round(kl, 6),
            "best_tokens": seen,
            "checks": [[at, round(value, 6)] for at, value in outcome.checks],
            "diverged": outcome.diverged,
            "tensors": [*trained.norms, *trained.routers] if seen else [],
        }

    def _replace(self, rounder: Rounder, file: Path, modules: Collection[str]) -> dict[str, Any]:
        """Write the tensors of `file` over those in the shards, and return the modules' new errors."""
        best: Tensors = mx.load(str(file))  # type: ignore[assignment]
        rounder.writer.reopen(list(best))
        for name in list(best):
            mx.eval(best[name])
            rounder.writer.write(name, best.pop(name))
        tensors, figures = rounder.writer.load(), {}
        for name, weight in self.source.read([f"{path}.weight" for path in modules]):
            packed = take_packed(tensors, path := name.removesuffix(".weight"), rounder.grids[path])
            mx.eval(packed.arrays())
            figures[path] = {"error": float(f"{relative_error(weight, packed):.4g}")}
        return figures

    def write(self, rounder: Rounder, root: Path, progress: Progress) -> None:
        """Train the model in `rounder`'s shards and write it back. States are saved under `root`."""
        steps = rounder.writer.steps
        if any("distillation" in step for step in steps):
            return
        solvers = {path: figures["solver"] for step in steps for path, figures in step["modules"].items()}
        if all(solver in ("exact", "carried") for solver in solvers.values()):
            notice("No weight had to be rounded, so there is nothing to distil.")
            return
        lossy = tuple(path for path in self.trained.modules if solvers[path] not in ("exact", "carried"))
        trained = replace(self.trained, modules=lossy)
        # Saved states belong to one start.
        key = hashlib.sha256(json.dumps(steps).encode()).hexdigest()[:16]
        folder = root / f"distillation-{key}"
        for stale in set(root.glob("distillation-*")) - {folder}:
            shutil.rmtree(stale)
        folder.mkdir(exist_ok=True)
        if not (file := folder / "record.json").exists():
            outcome = self._train(rounder, trained, folder, progress)
            write_atomically(file, json.dumps(self._record(outcome, trained)).encode())
        record, best = json.loads(file.read_text()), store.file_of(folder, "best")
        modules = self._replace(rounder, best, trained.modules) if record["best_tokens"] else {}
        rounder.commit({"modules": modules, "distillation": record, "fallbacks": _notes(record)})
        shutil.rmtree(folder)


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


def _trained(source: Source, plan: Plan, rounded: Mapping[str, Grid], routers: bool) -> Trained:
    named = dict(source.load(shapes_only=True).named_modules())
    paths = set(rounded) & set(named) - _lookups(plan)
    norms = [f"{path}.weight" for path, m in named.items() if "Norm" in type(m).__name__ and "weight" in m]
    kept = [f"{r.module.path}.weight" for r in plan.rows if r.module.role == "router" and not r.grid]
    kept += [tensor.name for tensor in plan.layout.others if tensor.role == "router"]
    if routers and not kept:
        notice("The recipe keeps no router unquantized, so there is none to train as well.")
    modules = sorted(path for path in paths if rounded[path].mode == "affine")
    return Trained(tuple(modules), tuple(sorted(norms)), tuple(kept) if routers else ())


def _check_gradients(source: Source, schedule: Schedule, trained: Trained) -> None:
    """Build the backward pass lazily, which fails if an operation has no gradient."""
    model, subject = differentiable(source.load(shapes_only=True)), schedule.subject

    def total(weights: Tensors) -> mx.array:
        return subject.forward(model.update(tree_unflatten(list(weights.items()))), subject.probe).sum()

    names = trained.weights
    try:
        with with_gradients():
            mx.grad(total)({name: array for name, array in tree_flatten(model.parameters()) if name in names})
    except (ValueError, RuntimeError) as error:
        raise MlxqError(
            f"MLX cannot take gradients through {source.location.name} ({summary(error, 150)}), so it cannot "
            f"be distilled. Use {argument('method', 'calibrated')}."
        ) from error


def prepare_distillation(
    source: Source,
    plan: Plan,
    schedule: Schedule,
    rounded: Mapping[str, Grid],
    calibration: CalibrationText,
    recipe: Recipe | None,
    options: Options,
) -> Distillation:
    """Lay out the text and trace the model. `rounded` are the modules that lose much. Reads no weights."""
    recorded = recipe.distillation if recipe else {}
    trained = _trained(source, plan, rounded, options.train_routers or recorded.get("routers", False))
    _check_gradients(source, schedule, trained)
    length = tokens.window_length(source.config)
    rows = -(-STEP_TOKENS // length)
    steps = -(-training_tokens(plan.layout, recipe, options) // (rows * length))
    tokenizer = source.tokenizer
    calibrated = 0 if calibration.given is None else calibration.given.size
    ids = tokens.token_ids(
        calibration.documents, tokenizer, steps * rows * length + HELD_OUT_TOKENS + calibrated
    )
    text = lay_out(ids, calibrated, tokenizer, steps, (rows, length))
    return Distillation(source, plan, schedule, trained, text)

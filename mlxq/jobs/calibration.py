"""The calibrated part of a run: which modules, on what text, and what it costs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxq.checkpoint.source import Source
from mlxq.corpus.tokens import WINDOW
from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.jobs.distillation import Distillation, prepare_distillation
from mlxq.jobs.inputs import CalibrationText, Options, calibration_text, default_tokens, training_tokens
from mlxq.jobs.pictures import Pictures
from mlxq.jobs.rounding import Rounder
from mlxq.progress import Progress, notice
from mlxq.recipe import Plan, Recipe
from mlxq.solvers.calibrated import MOST_BITS
from mlxq.walk.language import subject_of
from mlxq.walk.schedule import Schedule, schedule
from mlxq.wording import argument


@dataclass(frozen=True)
class Calibration:
    source: Source
    plan: Plan
    schedule: Schedule
    text: CalibrationText
    tuned: bool
    paths: set[str]
    """The modules that `write` rounds."""
    excluded: dict[str, str]
    """The modules that would be calibrated if they could, and why they cannot."""
    pictures: Pictures | None = None
    distillation: Distillation | None = None

    @property
    def header(self) -> dict[str, Any]:
        """The `$` keys of the resolved recipe that are known before the work."""
        return self.distillation.header if self.distillation else {}

    def fingerprint(self) -> list[Any]:
        """Everything but `header` that decides the bytes which `write` gives."""
        images = [self.pictures.digest] if self.pictures else []
        return (
            self.text.fingerprint() + images + (self.distillation.fingerprint() if self.distillation else [])
        )

    def write(self, rounder: Rounder, folder: Path, progress: Progress) -> dict[str, Any]:
        """Round `paths`, with saved states in `folder`. Returns the `$` keys that the work has settled."""
        windows = self.text.windows(self.source, folder, rounder.budget, progress)
        rounder.write_calibrated(self.schedule, windows, folder, self.tuned, self.pictures)
        if self.distillation:
            self.distillation.write(rounder, folder, progress)
        images = {"images": len(self.pictures.inputs)} if self.pictures else {}
        return {"$calibration": self.text.record(windows) | images}


def _wanted(plan: Plan, source: Source) -> dict[str, Grid]:
    rounded = {row.module.path: row.grid for row in plan.rows if row.grid and not row.lossless}
    return {p: g for p, g in rounded.items() if g.bits <= MOST_BITS and source.stored(p, g) is None}


def _pictures(source: Source, text: CalibrationText, recorded: dict[str, Any]) -> Pictures | None:
    if not text.images and recorded.get("images") and not source.text_only:
        raise MlxqError(
            "This recipe was calibrated on images of its author's. "
            f"Give some with {argument('calibration')}, or remove images from its $calibration."
        )
    return Pictures.read(source, text.images, text.size // 2) if text.images else None


def prepare_calibration(
    source: Source, plan: Plan, recipe: Recipe | None, options: Options
) -> Calibration | None:
    """Read the text and trace the model, or return None if nothing in `plan` is to be calibrated."""
    if options.method == "rtn" or not (wanted := _wanted(plan, source)):
        if options.method == "distilled":
            notice(f"The recipe rounds nothing to {MOST_BITS} bits or fewer, so there is nothing to distil.")
        return None
    recorded, tuned = dict(recipe.calibration) if recipe else {}, options.method == "tuned"
    settings = dict(recipe.tuning) if recipe and tuned else {}
    if "nsamples" in settings:
        recorded.setdefault("tokens", settings.pop("nsamples") * WINDOW)
    if settings:
        notice(f"The tuned method takes no gradient steps, so it does not use {', '.join(settings)}.")
    default = default_tokens(plan.layout, source.config, options.method)
    later = training_tokens(plan.layout, recipe, options) if options.method == "distilled" else 0
    text = calibration_text(
        source, options.calibration, options.calibration_tokens, recorded, default=default, later=later
    )
    walk = schedule(subject_of(source))
    excluded = {path: walk.excluded[path] for path in wanted if path in walk.excluded}
    pictures = _pictures(source, text, recorded)
    for module in plan.layout.modules:
        if module.is_part and module.path in wanted and not (pictures and pictures.in_tower(module.path)):
            unseen = module.role == "vision" and not pictures
            excluded[module.path] = (
                "calibration was given no images" if unseen else "calibration does not run it"
            )
    excluded |= {
        path: f"{grid.mode} is a floating-point mode"
        for path, grid in wanted.items()
        if grid.mode != "affine"
    }
    paths, distillation = set(wanted) - set(excluded), None
    if options.method == "distilled":
        tuned = not walk.banks  # feedback across rows gains nothing on experts, and is slow there
        distillation = prepare_distillation(source, plan, walk, wanted, text, recipe, options)
    return Calibration(source, plan, walk, text, tuned, paths, excluded, pictures, distillation)

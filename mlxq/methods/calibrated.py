"""Calibrated rounding: each module keeps its outputs on sample text. `blockwise` has the loop."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import mlx.core as mx

from mlxq.arguments import as_list
from mlxq.corpus.batches import NO_CHAT, calibration_batches, chat_opening
from mlxq.corpus.calibration import CalibrationText, calibration_text
from mlxq.corpus.images import split_images
from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.methods.blockwise import calibrate, output_metrics
from mlxq.methods.images import CalibrationImages
from mlxq.methods.protocol import Method
from mlxq.output.results import Done, Result, Results
from mlxq.packing import Packed
from mlxq.progress import Progress, notice, silent
from mlxq.solvers.calibrated import MOST_BITS
from mlxq.source.checkpoint import Source
from mlxq.walk.budget import Resources
from mlxq.walk.costs import CostModel, Phase, may_be_calibrated
from mlxq.walk.language import walkable_source
from mlxq.walk.schedule import Schedule, schedule
from mlxq.wording import argument


def _results(
    source: Source,
    traced: Schedule,
    windows: mx.array,
    grids: Mapping[str, Grid],
    done: dict[str, Packed],
    weighs_outputs: bool,
    resources: Resources,
    progress: Progress,
) -> Iterator[Result]:
    """Calibrate on `windows`, block by block. All ranks call this."""
    batches = calibration_batches(source, windows, traced.batch_tokens)
    metrics = output_metrics(traced, windows, resources, progress) if weighs_outputs else None
    return calibrate(traced, batches, grids, done, resources, progress, metrics, logs_routes=True)


def follow(
    source: Source,
    resources: Resources,
    windows: list[list[int]],
    grids: dict[str, Any],
    weighs_outputs: bool,
) -> None:
    """What a rank other than the first does during calibration."""
    traced, grids = schedule(walkable_source(source)), {path: Grid(**grid) for path, grid in grids.items()}
    deque(_results(source, traced, mx.array(windows), grids, {}, weighs_outputs, resources, silent), 0)


class Calibrated(Method):
    calibrates = True

    @property
    def weighs_outputs(self) -> bool:
        """Whether a backward pass first measures what an error in each output costs."""
        return False

    @property
    def default_tokens(self) -> int:
        return self.request.default_tokens

    @cached_property
    def lossy(self) -> dict[str, Grid]:
        """The modules that lose enough for calibration to matter."""
        rounded = {row.module.path: row.grid for row in self.plan.rows if row.grid and not row.lossless}
        stored = self.request.source.stored
        return {
            path: grid for path, grid in rounded.items() if grid.bits <= MOST_BITS and not stored(path, grid)
        }

    def read_text(self, recorded: Mapping[str, Any], later: int = 0) -> CalibrationText:
        source, given, count = self.request.source, self.request.calibration, self.request.calibration_tokens
        return calibration_text(source, given, count, recorded, default=self.default_tokens, later=later)

    @cached_property
    def text(self) -> CalibrationText:
        return self.read_text(self.request.recorded_calibration)

    @cached_property
    def images(self) -> CalibrationImages | None:
        source, text = self.request.source, self.text
        if not text.images and self.request.recorded_calibration.get("images") and not source.text_only:
            raise MlxqError(
                "This recipe was calibrated on images of its author's. "
                f"Give some with {argument('calibration')}, or remove images from its $calibration."
            )
        return CalibrationImages.read(source, text.images, text.size // 2) if text.images else None

    @cached_property
    def fallbacks(self) -> dict[str, str]:
        if not self.lossy:
            return {}
        images, unseen = self.images, self.request.schedule.excluded
        reasons = {path: unseen[path] for path in self.lossy if path in unseen}
        for module in self.plan.layout.modules:
            if module.is_part and module.path in self.lossy and not (images and images.in_tower(module.path)):
                blind = module.role == "vision" and not images
                reasons[module.path] = (
                    "calibration was given no images" if blind else "calibration does not run it"
                )
        floats = {path: grid.mode for path, grid in self.lossy.items() if grid.mode != "affine"}
        return reasons | {path: f"{mode} is a floating-point mode" for path, mode in floats.items()}

    @property
    def modules(self) -> set[str]:
        return self.lossy.keys() - self.fallbacks.keys()

    def fingerprint(self) -> list[Any] | None:
        return self.text.fingerprint() + ([self.images.digest] if self.images else []) if self.lossy else None

    def cost_model(self, exact: bool) -> CostModel | None:
        """The cost model for this plan and text, or None if there is nothing to calibrate."""
        if not (self.lossy if exact else any(map(may_be_calibrated, self.plan.rows))):
            return None
        tokens = self.request.likely_tokens(self.default_tokens)
        if exact:
            tokens = self.text.size + (self.images.tokens if self.images else 0)
        return CostModel(self.plan, self.request.source.config, tokens)

    def costs(self, exact: bool) -> list[Phase]:
        if not (model := self.cost_model(exact)):
            return []
        has_tower = "vision" in self.request.source.parts.roles.values()
        _, images = split_images(as_list(self.request.calibration), folders=has_tower)
        phases: list[tuple[bool, Phase]] = [
            (self.request.writes_own_text, model.sampling_cost),
            (self.weighs_outputs, partial(model.gradient_cost, covariances=True)),
            (True, model.calibration_cost),
            (bool(images), model.image_cost),
        ]
        return [phase for needed, phase in phases if needed]

    def lighter(self) -> str:
        if self.request.writes_own_text:
            return f", or other text: {argument('calibration', 'self')} needs the whole model in memory"
        return f", or {argument('method', 'rtn')} with a recipe"

    def run(self, done: Done, resources: Resources, progress: Progress) -> Results:
        if not self.lossy:
            return
        source, cluster, traced = self.request.source, self.request.cluster, self.request.schedule
        windows = self.text.windows(source, resources, progress)
        record = self.text.record(windows) | ({"images": len(self.images.inputs)} if self.images else {})
        yield Result(header={"$calibration": record})
        if len(done.modules()) == len(done.grids):
            return
        if chat_opening(source.tokenizer) is None:
            yield Result(notes=[NO_CHAT])
        if self.images:
            if cluster.ranks.size > 1:
                notice("Only rank 0 has the images, so it calibrates on them alone.")
            batches = calibration_batches(source, windows, traced.batch_tokens)
            metrics = output_metrics(traced, windows, resources, progress) if self.weighs_outputs else None
            yield from self.images.calibrate_tower(done.grids, done.modules(), resources, progress)
            yield from self.images.calibrate_language(
                traced, batches, done.grids, done.modules(), resources, progress, metrics
            )
        # With images, the walk on text alone is for what mlx-vlm arranges otherwise, such as a tied head.
        grids, weighs = {path: asdict(grid) for path, grid in done.grids.items()}, self.weighs_outputs
        with cluster.share(
            source, resources, follow, windows=windows.tolist(), grids=grids, weighs_outputs=weighs
        ) as shared:
            yield from _results(source, traced, windows, done.grids, done.modules(), weighs, shared, progress)


METHOD = Calibrated

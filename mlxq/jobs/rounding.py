"""The weights of an output folder: each module to its solver, and each result to the shards."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.checkpoint.shards import ShardWriter
from mlxq.checkpoint.source import Source
from mlxq.checkpoint.survey import quantize_modules
from mlxq.checkpoint.tensors import Entry, entry_of
from mlxq.corpus.batches import NO_CHAT, calibration_batches, chat_opening
from mlxq.grid import Grid
from mlxq.jobs.launch import is_shared, together
from mlxq.jobs.lossless import read_weight
from mlxq.jobs.pictures import Pictures
from mlxq.methods.calibrated import Step, calibrate
from mlxq.methods.data_free import Solved, solve_data_free
from mlxq.methods.tuned import output_metrics
from mlxq.packing import Packed, take_packed
from mlxq.progress import Progress, notice
from mlxq.walk.budget import Budget
from mlxq.walk.resources import Resources
from mlxq.walk.schedule import Schedule


def output_entries(source: Source, grids: Mapping[str, Grid]) -> dict[str, Entry]:
    """The tensors of the model that `nn.quantize` makes."""
    model = source.load(shapes_only=True)
    quantize_modules(model, grids)
    entries = {name: entry_of(array) for name, array in tree_flatten(model.parameters())}
    exact = [f"{p}.{part}" for p, grid in grids.items() if grid.integer_zero for part in ("scales", "biases")]
    return entries | {name: Entry("F32", entries[name].shape) for name in exact}


def calibration_steps(
    source: Source,
    schedule: Schedule,
    windows: mx.array,
    grids: Mapping[str, Grid],
    done: dict[str, Packed],
    tuned: bool,
    resources: Resources,
    progress: Progress,
) -> Iterator[Step]:
    """What every rank does to round the modules of `grids` that are not `done`."""
    assert resources.folder
    batches = calibration_batches(source, windows, schedule.batch_tokens)
    metrics = output_metrics(schedule, windows, resources, resources.folder, progress) if tuned else None
    return calibrate(schedule, batches, grids, done, resources, progress, metrics)


@dataclass
class Rounder:
    """Fills a `ShardWriter`. Each step that it commits has `modules`, by path, for the report."""

    source: Source
    grids: Mapping[str, Grid]
    writer: ShardWriter
    budget: Budget
    progress: Progress

    def commit(self, step: dict[str, Any]) -> None:
        self.source.require_unchanged()
        self.writer.commit(step)

    def _write(self, path: str, solved: Solved) -> dict[str, Any]:
        for name, array in solved.packed.arrays().items():
            self.writer.write(f"{path}.{name}", array)
        return {path: solved.figures()}

    def write_data_free(self, later: set[str]) -> None:
        """Check every tensor, and write all but the modules in `later` that have to be rounded."""
        source, done = self.source, 0
        total = sum(math.prod(o.shape) for name, o in source.origins.items() if name not in self.writer)
        for name, array in source.read_all(skip=self.writer):
            if mx.get_cache_memory() > self.budget.cache * 0.75:
                mx.clear_cache()  # a full cache would keep its stale buffers, and drop the ones that recur
            weight, path = read_weight(name, array), name.removesuffix(".weight")
            if path not in self.grids:
                self.writer.write(name, weight)
                self.commit({"modules": {}})
            elif solved := solve_data_free(
                path, weight, self.grids[path], calibrated=path in later, source=source
            ):
                self.commit({"modules": self._write(path, solved)})
            self.progress("Reading" if later else "Quantizing", min(done := done + weight.size, total), total)
            del array, weight

    def _written(self) -> dict[str, Packed]:
        tensors = self.writer.load()
        return {
            p: take_packed(tensors, p, grid) for p, grid in self.grids.items() if f"{p}.weight" in tensors
        }

    def write_calibrated(
        self, schedule: Schedule, windows: mx.array, folder: Path, tuned: bool, pictures: Pictures | None
    ) -> None:
        """Walk the model and write the modules that are still missing, one commit a block."""
        if len(self._written()) == len(self.grids):
            return
        source, grids, progress = self.source, self.grids, self.progress
        if chat_opening(source.tokenizer) is None:
            self.writer.commit({"modules": {}, "fallbacks": [NO_CHAT]})
        if pictures:
            self._write_with_images(pictures, schedule, windows, folder, tuned)
        # With images, the walk on text alone is for what mlx-vlm arranges otherwise, such as a tied head.
        order = {"task": "calibrate", "windows": windows.tolist(), "tuned": tuned}
        order["grids"] = {path: asdict(grid) for path, grid in grids.items()}
        with together(source, order, self.budget, folder) as resources:
            steps = calibration_steps(
                source, schedule, windows, grids, self._written(), tuned, resources, progress
            )
            self._write_steps(steps)

    def _write_with_images(
        self, pictures: Pictures, schedule: Schedule, windows: mx.array, folder: Path, tuned: bool
    ) -> None:
        if is_shared():
            notice("Only rank 0 has the images, so it calibrates on them alone.")
        grids, progress, resources = self.grids, self.progress, Resources(self.budget, folder)
        batches = calibration_batches(self.source, windows, schedule.batch_tokens)
        metrics = output_metrics(schedule, windows, resources, folder, progress) if tuned else None
        self._write_steps(pictures.calibrate_tower(grids, self._written(), resources, progress))
        steps = pictures.calibrate_language(
            schedule, batches, grids, self._written(), resources, progress, metrics
        )
        self._write_steps(steps)

    def _write_steps(self, steps: Iterable[Step]) -> None:
        for step in steps:
            modules: dict[str, Any] = {}
            for path, solved in step.rounded.items():
                modules |= self._write(path, solved)
            counts = {"experts": step.experts, "starved": step.starved}
            self.commit({"modules": modules, **counts, "fallbacks": sorted(step.fallbacks)})

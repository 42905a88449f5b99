"""The weights of an output folder: each module to its solver, and each result to the shards."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.checkpoint.architecture import load_tokenizer
from mlxq.checkpoint.proof import is_lossless
from mlxq.checkpoint.shards import ShardWriter
from mlxq.checkpoint.source import Source
from mlxq.checkpoint.survey import quantize_modules
from mlxq.checkpoint.tensors import Entry, entry_of
from mlxq.corpus.batches import NO_CHAT, calibration_batches, chat_opening
from mlxq.errors import SourceError
from mlxq.grid import Grid
from mlxq.jobs.launch import is_shared, together
from mlxq.jobs.lossless import read_weight
from mlxq.jobs.pictures import Pictures
from mlxq.methods.calibrated import Step, calibrate
from mlxq.methods.tuned import output_metrics
from mlxq.packing import Packed, take_packed
from mlxq.progress import Progress, notice
from mlxq.solvers.exact import is_exact, recover_grid
from mlxq.solvers.plain import is_finite, overflows, relative_error, round_plain
from mlxq.walk.budget import Budget
from mlxq.walk.resources import Resources
from mlxq.walk.schedule import Schedule

_RUINED = 0.2
"""Twenty times the relative squared error that nvfp4 has within the range of its scales."""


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


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


@dataclass
class Rounder:
    """Fills a `ShardWriter`. Each step that it commits has `modules`, by path, for the report."""

    source: Source
    grids: Mapping[str, Grid]
    writer: ShardWriter
    budget: Budget
    progress: Progress

    def _write(self, path: str, packed: Packed, solver: str, error: float, **more: Any) -> dict[str, Any]:
        mx.eval(packed.arrays())
        if overflows(packed):
            raise SourceError(
                f"{path} has values so far apart that {packed.grid} overflows {packed.scales.dtype}. "
                "Give it 16 bits in the recipe, or use a bfloat16 copy of the model."
            )
        for name, array in packed.arrays().items():
            self.writer.write(f"{path}.{name}", array)
        return {path: {"solver": solver, "lossless": False, "error": _rounded(error), **more}}

    def _without_data(self, path: str, weight: mx.array, later: bool) -> dict[str, Any] | None:
        grid, stored = self.grids[path], self.source.stored(path, self.grids[path])
        if stored is not None and is_lossless(self.source, path, weight, stored):
            return self._write(path, stored, "carried", 0.0, lossless=True)
        if (exact := recover_grid(weight, grid)) is not None and is_exact(weight, exact):
            return self._write(path, exact, "exact", 0.0, lossless=True)
        if stored is not None:
            return self._write(path, stored, "carried", relative_error(weight, stored))
        if exact is not None:
            return self._write(path, exact, "exact", relative_error(weight, exact))
        if later:
            if weight.dtype == mx.float16 and not is_finite(weight * 2):
                plain, _ = round_plain(weight, grid)
                if overflows(plain):  # said now, not after the slow work
                    self._write(path, plain, "rtn", 0.0)
            return None
        packed, error = round_plain(weight, grid)
        if grid.mode == "nvfp4" and error > _RUINED:
            raise SourceError(
                f"{path} would be lost ({error:.0%} squared error): its weights are too small or too large "
                "for nvfp4's 8-bit scales, which underflow to zero. Give it mxfp4 or 4 bits in the recipe."
            )
        return self._write(path, packed, "rtn", error)

    def write_data_free(self, later: set[str]) -> None:
        """Check every tensor, and write all but the modules in `later` that have to be rounded."""
        weights = {name: array for name, array in self.source.weights().items() if name not in self.writer}
        total, done = sum(array.size for array in weights.values()), 0
        for name in list(weights):
            if mx.get_cache_memory() > self.budget.cache * 0.75:
                mx.clear_cache()  # a full cache would keep its stale buffers, and drop the ones that recur
            weight, path = read_weight(name, weights.pop(name)), name.removesuffix(".weight")
            if path not in self.grids:
                self.writer.write(name, weight)
                self.writer.commit({"modules": {}})
            elif modules := self._without_data(path, weight, path in later):
                self.writer.commit({"modules": modules})
            done += weight.size
            self.progress("Reading" if later else "Quantizing", done, total)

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
        if chat_opening(load_tokenizer(source.folder, source.trust_remote_code)) is None:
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
            self._write_steps(steps, tuned)

    def _write_with_images(
        self, pictures: Pictures, schedule: Schedule, windows: mx.array, folder: Path, tuned: bool
    ) -> None:
        if is_shared():
            notice("Only rank 0 has the images, so it calibrates on them alone.")
        grids, progress, resources = self.grids, self.progress, Resources(self.budget, folder)
        batches = calibration_batches(self.source, windows, schedule.batch_tokens)
        metrics = output_metrics(schedule, windows, resources, folder, progress) if tuned else None
        self._write_steps(pictures.calibrate_tower(grids, self._written(), resources, progress), False)
        steps = pictures.calibrate_language(
            schedule, batches, grids, self._written(), resources, progress, metrics
        )
        self._write_steps(steps, tuned)

    def _write_steps(self, steps: Iterable[Step], tuned: bool) -> None:
        for step in steps:
            modules: dict[str, Any] = {}
            for path, found in step.rounded.items():
                figures = {"output_error": _rounded(found.output_error), "gain": _rounded(found.gain)}
                solver = "tuned" if tuned else "calibrated"
                modules |= self._write(path, found.packed, solver, found.error, **figures)
            counts = {"experts": step.experts, "starved": step.starved}
            self.writer.commit({"modules": modules, **counts, "fallbacks": sorted(step.fallbacks)})

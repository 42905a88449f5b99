"""Write a GPTQ or AutoRound checkpoint: a run of `quantize` on their grid, repacked at its end."""

import hashlib
import shutil
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

from mlxq.checkpoint.readback import altered, unreadable
from mlxq.checkpoint.report import Report
from mlxq.checkpoint.scratch import scratch_folder
from mlxq.checkpoint.shards import ShardWriter, write_empty_shards
from mlxq.checkpoint.side_files import (
    side_files,
)
from mlxq.checkpoint.source import Source, sha256
from mlxq.checkpoint.survey import survey
from mlxq.checkpoint.workspace import Workspace, workspace
from mlxq.checkpoint.writers.constraints import constrain
from mlxq.checkpoint.writers.container import WRITERS, Container
from mlxq.checkpoint.writers.loaders import loader_notes, obstacles
from mlxq.checkpoint.writers.placement import Placement
from mlxq.errors import MlxqError
from mlxq.jobs.estimate import Estimate
from mlxq.jobs.folder import grids_of
from mlxq.jobs.inputs import Options, PathLike
from mlxq.jobs.quantize import Run, build, check_output
from mlxq.progress import Progress
from mlxq.recipe import Plan, Recipe, make_plan, name_paths
from mlxq.wording import argument, command


@dataclass(frozen=True, kw_only=True)
class ContainerRun(Run):
    """The solver fills MLX shards beside the staged folder, and the container is made from those."""

    format: str
    placement: Placement
    vllm: bool

    def _container(self, plan: Plan) -> Container:
        if not (grids := grids_of(plan)):
            name = WRITERS[self.format].NAME
            raise MlxqError(
                f"The recipe leaves nothing of {self.source.location.name} that {name} can hold quantized. "
                f"{' '.join([*plan.notes, 'Name'])} its linear layers, or use {command('quantize')}."
            )
        return Container(self.format, self.source, self.placement, grids)

    @cached_property
    def _planned(self) -> Container:
        return self._container(self.plan)

    @cached_property
    def inputs(self) -> str:
        return hashlib.sha256(f"{super().inputs} {self.format}".encode()).hexdigest()

    @property
    def notes(self) -> list[str]:
        return [*self.plan.notes, *loader_notes(self.format, self._planned.layers)]

    @cached_property
    def estimate(self) -> Estimate:
        # The solver's scales and biases are float32, which the plan does not know.
        groups = sum(row.module.size // row.grid.group_size for row in self.plan.rows if row.grid)
        solving = super().estimate
        return replace(solving, disk=solving.disk + 4 * groups + self._planned.nbytes)

    def check_first(self, space: Workspace) -> None:
        if self.vllm and (why := obstacles(self.format, self._planned.layers)["vLLM"]):
            raise MlxqError(f"vLLM could not load this model: {why}. Leave out {argument('vllm', True)}.")
        super().check_first(space)
        # Empty shards have zeros of 0 and no order of groups, which only this form of the format allows.
        grids = {path: replace(grid, symmetric=False) for path, grid in grids_of(self.plan).items()}
        container = Container("auto-round", self.source, self.placement, grids)
        with scratch_folder() as folder:
            for file in (file for file in side_files(self.source.folder) if file.endswith(".py")):
                shutil.copyfile(self.source.folder / file, folder / file)
            container.write_config(folder)
            write_empty_shards(folder, container.entries)
            lost = unreadable(folder, grids, self.source.trust_remote_code)
        if lost:
            raise MlxqError(
                f"mlxq could not read {name_paths(lost, list(grids))} back from "
                f"{self._planned.writer.NAME}, and writes nothing that it cannot check. "
                "Give 16 bits to those modules."
            )

    def shard_folder(self, space: Workspace) -> Path:
        (space.root / "solved").mkdir(exist_ok=True)
        return space.root / "solved"

    def finish_weights(self, plan: Plan, writer: ShardWriter, space: Workspace, progress: Progress) -> None:
        container = self._container(plan)
        container.write_config(space.staged)
        # Packing is quick, so it keeps no journal and starts afresh in each run.
        shards = ShardWriter(space.staged, space.root / "packing", container.entries, format="pt")
        container.write(writer.load(), shards, progress)
        shards.finish(plan.layout.size)
        trust = self.source.trust_remote_code
        if path := altered(space.staged, writer.load(), grids_of(plan), trust, progress):
            raise MlxqError(
                f"{path} does not read back as it was solved, so {space.output} is not written. "
                f"The work is kept in {space.root}. Run this again, or give 16 bits to that module."
            )

    def finish_report(self, report: Report, plan: Plan, staged: Path) -> None:
        super().finish_report(report, plan, staged)
        container = self._container(plan)
        report["export"] = {"format": self.format, "loaders": obstacles(self.format, container.layers)}
        report["bytes"] = container.nbytes
        report["bits_per_weight"] = round(8 * container.nbytes / report["parameters"], 4)
        for path, size in container.module_bytes().items():
            report["modules"][path]["bytes"] = size
        report["dropped"] = dict.fromkeys(self.source.contents.ignored, "it served the source's quantization")
        report["files"][container.writer.SETTINGS_FILE] = sha256(staged / container.writer.SETTINGS_FILE)
        report["versions"].pop("mlx-vlm", None)
        report.pop("memory", None)
        report.pop("stock_faults", None)

    def check_result(self, report: Report, space: Workspace, progress: Progress) -> None:
        """`finish_weights` has read every code back. A forward pass would expand whole stacks of experts."""


def export_container(
    source: Source,
    rules: Recipe | None,
    output: PathLike,
    format: str,
    vllm: bool,
    options: Options,
    force: bool,
    progress: Progress,
) -> None:
    """`format` is a key of `WRITERS`."""
    name = WRITERS[format].NAME
    if options.method == "distilled":
        raise MlxqError(
            f"Distillation moves zeros off {name}'s integers. Pass {argument('method', 'tuned')}."
        )
    if source.contents.format == "mlx":
        raise MlxqError(
            f"{source.location.name} is an MLX folder, whose tensors PyTorch's loaders may not know. "
            "Give the model's original, and this folder's config.json as the recipe to keep its widths."
        )
    path = check_output(output, source, force)
    layout = survey(source)
    placement = Placement(source, layout)
    plan = constrain(make_plan(rules, layout), placement, format, vllm)

    def adapt(run: Run) -> Run:
        shared = {field.name: getattr(run, field.name) for field in fields(run)}
        return ContainerRun(**shared, format=format, placement=placement, vllm=vllm)

    with workspace(path) as space:
        build(source, plan, rules, options, space, force, progress, adapt)

"""A GPTQ or AutoRound checkpoint: the solver fills MLX shards on their grid, which are then repacked."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from mlxq.disk import scratch_folder
from mlxq.errors import MlxqError
from mlxq.evaluation.readback import altered, unreadable
from mlxq.exporting.writers.constraints import constrain
from mlxq.exporting.writers.container import WRITERS, Container
from mlxq.exporting.writers.loaders import loader_notes, obstacles, tried_with
from mlxq.exporting.writers.placement import Placement
from mlxq.methods.protocol import Request, method_named
from mlxq.output.report import Report
from mlxq.output.shards import ShardWriter, write_empty_shards
from mlxq.output.workspace import Workspace
from mlxq.pipeline.job import Job
from mlxq.progress import Progress
from mlxq.recipe import Plan, make_plan, name_paths
from mlxq.source.checkpoint import Source, sha256
from mlxq.source.side_files import copy_side_files
from mlxq.walk.budget import Budget
from mlxq.wording import argument, command


@dataclass
class GptqSink:
    source: Source
    name: str
    """The format: a key of `WRITERS`."""
    placement: Placement
    vllm: bool

    def _container(self, plan: Plan) -> Container:
        if not plan.grids:
            raise MlxqError(
                f"The recipe leaves nothing of {self.source.location.name} that {WRITERS[self.name].NAME} "
                f"can hold quantized. {' '.join([*plan.notes, 'Name'])} its linear layers, or use "
                f"{command('quantize')}."
            )
        return Container(self.name, self.source, self.placement, plan.grids)

    def obstacles(self, plan: Plan) -> dict[str, str | None]:
        return obstacles(self.name, self._container(plan).layers)

    def notes(self, plan: Plan) -> list[str]:
        return list(loader_notes(self.name, self._container(plan).layers))

    def extra_disk(self, plan: Plan) -> int:
        # The solver's scales and biases are float32, which the plan does not know.
        groups = sum(row.module.size // row.grid.group_size for row in plan.rows if row.grid)
        return 4 * groups + self._container(plan).nbytes

    def preflight(self, plan: Plan) -> None:
        # Empty shards have zeros of 0 and no order of groups, which only this form of the format allows.
        grids = {path: replace(grid, symmetric=False) for path, grid in plan.grids.items()}
        container = Container("auto-round", self.source, self.placement, grids)
        with scratch_folder() as folder:
            copy_side_files(self.source.folder, folder)
            container.write_config(folder)
            write_empty_shards(folder, container.entries)
            lost = unreadable(folder, grids, self.source.trust_remote_code)
        if lost:
            raise MlxqError(
                f"mlxq could not read {name_paths(lost, list(grids))} back from {WRITERS[self.name].NAME}, "
                "and writes nothing that it cannot check. Give 16 bits to those modules."
            )

    def settle(self, plan: Plan, budget: Budget, progress: Progress) -> Plan:
        return plan

    def shard_folder(self, space: Workspace) -> Path:
        (space.root / "solved").mkdir(exist_ok=True)
        return space.root / "solved"

    def finish(self, plan: Plan, shards: ShardWriter, space: Workspace, progress: Progress) -> None:
        container = self._container(plan)
        container.write_config(space.staged)
        # Packing is quick, so it keeps no journal and starts afresh in each run.
        packed = ShardWriter(space.staged, space.root / "packing", container.entries, format="pt")
        container.write(shards.load(), packed, progress)
        packed.finish(plan.layout.size)
        if path := altered(space.staged, shards.load(), plan.grids, self.source.trust_remote_code, progress):
            raise MlxqError(
                f"{path} does not read back as it was solved, so {space.output} is not written. "
                f"The work is kept in {space.root}. Run this again, or give 16 bits to that module."
            )

    def check(self, plan: Plan, report: Report, space: Workspace, budget: Budget, progress: Progress) -> None:
        """`finish` has read every code back. A forward pass would expand whole stacks of experts."""
        container = self._container(plan)
        report["export"] = {
            "format": self.name,
            "loaders": obstacles(self.name, container.layers),
            "tried": tried_with(self.name, self.placement.architecture),
        }
        report["bytes"] = container.nbytes
        report["bits_per_weight"] = round(8 * container.nbytes / report["parameters"], 4)
        for path, size in container.module_bytes().items():
            report["modules"][path]["bytes"] = size
        report["dropped"] = dict.fromkeys(self.source.contents.ignored, "it served the source's quantization")
        report["files"][container.writer.SETTINGS_FILE] = sha256(
            space.staged / container.writer.SETTINGS_FILE
        )
        report["versions"].pop("mlx-vlm", None)
        del report["stock_faults"]


def gptq_job(request: Request, format: str, vllm: bool) -> Job:
    """`format` is a key of `WRITERS`."""
    if request.method.name() == "auto":
        request = replace(request, method=method_named("calibrated"))
    source, recipe = request.source, request.recipe
    if request.method.trains:
        raise MlxqError(
            f"Distillation moves zeros off {WRITERS[format].NAME}'s integers. "
            f"Pass {argument('method', 'tuned')}."
        )
    if source.contents.format == "mlx":
        raise MlxqError(
            f"{source.location.name} is an MLX folder, whose tensors PyTorch's loaders may not know. "
            "Give the model's original, and this folder's config.json as the recipe to keep its widths."
        )
    placement = Placement(source, request.layout)
    asked, sink = make_plan(recipe, request.layout), GptqSink(source, format, placement, vllm)
    require_loader(sink, plan := constrain(asked, placement, format, vllm), asked)
    return Job(request, plan, sink, recipe.description if recipe else None)


def require_loader(sink: GptqSink, plan: Plan, asked: Plan) -> None:
    """Refuse a checkpoint that no loader takes. `asked` is the plan before the format constrained it."""
    if all((found := sink.obstacles(plan)).values()):
        causes = " ".join(f"Not {loader}: {why}." for loader, why in found.items())
        raise MlxqError(f"No loader would load this checkpoint. {causes} {_remedy(sink, asked)}")
    if sink.vllm and found["vLLM"]:
        raise MlxqError(
            f"vLLM could not load this model: {found['vLLM']}. Leave out {argument('vllm', True)}."
        )


def _remedy(sink: GptqSink, asked: Plan) -> str:
    """The least change to the job that some loader would take."""
    for vllm, format in product((False, True), dict.fromkeys([sink.name, *WRITERS])):
        found = replace(sink, name=format).obstacles(constrain(asked, sink.placement, format, vllm))
        if takers := [loader for loader, why in found.items() if not why]:
            flags = [argument("format", format)] * (format != sink.name) + [argument("vllm", True)] * vllm
            return f"With {' and '.join(flags)}, the recipe would do for {' and '.join(takers)}."
    return f"No recipe would do, so use {command('quantize')} for MLX."

"""The ordinary output: a folder that stock mlx-lm loads."""

from dataclasses import dataclass
from pathlib import Path

from mlxq.errors import MlxqError
from mlxq.evaluation.checks import loading_findings
from mlxq.evaluation.quality import add_quality
from mlxq.output.report import Report
from mlxq.output.shards import ShardWriter
from mlxq.output.workspace import Workspace
from mlxq.pipeline.overflow import without_overflow
from mlxq.progress import Progress
from mlxq.recipe import Plan
from mlxq.searching.machine import running_memory
from mlxq.source.checkpoint import Source
from mlxq.source.survey import dropped_notes, stock_notes
from mlxq.walk.budget import Budget


@dataclass
class MlxSink:
    source: Source
    name: str = ""

    def notes(self, plan: Plan) -> list[str]:
        return [*dropped_notes(self.source), *stock_notes(self.source)]

    def extra_disk(self, plan: Plan) -> int:
        return 0

    def preflight(self, plan: Plan) -> None:
        """Nothing to check beyond the dry run that every job gets."""

    def settle(self, plan: Plan, budget: Budget, progress: Progress) -> Plan:
        return without_overflow(self.source, plan, budget, progress)

    def shard_folder(self, space: Workspace) -> Path:
        return space.staged

    def finish(self, plan: Plan, shards: ShardWriter, space: Workspace, progress: Progress) -> None:
        shards.finish(plan.layout.size)

    def check(self, plan: Plan, report: Report, space: Workspace, budget: Budget, progress: Progress) -> None:
        if finding := next(
            loading_findings(space.staged, self.source.trust_remote_code, progress, budget), None
        ):
            raise MlxqError(
                f"The result fails its checks: {finding}. If the machine was at fault, run this again: "
                f"the work is kept in {space.root}. Otherwise try 16 bits for what is named."
            )
        if memory := running_memory(self.source, plan, report.get("routing", {})):
            report["memory"] = memory
        add_quality(report, self.source, space.staged, budget, progress)

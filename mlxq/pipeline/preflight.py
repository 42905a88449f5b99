"""Whatever could otherwise fail after the slow work, tried first in seconds."""

import glob
import os
from contextlib import suppress
from pathlib import Path

from mlxq.arguments import PathLike
from mlxq.errors import MlxqError
from mlxq.methods.protocol import Request
from mlxq.output.replacing import check_replaceable
from mlxq.output.report import RECIPE, REPORT
from mlxq.output.workspace import Workspace
from mlxq.pipeline.dry_run import dry_run
from mlxq.pipeline.job import Job
from mlxq.pipeline.mlx_sink import MlxSink
from mlxq.progress import notice
from mlxq.searching.searcher import Searcher
from mlxq.searching.target import Target
from mlxq.source.checkpoint import Source
from mlxq.source.tensors import read_json
from mlxq.walk.estimate import estimate


def check_output(output: PathLike, source: Source, force: bool) -> Path:
    """The output's path, if a run may write there or may have written there before."""
    path = Path(output).expanduser()
    check_replaceable(path, source.folder, force or os.path.exists(path / REPORT))
    if glob.escape(str(path.absolute())) != str(path.absolute()):
        notice(
            f"mlx-lm reads a path as a pattern, so [, * or ? in {path.absolute()} can hide the weights from "
            "it, though not from mlxq. Move the folder, or run mlx-lm inside it and give `.` as the model."
        )
    return path


def preflight(job: Job, space: Workspace, force: bool) -> None:
    check_replaceable(space.output, job.source.folder, force)
    job.sink.preflight(job.plan)
    job.estimate.require()
    if job.method.modules:
        job.request.cluster.meet(job.source)
    if job.plan.settled:
        space.require_space(job.estimate.disk)
    dry_run(job.source, job.plan, job.header, space.output)


def looks_made(output: Path, target: Target, request: Request) -> bool:
    """Whether `output` was made for this target and method. Only the search can say if it is the same."""
    with suppress(MlxqError):
        recipe = read_json(output / RECIPE)
        return (recipe.get("$description"), recipe.get("$method")) == (
            target.description,
            request.method.name(),
        )
    return False


def preflight_search(searcher: Searcher, target: Target, space: Workspace, force: bool) -> Job:
    """`preflight` for a plan of the target's size, since the search is slow too. Returns that plan's job."""
    request, source = searcher.request, searcher.request.source
    job = Job(request, searcher.draft(target), MlxSink(source), target.description)
    check_replaceable(space.output, source.folder, force)
    if not (searcher.unsearched(target) or searcher.is_measured()):
        phases = searcher.costs(job.plan) + job.method.costs(exact=False)
        estimate(source, phases, request.max_memory, job.method.lighter(), job.plan).require()
    preflight(job, space, force)
    return job

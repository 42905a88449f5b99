"""The main job: a plan to a finished folder."""

from collections.abc import Iterable
from contextlib import closing

from mlxq.errors import MlxqError
from mlxq.evaluation.checks import checksum_findings
from mlxq.methods.data_free import data_free_pass
from mlxq.methods.lossless import prove_lossless
from mlxq.output import folder
from mlxq.output.replacing import check_replaceable
from mlxq.output.report import Report, read_report
from mlxq.output.results import Done, Results, output_entries, write_result
from mlxq.output.shards import ShardWriter
from mlxq.output.workspace import Workspace, discarded_if_spoiled
from mlxq.pipeline.job import Job
from mlxq.pipeline.preflight import preflight
from mlxq.progress import Progress, notice
from mlxq.source.checkpoint import Source
from mlxq.walk.budget import Resources


def make(job: Job, space: Workspace, force: bool, progress: Progress) -> Report:
    """Write and check the folder, and move it into place. This goes on from a stopped run of the same job."""
    source, sink = job.source, job.sink
    _tell([*job.plan.notes, *sink.notes(job.plan)])
    preflight(job, space, force)
    job.estimate.announce(f"Making {space.output.name}")
    budget = job.estimate.budget

    with budget.enforced(), discarded_if_spoiled(source, space):
        plan = sink.settle(prove_lossless(source, job.plan, progress), budget, progress)
        _tell(plan.notes)
        growth = plan.nbytes + sink.extra_disk(plan) - job.plan.nbytes - sink.extra_disk(job.plan)
        space.require_space(job.estimate.disk + growth)
        space.claim(job.inputs)
        folder.stage_side_files(source, plan, space.staged)

        entries, sidecars = output_entries(source, plan.grids), source.parts.sidecars(plan.layout, plan.grids)
        shards = ShardWriter(sink.shard_folder(space), space.root / "journal", entries, sidecars)
        if (done := Done(plan.grids, shards)).records:
            notice(f"Going on with the unfinished run for {space.output.name}.")
        _write(data_free_pass(source, done, job.method.modules, budget, progress), shards, source)
        _write(job.method.run(done, Resources(budget, space.root), progress), shards, source)
        sink.finish(plan, shards, space, progress)

        header = job.header | {
            key: value for record in done.records for key, value in record["header"].items()
        }
        folder.write_recipe(source, folder.as_measured(plan, done.records), header, space.staged)
        report = folder.make_report(source, plan, done.records, header, job.method.fallbacks, job.inputs)
        report["files"] = folder.checksums(space.staged)
        sink.check(plan, report, space, budget, progress)

    folder.write_description(source, report, space.staged, space.output)
    _tell(report["notes"])
    check_replaceable(space.output, source.folder, force)
    space.install()
    return report


def finished(job: Job, space: Workspace) -> Report | None:
    """The output's report, if this very job made it and it is whole."""
    try:
        report = read_report(space.output)
    except MlxqError:
        return None
    if report["inputs"] != job.inputs or any(checksum_findings(space.output, report)):
        return None
    notice(f"{space.output} already holds the result of this command.")
    space.clear()
    return report


def _write(results: Results, shards: ShardWriter, source: Source) -> None:
    with closing(results):  # after a failure, a paused walk must end before its folder goes
        for result in results:
            write_result(shards, result, source)


def _tell(notes: Iterable[str]) -> None:
    for note in notes:
        notice(note)

"""The main job: a source and a recipe to a folder that stock mlx-lm loads."""

from typing import cast

from mlxq.api.arguments import open_request
from mlxq.api.publish import publish
from mlxq.arguments import Files, PathLike, RecipeLike
from mlxq.output.publishing import check_destination, is_restricted
from mlxq.output.report import Report, summarized
from mlxq.output.workspace import workspace
from mlxq.pipeline.guards import shared_run
from mlxq.pipeline.job import Job
from mlxq.pipeline.mlx_sink import MlxSink
from mlxq.pipeline.preflight import check_output, looks_made, preflight_search
from mlxq.pipeline.run import finished, make
from mlxq.progress import Progress, notice, silent
from mlxq.recipe import make_plan
from mlxq.searching.searcher import Searcher
from mlxq.searching.target import read_target


def quantize(
    model: PathLike | None = None,
    recipe: RecipeLike | None = None,
    output: PathLike = "mlx_model",
    *,
    bits: int | None = None,
    group_size: int | None = None,
    fit: int | str | None = None,
    context: int | None = None,
    max_read: int | str | None = None,
    gpu_memory: int | str | None = None,
    target_bits: float | None = None,
    target_size: int | str | None = None,
    method: str | None = None,
    calibration: Files = (),
    calibration_tokens: int | None = None,
    distil_tokens: int | None = None,
    train_routers: bool = False,
    max_memory: int | str | None = None,
    text_only: bool = False,
    force: bool = False,
    upload_repo: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> Report:
    """Quantize a folder or Hub model by a recipe, and return the report of the folder written.

    `recipe` is a path, a bundled name or a dict; `bits` stands for the bundled recipe of that width. With a
    target the recipe is searched for, and `recipe` pins what it names. A target is `target_bits`,
    `target_size`, or `fit`: a Mac's memory or `"here"`, with room for `context` tokens. With `max_read`,
    experts may stay on disk there, and a token reads at most that much. `model` and `method` default to the
    recipe's; the method is otherwise `auto` with a target, and `calibrated` without. `calibration` names
    text, or `"self"`. Towers and MTP heads are kept unless `text_only`. A stopped run goes on where it was.

        mlxq.quantize("HuggingFaceTB/SmolLM2-135M-Instruct", "4bit", "smol-4bit")
    """
    with shared_run(trust_remote_code) as cluster:
        if cluster.ranks.rank:
            return cast(Report, None)
        request = open_request(locals(), cluster)
        source, rules = request.source, request.recipe
        if upload_repo:
            check_destination(upload_repo, source.location.repo, restricted=is_restricted(source))
        output = check_output(output, source, force)
        target = read_target(
            source, request.layout, target_bits, target_size, fit, context, max_read, gpu_memory
        )
        with workspace(output) as space:
            if target:
                searcher = Searcher(request, progress)
                if force or not looks_made(output, target, request):
                    preflight_search(searcher, target, space, force)
                job = Job(request, searcher.choose(target), MlxSink(source), target.description)
            else:
                job = Job(
                    request,
                    make_plan(rules, request.layout),
                    MlxSink(source),
                    rules.description if rules else None,
                )
            report = (not force and finished(job, space)) or make(job, space, force, progress)
        if (calibration or calibration_tokens) and not (report["calibration"] or target):
            notice("Nothing in this run is calibrated, so the calibration options are not used.")
        if upload_repo:
            publish(output, upload_repo, trust_remote_code=trust_remote_code, progress=progress)
        return summarized(report)

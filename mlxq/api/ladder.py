"""Several sizes of one model, from one measurement."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import cast

from mlxq.api.arguments import open_request
from mlxq.api.publish import publish
from mlxq.arguments import Files, PathLike, RecipeLike
from mlxq.output.publishing import check_destination, is_restricted
from mlxq.pipeline.family import Family, Member, Rung
from mlxq.pipeline.guards import shared_run
from mlxq.pipeline.ladder import Failures, Several, labelled, make_rungs, repos_of, wanted_rungs
from mlxq.progress import Progress, silent
from mlxq.searching.searcher import Searcher


def ladder(
    model: PathLike | None = None,
    output: PathLike = "mlx_models",
    *,
    target_bits: Several = None,
    target_size: Several = None,
    fit: Several = None,
    context: int | None = None,
    max_read: int | str | None = None,
    recipe: RecipeLike | None = None,
    method: str | None = None,
    calibration: Files = (),
    calibration_tokens: int | None = None,
    distil_tokens: int | None = None,
    train_routers: bool = False,
    max_memory: int | str | None = None,
    text_only: bool = False,
    text: Files = (),
    windows: int = 8,
    force: bool = False,
    upload_to: str | None = None,
    private: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> list[Rung]:
    """Make one folder under `output` for each target, score them all, and return them, smallest first.

    Each folder is what `quantize` makes for that target, and its card has the table and plot of its siblings.
    `text` and `windows` are those of `evaluate`. `upload_to` names the Hub user or organization to publish
    under. `force` replaces rungs that were made another way. A rung or an upload that fails stops no other:
    the error comes at the end, and the same call goes on with what is missing.

        mlxq.ladder("HuggingFaceTB/SmolLM2-135M-Instruct", "smol", target_bits=[3.5, 4.5, 6])
    """
    with shared_run(trust_remote_code) as cluster:
        if cluster.ranks.rank:
            return cast(list[Rung], None)
        request = open_request(locals(), cluster)
        source, root, failures = request.source, Path(output).expanduser(), Failures()
        asked = wanted_rungs(source, request.layout, target_bits, target_size, fit, context, max_read)
        repos, restricted = repos_of(asked, upload_to), is_restricted(source)
        for repo in repos.values():
            check_destination(
                repo, source.location.repo, private=private, may_replace=force, restricted=restricted
            )
        family = Family.prepare(source, text, windows, request.max_memory)
        with ExitStack() as locks:
            made = make_rungs(Searcher(request, progress), asked, root, force, failures, locks)
            rungs = family.describe(
                [Member(root / o.name, o.label, repos.get(o.name)) for o in made], progress
            )
        for i, rung in enumerate(rungs if repos else ()):
            with failures.of(name := rung.folder.name, rung.folder):
                shown = labelled(progress, rung.target)
                done = publish(
                    rung.folder,
                    repos[name],
                    private=private,
                    trust_remote_code=trust_remote_code,
                    progress=shown,
                )
                rungs[i] = replace(rung, url=done.url)
        failures.check(rungs)
        return rungs

"""The recipe that loses least at a given size."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from mlxq.api.arguments import open_request
from mlxq.arguments import Files, PathLike, RecipeLike
from mlxq.disk import check_writable, write_file
from mlxq.grid import Grid
from mlxq.pipeline.guards import shared_run
from mlxq.progress import Progress, silent
from mlxq.recipe import (
    Plan,
    dump_recipe,
    saliency_report,
)
from mlxq.searching.choices import Harms, harm_of
from mlxq.searching.machine import Fit
from mlxq.searching.searcher import Searcher
from mlxq.searching.target import Target, read_target

_SALIENCY_BITS = 4


@dataclass(frozen=True, repr=False)
class Search:
    plan: Plan
    recipe: dict[str, Any]
    predicted_kl: float | None
    """None if nothing was measured, since a machine has room for 8 bits or for the recipe given."""
    neighbours: list[tuple[int, float]]
    """Bytes and predicted KL of the best recipes around the target."""
    harms: Harms
    fit: Fit | None = None

    def __repr__(self) -> str:
        kl = "" if self.predicted_kl is None else f", predicted KL {self.predicted_kl:.4f}"
        return f"<Search: {self.plan.nbytes:,} bytes, {self.plan.bits_per_weight:.3f} bits a weight{kl}>"


def search(
    model: PathLike | None = None,
    output: PathLike | None = None,
    *,
    fit: int | str | None = None,
    context: int | None = None,
    max_read: int | str | None = None,
    gpu_memory: int | str | None = None,
    target_bits: float | None = None,
    target_size: int | str | None = None,
    recipe: RecipeLike | None = None,
    report: PathLike | None = None,
    method: str | None = None,
    split_gate_up: bool = False,
    calibration: Files = (),
    calibration_tokens: int | None = None,
    max_memory: int | str | None = None,
    text_only: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> Search:
    """Find the recipe with the least predicted KL within a target, and write it to `output`.

    The target is `target_bits`, `target_size`, or `fit`: a Mac's memory or `"here"`, with room for `context`
    tokens. With `max_read`, experts may stay on disk. `recipe` pins what it names. `method` is the rounding
    that `quantize` will use. Sensitivities are cached, so another target for the same model takes seconds.

        mlxq.search("HuggingFaceTB/SmolLM2-135M-Instruct", "smol.json", target_bits=4.5)
    """
    with shared_run(trust_remote_code) as cluster:
        if cluster.ranks.rank:
            return cast(Search, None)
        request = open_request(locals(), cluster)
        source, layout = request.source, request.layout
        target = cast(
            Target,
            read_target(
                source, layout, target_bits, target_size, fit, context, max_read, gpu_memory, required=True
            ),
        )
        output, report = (None if path is None else Path(path).expanduser() for path in (output, report))
        for path in filter(None, (output, report)):
            check_writable(path)
        searcher = Searcher(request, progress, split_gate_up)
        searcher.draft(target)  # refuses a target out of reach before the slow work
        plan = searcher.plan(target)
        found = Search(plan, searcher.recipe(plan, target), None, [], {}, searcher.fit(plan, target))
        if not searcher.unsearched(target):
            kl, neighbours = searcher.predicted_kl(plan), searcher.neighbours(plan, target)
            found = replace(found, predicted_kl=kl, neighbours=neighbours, harms=searcher.harms)
        if output is not None:
            write_file(output, dump_recipe(found.recipe))
        if report is not None:
            saliency = {path: harm_of(harms, Grid(_SALIENCY_BITS)) for path, harms in searcher.harms.items()}
            bits = target_bits or 8 * max(target.limit(plan), plan.nbytes) / layout.size
            write_file(
                report,
                json.dumps(saliency_report(plan, saliency, bits, source.location.name), indent=1) + "\n",
            )
        return found

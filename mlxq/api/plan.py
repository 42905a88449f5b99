"""What `quantize` would do to a model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlxq.api.arguments import open_request
from mlxq.arguments import Files, PathLike, RecipeLike
from mlxq.disk import write_file
from mlxq.progress import each_notice_once, notice
from mlxq.recipe import Plan, dump_recipe, folded_recipe, make_plan, read_recipe, recipe_header
from mlxq.searching.machine import Fit
from mlxq.searching.searcher import Searcher
from mlxq.searching.target import read_target
from mlxq.source.survey import dropped_notes, stock_notes
from mlxq.walk.estimate import Estimate, estimate

_GUESSED = "Each module's bits are a guess from shapes, until a search has measured the model."
_EVEN = (
    "The reads take every expert to be as likely as any other, which overstates them. "
    "Calibration and a search measure the routing."
)


@dataclass(frozen=True, repr=False)
class Forecast(Plan):
    """A plan, and what follows from it."""

    fit: Fit | None = None
    """The memory that the model takes on the machine that it is to fit."""
    guessed: bool = False
    """The grids meet the target, but a search has yet to choose them."""
    estimate: Estimate | None = None
    """What `quantize` would take on this machine."""

    def to_json(self) -> dict[str, Any]:
        figures = {
            "fit": self.fit and self.fit.to_json(),
            "estimate": self.estimate and self.estimate.to_json(),
        }
        return figures | {"guessed": self.guessed} | super().to_json()


@each_notice_once()
def plan(
    model: PathLike | None = None,
    recipe: RecipeLike | None = None,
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
    save: PathLike | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Forecast:
    """The grid of every module, the rule behind it, the exact size and the cost. Downloads no weights.

    The arguments are those of `quantize`. With a target, the grids are those of an earlier search if there
    was one, and else a guess of that size. `save` writes the plan as an mlxq recipe, whichever tool's format
    `recipe` is in.

        mlxq.plan("HuggingFaceTB/SmolLM2-135M-Instruct", "4bit").bits_per_weight
    """
    request = open_request(locals(), download=False)
    source, layout, rules, phases = request.source, request.layout, request.recipe, []
    if target := read_target(source, layout, target_bits, target_size, fit, context, max_read, gpu_memory):
        searcher = Searcher(request, reads_weights=False)
        guessed = not (searcher.unsearched(target) or searcher.is_measured())
        chosen = searcher.draft(target) if guessed else searcher.plan(target)
        # As a recipe, each row shows the rule that `save` would write for it.
        chosen = make_plan(rules := read_recipe(searcher.recipe(chosen, target)), layout)
        runs = target.fit(chosen, {}) if guessed else searcher.fit(chosen, target)
        is_even = runs and runs.read_per_token and (guessed or searcher.unsearched(target))
        notes = (*chosen.notes, *[_EVEN] * bool(is_even), *[_GUESSED] * guessed)
        result = Forecast(layout, chosen.rows, notes, runs, guessed)
        phases = searcher.costs(chosen) * guessed
    else:
        result = Forecast(**vars(make_plan(rules, layout)))
    rounding = request.method(request, result)
    cost = estimate(
        source, phases + rounding.costs(exact=False), request.max_memory, rounding.lighter(), result
    )
    result = replace(result, estimate=cost)
    for note in [*result.notes, *dropped_notes(source), *stock_notes(source), *filter(None, [cost.obstacle])]:
        notice(note)
    if save is not None:
        header = recipe_header(rules) if rules else {}
        if header.get("$model") != source.location.repo:
            header = {key: value for key, value in header.items() if key not in ("$model", "$revision")}
            header |= {"$model": source.location.repo} if source.location.repo else {}
        write_file(Path(save).expanduser(), dump_recipe(header | folded_recipe(result)))
    return result

"""What a recipe would do to a model."""

from pathlib import Path

from mlxq.checkpoint.survey import dropped_notes, survey
from mlxq.checkpoint.workspace import write_file
from mlxq.jobs.inputs import PathLike, RecipeLike, open_inputs
from mlxq.progress import notice
from mlxq.recipe import Plan, dump_recipe, folded_recipe, make_plan, recipe_header


def plan(
    model: PathLike | None = None,
    recipe: RecipeLike | None = None,
    *,
    save: PathLike | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Plan:
    """The grid of every module, the rule behind it and the exact size. Reads shapes, never weights.

    `save` writes the plan as an mlxq recipe, whichever tool's format `recipe` is in.

        mlxq.plan("HuggingFaceTB/SmolLM2-135M-Instruct", "4bit").bits_per_weight
    """
    source, rules = open_inputs(model, recipe, revision, trust_remote_code)
    result = make_plan(rules, survey(source))
    for note in [*result.notes, *dropped_notes(source)]:
        notice(note)
    if save is not None:
        header = recipe_header(rules) if rules else {}
        if header.get("$model") != source.location.repo:
            header = {key: value for key, value in header.items() if key not in ("$model", "$revision")}
            header |= {"$model": source.location.repo} if source.location.repo else {}
        write_file(Path(save), dump_recipe(header | folded_recipe(result)))
    return result

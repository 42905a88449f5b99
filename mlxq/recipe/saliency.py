"""A saliency report: bits for each tensor. Read as a recipe, and written from a plan."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from mlxq.errors import MlxqError
from mlxq.recipe import values
from mlxq.recipe.jsontext import place
from mlxq.recipe.pattern import check_key
from mlxq.recipe.plan import Plan
from mlxq.recipe.rules import AS_IS, Recipe, Rule, RuleSettings, read_settings
from mlxq.recipe.write import row_settings


def is_saliency(data: Mapping[str, Any]) -> bool:
    return isinstance(data.get("blocks"), list)


def read_saliency(data: Mapping[str, Any], name: str, source: str) -> Recipe:
    top = values.fields(data, source)
    shared = {
        ours: top[theirs]
        for ours, theirs in (("group_size", "block_cols"), ("symmetric", "symmetric"))
        if theirs in top
    }
    rules: dict[str, Rule] = {}
    for number, block in enumerate(top["blocks"], 1):
        given = values.fields(block, f"{source}: block {number}")
        where = place(source, block, "name")
        key = values.text(given.get("name"), f"{where}: the name of block {number}")
        check_key(key, where)
        if key in rules:
            raise MlxqError(
                f"{where}: {key!r} has a block already ({rules[key].place}). Keep one of the two."
            )
        what = f"{where}: {key!r}"
        if "bits" in given and values.integer(given["bits"], f"{what}: bits") >= AS_IS:
            settings = RuleSettings(AS_IS)
        else:
            settings = read_settings(shared | given, what)
        rules[key] = Rule(key, settings, kind="tensor", place=where)
    if not rules:
        raise MlxqError(f"{source} is a saliency report with no blocks. Use one that allocates bits.")
    model = top.get("model_name")
    hub_id = model if isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) else None
    return Recipe(name, tuple(rules.values()), "saliency", model=hub_id)


def majority(weighted: Iterable[tuple[int, float]]) -> int:
    """The value with the most weight behind it; the smaller of two that tie."""
    totals: Counter[int] = Counter()
    for value, weight in weighted:
        totals[value] += round(weight)
    return min(totals, key=lambda value: (-totals[value], value))


def saliency_report(
    plan: Plan, saliency: Mapping[str, float], target_bits: float, model_name: str
) -> dict[str, Any]:
    """The report of a settled plan, which reads back as a recipe to the same grids.

    `achieved_bits` counts every byte, scales and unquantized tensors too. A module that is not in `saliency`
    was not measured, and has 0.
    """
    blocks = []
    for row in plan.rows:
        settings = row_settings(row)
        blocks.append(
            {
                "name": f"{row.module.path}.weight",
                "saliency": float(saliency.get(row.module.path, 0.0)),
                "bits": row.grid.bits if row.grid else AS_IS,
                "params": row.module.size,
                **({"group_size": row.grid.group_size} if row.grid else {}),
                **{name: settings[name] for name in ("mode", "symmetric", "lossless") if settings.get(name)},
            }
        )
    affine = [
        (row.grid.group_size, row.module.size) for row in plan.rows if row.grid and row.grid.mode == "affine"
    ]
    return {
        "model_name": model_name,
        "output_format": "mlx",
        "target_bits": float(target_bits),
        "achieved_bits": plan.bits_per_weight,
        "majority_bits": majority(
            (row.grid.bits if row.grid else AS_IS, row.module.size) for row in plan.rows
        ),
        "symmetric": False,
        "quant_granularity": "block",
        "block_cols": majority(affine) if affine else 64,
        "blocks": blocks,
    }

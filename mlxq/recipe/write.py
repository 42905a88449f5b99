"""A plan as a recipe again, in full or folded, and as the rows of a table."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlxq.grid import FLOAT_MODES, Grid
from mlxq.recipe.fold import fold_groups, fold_paths, join_siblings, template
from mlxq.recipe.plan import Plan, Row
from mlxq.recipe.rules import AS_IS, Recipe


@dataclass(frozen=True)
class FoldedRow:
    """Modules that differ only in their indices and get the same from the same rule."""

    path: str
    count: int
    grid: Grid | None
    lossless: bool
    rule: str | None
    """Folded too, where each module has an exact key of its own."""
    nbytes: int
    size: int
    """The number of weights."""
    open_bits: bool = False
    open_group: bool = False


def folded_rows(plan: Plan) -> list[FoldedRow]:
    """The plan in a few rows, in the order in which the model first has each kind of module."""
    by_path = {row.module.path: row for row in plan.rows}
    kinds: dict[str, dict[object, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path, row in by_path.items():
        kinds[template(path)][row.outcome, row.rule and template(row.rule)].append(path)
    folded = []
    for groups in kinds.values():
        among = [path for paths in groups.values() for path in paths]
        for paths in groups.values():
            for key, members in fold_groups(paths, among).items():
                rows = [by_path[path] for path in members]
                rules = [row.rule for row in rows if row.rule]
                first = rows[0]
                folded.append(
                    FoldedRow(
                        key,
                        len(rows),
                        first.grid,
                        first.lossless,
                        ", ".join(fold_paths(rules, among)) or None,
                        sum(row.nbytes for row in rows),
                        sum(row.module.size for row in rows),
                        first.open_bits,
                        first.open_group,
                    )
                )
    return folded


def row_settings(row: Row) -> dict[str, Any]:
    """The settings that give this row again. Those that are still open are left out."""
    grid, stored = row.grid, row.module.stored
    if grid is None:
        return {"bits": AS_IS}
    settings: dict[str, Any] = {}
    if not row.open_bits:
        settings["bits"] = grid.bits
    if not row.open_group:
        settings["group_size"] = grid.group_size
    # Left out, the mode would follow the stored one.
    if grid.mode != "affine" or (stored and stored.mode in FLOAT_MODES):
        settings["mode"] = grid.mode
    if grid.symmetric:
        settings["symmetric"] = True
    return settings | {"lossless": row.lossless}


def resolved_recipe(plan: Plan) -> dict[str, Any]:
    """One exact path for each module that is quantized, or that was in the source and no longer is."""
    rules = {row.module.path: row_settings(row) for row in plan.rows if row.grid or row.module.stored}
    return rules or {"*": {"bits": AS_IS}}


def folded_recipe(plan: Plan) -> dict[str, Any]:
    """A short recipe that plans to the same grids: `*` for the commonest, and disjoint patterns."""
    groups: dict[tuple[str, str | None], list[Row]] = defaultdict(list)
    for row in plan.rows:
        settings = {name: value for name, value in row_settings(row).items() if value is not False}
        # `*` passes over routers, towers and MTP heads, so they keep keys of their own.
        spared = row.module.role if row.module.role == "router" or row.module.is_part else None
        if row.grid or row.module.stored or not row.module.is_part:
            groups[json.dumps(settings), spared].append(row)
    among = [row.module.path for row in plan.rows]
    commonest = max((group for group in groups if not group[1]), key=lambda g: len(groups[g]), default=None)
    recipe = {"*": json.loads(commonest[0])} if commonest else {}
    for (text, role), rows in groups.items():
        if (text, role) == commonest:
            continue
        if role and len(rows) == sum(row.module.role == role for row in plan.rows):
            keys = [f"@{role}"]
        else:
            keys = join_siblings(fold_paths((row.module.path for row in rows), among))
        recipe |= {key: json.loads(text) for key in keys}
    return recipe


def recipe_header(recipe: Recipe) -> dict[str, Any]:
    """The `$` keys of `recipe`, to put before the rules when it is written out."""
    names = ("description", "model", "revision", "method", "tuning", "distillation", "calibration")
    return {f"${name}": getattr(recipe, name) for name in names if getattr(recipe, name)}


def dump_recipe(recipe: Mapping[str, Any]) -> str:
    """JSON with one rule on each line, the `$` keys first. It is ASCII, so any locale can print it."""
    lines = [
        f"  {json.dumps(key)}: {json.dumps(recipe[key])}"
        for key in sorted(recipe, key=lambda key: not key.startswith("$"))
    ]
    return "{\n" + ",\n".join(lines) + "\n}\n"

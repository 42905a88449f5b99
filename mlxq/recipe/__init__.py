"""Recipes and plans. Plain data: nothing here imports mlx."""

from mlxq.recipe.allocate import allocate, parse_size
from mlxq.recipe.describe import describe_recipe
from mlxq.recipe.fold import fold_groups, fold_indices, fold_paths, name_paths
from mlxq.recipe.plan import Plan, Row, make_plan
from mlxq.recipe.read import bundled_recipes, read_recipe
from mlxq.recipe.rules import METHODS, Recipe
from mlxq.recipe.saliency import saliency_report
from mlxq.recipe.write import (
    FoldedRow,
    dump_recipe,
    folded_recipe,
    folded_rows,
    recipe_header,
    resolved_recipe,
)

__all__ = [
    "METHODS",
    "FoldedRow",
    "Plan",
    "Recipe",
    "Row",
    "allocate",
    "bundled_recipes",
    "describe_recipe",
    "dump_recipe",
    "fold_groups",
    "fold_indices",
    "fold_paths",
    "folded_recipe",
    "folded_rows",
    "make_plan",
    "name_paths",
    "parse_size",
    "read_recipe",
    "recipe_header",
    "resolved_recipe",
    "saliency_report",
]

"""A public function's arguments as a `Request`."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxq.arguments import RecipeLike
from mlxq.errors import MlxqError
from mlxq.grid import AFFINE_GROUPS, MLX_BITS
from mlxq.methods.protocol import Request, method_named
from mlxq.progress import notice
from mlxq.recipe import METHODS, Recipe, bundled_recipes, read_recipe
from mlxq.recipe.rules import AS_IS, DEFAULT_METHOD
from mlxq.source.checkpoint import Source
from mlxq.walk.budget import parse_memory
from mlxq.walk.cluster import Cluster
from mlxq.wording import argument


def _with_groups(recipe: Recipe, size: int) -> Recipe:
    """The recipe with groups of `size`, or the largest that fit, in each affine rule that names none."""
    if size not in AFFINE_GROUPS:
        raise MlxqError(
            f"{argument('group_size')} is {size}. Choose from {', '.join(map(str, AFFINE_GROUPS))}."
        )
    rules = [
        rule
        if rule.settings.group_size or rule.settings.bits == AS_IS
        else replace(rule, settings=replace(rule.settings, group_size=size, group_may_shrink=True))
        for rule in recipe.rules
    ]
    return replace(recipe, rules=tuple(rules))


def _choose_recipe(recipe: RecipeLike | None, bits: int | None, group_size: int | None) -> Recipe | None:
    """`bits` stands for the bundled recipe of that width. As in mlx-lm, a group size alone means 4 bits."""
    if recipe is not None and bits is not None:
        raise MlxqError(
            f"{argument('bits')} names a bundled recipe. Give it or {argument('recipe')}, not both."
        )
    if bits is not None and bits not in MLX_BITS:
        raise MlxqError(
            f"{argument('bits')} is {bits}. Choose from {', '.join(map(str, MLX_BITS))}, "
            f"or give {argument('target_bits')} for a size between them."
        )
    if recipe is None and (bits, group_size) == (None, None):
        return None
    rules = (
        replace(read_recipe(json.loads(bundled_recipes()[f"{int(bits or 4)}bit"])), model=None)
        if recipe is None
        else read_recipe(recipe)
    )
    return rules if group_size is None else _with_groups(rules, group_size)


def open_request(
    arguments: Mapping[str, Any], cluster: Cluster | None = None, download: bool = True
) -> Request:
    """The request of a public function, from its `locals()`. An argument that it lacks has its default.

    With no model, the recipe's own is opened.
    """
    given = arguments.get
    recipe = _choose_recipe(given("recipe"), given("bits"), given("group_size"))
    model, revision = given("model"), given("revision")
    if model is None:
        if not recipe or not recipe.model:
            raise MlxqError(
                "No model was given, and no recipe names one in $model. Give a folder or a Hub id."
            )
        model = recipe.model
        notice(f"No model was given, so the recipe's is used: {model}.")
    if recipe and recipe.model == os.fspath(model) and not Path(model).is_dir():
        revision = revision or recipe.revision
    has_target = any(given(name) is not None for name in ("target_bits", "target_size", "fit"))
    return Request(
        Source(model, revision, arguments["trust_remote_code"], given("text_only", False), download=download),
        recipe,
        method_named(choose_method(given("method"), recipe, "auto" if has_target else DEFAULT_METHOD)),
        given("calibration", ()),
        given("calibration_tokens"),
        given("distil_tokens"),
        given("train_routers", False),
        parse_memory(given("max_memory")),
        cluster or Cluster(),
    )


def choose_method(method: str | None, recipe: Recipe | None, default: str = DEFAULT_METHOD) -> str:
    method = method or (recipe.method if recipe else None) or default
    if method not in METHODS:
        raise MlxqError(f"There is no method {method!r}. Choose from {', '.join(METHODS)}.")
    return method

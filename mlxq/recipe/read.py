"""Find a recipe, and tell its dialect by its content."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxq.errors import MlxqError
from mlxq.recipe import values
from mlxq.recipe.autoround import is_autoround, read_autoround
from mlxq.recipe.jsontext import parse_json
from mlxq.recipe.mlxconfig import is_mlx_config, read_mlx_config
from mlxq.recipe.native import read_native
from mlxq.recipe.rules import Recipe
from mlxq.recipe.saliency import is_saliency, read_saliency
from mlxq.textfile import read_text
from mlxq.wording import argument

MAX_BYTES = 16_000_000


def bundled_recipes() -> dict[str, str]:
    """The text of each bundled recipe, by name."""
    here = Path(__file__).parent
    folder = here / "bundled" if (here / "bundled").is_dir() else here.parents[1] / "recipes"
    files = sorted(folder.glob("*.json"), key=lambda file: file.stem)
    return {file.stem: file.read_text("utf-8") for file in files if not file.stem.endswith(".schema")}


def read_recipe(recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe) -> Recipe:
    """Read a recipe of any dialect from a path, else from a bundled name, or from its parsed JSON.

    >>> read_recipe("2bit-moe").model
    'ibm-granite/granite-3.1-1b-a400m-instruct'
    """
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Mapping):
        return interpret(recipe, "recipe", "The recipe")
    return interpret(*load(recipe))


def load(recipe: str | os.PathLike[str]) -> tuple[Any, str, str]:
    """The parsed JSON, the recipe's name, and what messages call it."""
    source = os.fspath(recipe)
    path = os.path.expanduser(source)
    # An output folder is often named after its recipe, and must not hide it.
    if not os.path.exists(path) or os.path.isdir(path):
        bundled, name = bundled_recipes(), source.removesuffix(".json")
        if name in bundled:
            return parse_json(bundled[name], name), name, name
        if os.path.isdir(path):
            raise MlxqError(f"{source} is a folder, not a recipe. Name a file, such as its mlxq-recipe.json.")
        advice = values.suggest(os.path.basename(name), bundled)
        raise MlxqError(f"{source!r} is neither a file nor a bundled recipe. {advice}")
    return parse_json(read_text(path, MAX_BYTES), source), os.path.basename(path), source


def interpret(data: object, name: str, source: str) -> Recipe:
    if not isinstance(data, Mapping):
        raise MlxqError(f'{source} holds {values.show(data)}. A recipe is a JSON object such as {{"*": 4}}.')
    if strange := [key for key in data if not isinstance(key, str)]:
        raise MlxqError(f"{source} has the key {strange[0]!r}. Keys are text: a path, a pattern or a role.")
    if is_saliency(data):
        return read_saliency(data, name, source)
    if is_autoround(data):
        return read_autoround(data, name, source)
    if is_mlx_config(data):
        return read_mlx_config(data, name, source)
    if {"model_type", "architectures", "quant_method", "quantization_config"} & data.keys():
        raise MlxqError(
            f"{source} is a model's configuration with no MLX or AutoRound settings, so it is not a recipe. "
            "To keep a quantized checkpoint's grids, "
            f"give its folder as the model and leave {argument('recipe')} out."
        )
    return read_native(data, name, source)

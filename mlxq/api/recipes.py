"""The bundled recipes."""

from mlxq.recipe import bundled_recipes
from mlxq.wording import Summarized


def recipes() -> dict[str, str]:
    """The text of each bundled recipe, by name."""
    texts = bundled_recipes()
    return Summarized(texts, f"Recipes: {', '.join(texts)}")

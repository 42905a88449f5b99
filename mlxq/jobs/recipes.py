"""The bundled recipes."""

from mlxq.recipe import bundled_recipes


def recipes() -> dict[str, str]:
    """The text of each bundled recipe, by name."""
    return bundled_recipes()

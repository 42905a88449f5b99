"""The `quantization` block of an MLX config.json: repeat a published model's mix on another source."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mlxq.grid import FLOAT_MODES
from mlxq.recipe import values
from mlxq.recipe.jsontext import place
from mlxq.recipe.pattern import check_key
from mlxq.recipe.rules import AS_IS, Recipe, Rule, RuleSettings, read_settings

_FIELDS = ("bits", "group_size", "mode")


def quantization_of(data: Mapping[str, Any]) -> Mapping[str, Any] | None:
    for name in ("quantization", "quantization_config"):
        block = data.get(name)
        if isinstance(block, Mapping) and "quant_method" not in block and "bits" in block:
            return block
    return None


def is_mlx_config(data: Mapping[str, Any]) -> bool:
    return quantization_of(data) is not None


def read_mlx_config(data: Mapping[str, Any], name: str, source: str) -> Recipe:
    block = quantization_of(data)
    assert block is not None
    where = place(source, block, "bits")
    root = {field: block[field] for field in _FIELDS if block.get(field) is not None}
    # mlx-lm skips a width that the top-level group does not divide, so such a config is not at fault.
    default = replace(_settings(root, f"{where}: quantization"), group_may_shrink=True)
    rules = [Rule("*", default, place=where)]
    for key, entry in block.items():
        if key in _FIELDS or entry is None:
            continue
        where = place(source, block, key)
        check_key(key, where)
        what = f"{where}: {key!r}"
        if isinstance(entry, Mapping):
            given = values.fields(entry, what, _FIELDS)
            # As in mlx-lm, an entry stands alone: what it lacks comes from MLX, not from the root.
            floating = str(given.get("mode")).strip().lower() in FLOAT_MODES
            settings = _settings(given if floating else {"bits": 4} | given, what)
        else:
            settings = default if values.flag(entry, what) else RuleSettings(AS_IS)
        rules.append(Rule(key, settings, True, "tensor", where))
    note = f"A module with no entry in {name} takes its top-level setting, {default}."
    return Recipe(name, tuple(rules), "mlx-config", notes=(note,))


def _settings(given: Mapping[str, Any], what: str) -> RuleSettings:
    return read_settings({"mode": "affine", **given}, what)

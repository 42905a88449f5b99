"""What a recipe file holds and what is inconsistent in it, with no model at hand."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from mlxq.errors import MlxqError
from mlxq.recipe import values
from mlxq.recipe.autoround import config_of
from mlxq.recipe.fold import fold_indices, name_paths, template
from mlxq.recipe.pattern import is_exact
from mlxq.recipe.read import interpret, load
from mlxq.recipe.regexes import compile_key
from mlxq.recipe.rules import AS_IS, Recipe
from mlxq.recipe.saliency import majority
from mlxq.recipe.write import recipe_header

KINDS = {
    "mlxq": "mlxq recipe",
    "auto-round": "AutoRound config",
    "saliency": "saliency report",
    "mlx-config": "MLX config",
}


def describe_recipe(path: str | os.PathLike[str]) -> dict[str, Any]:
    """`kind`, `name`, `rules` (a count), `settings` (rules for each), the dialect's facts, and `findings`.

    A file that is not a readable recipe raises `MlxqError`.
    """
    data, name, source = load(path)
    recipe = interpret(data, name, source)
    facts: dict[str, Any] = {
        "kind": KINDS[recipe.dialect],
        "name": name,
        "rules": len(recipe.rules),
        "settings": dict(Counter(str(rule.settings) for rule in recipe.rules).most_common()),
        **{key[1:]: value for key, value in recipe_header(recipe).items()},
    }
    findings = []
    if recipe.dialect == "saliency":
        findings = _audit_saliency(data, recipe, facts) + _gaps(recipe)
    elif recipe.dialect == "auto-round":
        facts["scope"] = [rule.key or "every block" for rule in recipe.rules if rule.kind == "scope"]
        facts["packing_format"] = config_of(data).get("packing_format")
        findings = _audit_regexes(recipe)
    elif recipe.dialect == "mlx-config":
        mirror = data.get("quantization_config")
        if mirror is not None and data.get("quantization", mirror) != mirror:
            findings = ["quantization and quantization_config differ; mlxq reads quantization."]
    return facts | {"findings": findings}


def _audit_regexes(recipe: Recipe) -> list[str]:
    findings = []
    for rule in recipe.rules:
        if rule.kind == "regex" and not re.fullmatch(r"[\w.]+", rule.key):
            try:
                compile_key(rule)
            except MlxqError as error:
                findings.append(str(error))
    return findings


def _gaps(recipe: Recipe) -> list[str]:
    """A report lists every tensor, so a layer with no block at all has been lost."""
    layers: dict[str, set[int]] = defaultdict(set)
    for rule in recipe.rules:
        if is_exact(rule.key) and (match := re.match(r"(.*?\.)([0-9]{1,4})\.", rule.key)):
            layers[match[1]].add(int(match[2]))
    missing = {prefix: set(range(max(found))) - found for prefix, found in layers.items()}
    return [f"No block names {prefix}{fold_indices(lost)}." for prefix, lost in missing.items() if lost]


def _number(value: object) -> float | None:
    try:
        return values.number(value, "")
    except MlxqError:
        return None


def _audit_saliency(data: Mapping[str, Any], recipe: Recipe, facts: dict[str, Any]) -> list[str]:
    """Adds the report's facts to `facts`."""
    stated = {name: _number(data.get(name)) for name in ("target_bits", "achieved_bits", "majority_bits")}
    facts |= {name: value for name, value in stated.items() if value is not None}
    facts["norms"] = sum("norm" in rule.key for rule in recipe.rules)
    blocks = {rule.key: block for rule, block in zip(recipe.rules, data["blocks"], strict=True)}
    findings = []
    scores = {key: _number(block.get("saliency")) for key, block in blocks.items()}
    if unscored := [key for key, score in scores.items() if score is None]:
        findings.append(f"saliency is missing or not a finite number for {name_paths(unscored)}.")
    params = {key: _number(block.get("params")) or 0 for key, block in blocks.items()}
    if uncounted := [key for key, count in params.items() if count < 1]:
        return [*findings, f"params is missing or not positive for {name_paths(uncounted)}."]

    total = facts["params"] = round(sum(params.values()))
    widths = [(rule.settings.bits or AS_IS, params[rule.key]) for rule in recipe.rules]
    mean = facts["mean_bits"] = sum(bits * count for bits, count in widths) / total
    # Writers differ on whether scales count, so only a figure below the codes alone is wrong for certain.
    if stated["achieved_bits"] is not None and stated["achieved_bits"] < mean - 0.01:
        findings.append(f"achieved_bits is {stated['achieved_bits']:g}, but the blocks average {mean:.3f}.")
    if stated["majority_bits"] not in (None, commonest := majority(widths)):
        findings.append(f"majority_bits is {stated['majority_bits']:g}, but most weights have {commonest}.")
    return findings + _undercount(params, str(data.get("model_name")))


def _undercount(params: Mapping[str, float], model_name: str) -> list[str]:
    """A report has no shapes, but a norm's count is the model's width, and most names state a size."""
    total = sum(params.values())
    named = re.search(r"(?<![\w.])([0-9]{1,4}(?:\.[0-9]+)?)b(?![a-z0-9])", model_name.lower())
    if named and float(named[1]) * 1e9 > 2 * total:
        return [
            f"params add up to {total:,.0f}, about 1/{float(named[1]) * 1e9 / total:.0f} of the "
            f"{named[1]}B weights that the model's name gives."
        ]
    by_kind = {template(key).removesuffix(".weight").rpartition(".")[2]: n for key, n in params.items()}
    width, output = by_kind.get("input_layernorm"), by_kind.get("o_proj")
    # Heads are seldom more than twice as wide as the model, so o_proj holds about width ** 2 weights.
    if width and output and output / width >= 8 * width:
        return [
            f"params look too small: o_proj has {output:,.0f} beside norms of {width:,.0f}, "
            f"as if every count had been divided by {output / width / width:.0f}."
        ]
    return []

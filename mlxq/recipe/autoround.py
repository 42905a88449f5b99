"""Intel AutoRound's `quantization_config`, alone or inside a config.json."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mlxq.errors import MlxqError
from mlxq.grid import AFFINE_GROUPS
from mlxq.recipe import values
from mlxq.recipe.jsontext import place
from mlxq.recipe.pattern import MAX_KEY, check_key
from mlxq.recipe.rules import AS_IS, Recipe, Rule, RuleSettings, read_settings, read_tuning

_DEFAULTS = {"group_size": 128, "sym": True, "data_type": "int"}
_FLOAT_TYPES = ("float", "fp", "fp16", "bf16", "float16", "bfloat16", "float32")


def config_of(data: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = data.get("quantization_config")
    return inner if isinstance(inner, Mapping) else data


def is_autoround(data: Mapping[str, Any]) -> bool:
    config = config_of(data)
    # Its GPTQ and AWQ exports name those methods, and keep only the version as a mark.
    marks = {"autoround_version", "extra_config", "block_name_to_quantize"}
    method = config.get("quant_method")
    named = isinstance(method, str) and "autoround" in method.lower().replace("-", "").replace("_", "")
    return named or bool(marks & config.keys())


def read_autoround(data: Mapping[str, Any], name: str, source: str) -> Recipe:
    config = config_of(data)
    top = _DEFAULTS | values.fields(config, source)
    notes: dict[str, None] = {}
    default = _settings(top, source, notes)
    where = place(source, config, "block_name_to_quantize")
    rules = [
        Rule(prefix, default, True, "scope", where)
        for prefix in _prefixes(top.get("block_name_to_quantize", []), where) or [""]
    ]
    extra = top.get("extra_config", {})
    for key, entry in values.fields(extra, f"{source}: extra_config").items():
        where = place(source, extra, key)
        if not 0 < len(key) <= MAX_KEY:
            check_key(key, where)
        given = top | values.fields(entry, f"{where}: {key!r}")
        rules.append(Rule(key, _settings(given, f"{where}: {key!r}", notes), True, "regex", where))

    tuning = read_tuning(top, source)
    # AutoRound with no iterations is plain rounding.
    method = "rtn" if tuning.get("iters") == 0 else "tuned" if tuning else None
    tuning = tuning if method == "tuned" else {}
    return Recipe(name, tuple(rules), "auto-round", method=method, tuning=tuning, notes=tuple(notes))


def _prefixes(given: object, where: str) -> list[str]:
    if isinstance(given, list):
        return [prefix for item in given for prefix in _prefixes(item, where)]
    words = values.text(given, f"{where}: block_name_to_quantize").split(",")
    prefixes = [prefix for word in words if (prefix := word.strip(" ."))]
    for prefix in prefixes:
        check_key(prefix, where)
    return prefixes


def _settings(given: Mapping[str, Any], what: str, notes: dict[str, None]) -> RuleSettings:
    if "bits" not in given:
        raise MlxqError(f'{what} has no bits. Add them, as in "bits": 4.')
    bits = values.integer(given["bits"], f"{what}: bits")
    kind = values.text(given["data_type"], f"{what}: data_type").lower()
    if bits >= AS_IS or kind in _FLOAT_TYPES:
        return RuleSettings(AS_IS)
    if values.integer(given.get("act_bits", AS_IS), f"{what}: act_bits") < AS_IS:
        notes["The config quantizes activations too (act_bits); mlxq quantizes only weights."] = None
    if kind.startswith(("mx_fp", "nv_fp")):
        return read_settings({"mode": f"{kind[:2]}fp{bits}"}, what)
    if kind not in ("int", "int_sym", "int_asym"):
        raise MlxqError(
            f"{what}: MLX has no format for the data_type {kind!r}. Use int, mx_fp, nv_fp or float."
        )

    group = values.integer(given["group_size"], f"{what}: group_size")
    largest = max(AFFINE_GROUPS)
    if group in (-1, 0) or group > largest:
        notes[f"MLX has no group_size of {group}, so groups of {largest} stand in for it."] = None
        group = largest
    symmetric = values.flag(given["sym"], f"{what}: sym")
    settings = read_settings({"bits": bits, "group_size": group, "symmetric": symmetric}, what)
    return replace(settings, mode="affine", group_may_shrink=True)

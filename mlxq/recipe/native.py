"""mlxq's own dialect: a flat object from keys to settings."""

from collections.abc import Mapping
from typing import Any

from mlxq.errors import MlxqError
from mlxq.layout import ROLES
from mlxq.recipe import values
from mlxq.recipe.jsontext import place
from mlxq.recipe.pattern import alternatives, check_key, is_exact, role_parts
from mlxq.recipe.rules import METHODS, TUNING, UNTIED_HEAD, Recipe, Rule, read_settings, read_tuning

MAX_PATTERNS = 20_000
"""With braces multiplied out. Exact paths are cheap, and only the size of the file limits them."""
FIELDS = ("bits", "group_size", "max_group_size", "mode", "symmetric", "lossless", "optional")
HEADER = (
    "$schema",
    "$description",
    "$model",
    "$revision",
    "$method",
    "$tuning",
    "$distillation",
    "$calibration",
)
_TABLES = {"$calibration": ("tokens", "text", "sha256", "images"), "$distillation": ("tokens", "routers")}


def read_native(data: Mapping[str, Any], name: str, source: str) -> Recipe:
    header: dict[str, Any] = {}
    rules = []
    patterns = 0
    for key, value in data.items():
        where = place(source, data, key)
        if not key.startswith("$"):
            rules.append(_rule(key, value, where))
            patterns += 0 if is_exact(key) else len(alternatives(key))
            if patterns > MAX_PATTERNS:
                raise MlxqError(f"{where}: more than {MAX_PATTERNS:,} patterns. Use fewer, wider ones.")
        elif key not in HEADER:
            raise MlxqError(f"{where}: unknown key {key!r}. {values.suggest(key, HEADER)}")
        elif value is not None and key != "$schema":
            header[key[1:]] = _header_value(key, value, f"{where}: {key}")
    if not rules:
        raise MlxqError(f'{source} has no rules. Add one, such as "*": {{"bits": 4}}.')
    return Recipe(name, tuple(sorted(rules, key=lambda rule: rule.key)), **header)


def _rule(key: str, value: object, where: str) -> Rule:
    if key in FIELDS:
        raise MlxqError(
            f'{where}: {key!r} is a setting, not a module. Put it in a rule: "*": {{"{key}": ...}}.'
        )
    if f"${key}" in HEADER and not isinstance(value, Mapping | int):
        raise MlxqError(f"{where}: {key!r} is not a rule. Did you mean '${key}'?")
    if key.startswith("@"):
        role, layers, name = role_parts(key)
        values.choice(f"@{role}", [f"@{role}" for role in (*ROLES, UNTIED_HEAD)], f"{where}: the role")
        for part in (layers or None, name):
            if part is not None:
                check_key(part, where)
    else:
        check_key(key, where)
    what = f"{where}: {key!r}"
    is_word = isinstance(value, str) and not value.strip()[:1].isdigit()
    if isinstance(value, bool | list) or value is None or is_word:
        raise MlxqError(
            f'{what} is {values.show(value)}. Give a number of bits (16 leaves it as it is) or {{"bits": 4}}.'
        )
    given = values.fields(value, what, FIELDS) if isinstance(value, Mapping) else {"bits": value}
    optional = values.flag(given.get("optional", False), f"{what}: optional")
    return Rule(key, read_settings(given, what), optional, place=where)


def _header_value(key: str, value: object, what: str) -> Any:
    if key == "$method":
        return values.choice(value, METHODS, what)
    if key == "$tuning":
        return read_tuning(values.fields(value, what, TUNING), what)
    if key not in _TABLES:
        return values.text(value, what) or None
    given = values.fields(value, what, _TABLES[key])
    if "routers" in given:
        given["routers"] = values.flag(given["routers"], f"{what}: routers")
    for count in sorted(given.keys() & {"tokens", "images"}):
        given[count] = values.integer(given[count], f"{what}: {count}")
        if given[count] < 1:
            raise MlxqError(f"{what}: {count} is {given[count]}. Give a positive number.")
    if "text" in given:
        given["text"] = values.choice(given["text"], ("bundled", "self", "files"), f"{what}: text")
    if "sha256" in given:
        given["sha256"] = values.text(given["sha256"], f"{what}: sha256").lower()
    return given

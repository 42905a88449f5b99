"""Typed values from a recipe's fields, however they were spelled: `4`, `4.0`, `"4"`, `"True"`."""

import difflib
import math
import numbers
import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from mlxq.errors import MlxqError

_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x1f\x7f-\x9f]")
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def show(value: object) -> str:
    """A value for a message, cut short if it is long."""
    return "null" if value is None else reprlib.repr(dict(value) if isinstance(value, Mapping) else value)


def suggest(word: str, valid: Collection[str]) -> str:
    """The remedy for a word that is not one of `valid`."""
    by_lower = {name.lower(): name for name in valid}
    near = difflib.get_close_matches(word.lower()[:100], by_lower, n=1, cutoff=0.6)
    return (f"Did you mean {by_lower[near[0]]!r}? " if near else "") + f"Choose from {', '.join(valid)}."


def number(value: object, what: str) -> float:
    """`what` is the place and name of the field, here and below."""
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        try:
            if math.isfinite(parsed := float(value)):
                return parsed
        except (ValueError, OverflowError):
            pass
    raise MlxqError(f"{what} is {show(value)}. Give a number.")


def integer(value: object, what: str) -> int:
    parsed = number(value, what)
    if not parsed.is_integer():
        raise MlxqError(f"{what} is {show(value)}. Give a whole number.")
    return int(parsed)


def flag(value: object, what: str) -> bool:
    if isinstance(value, int | str) and (word := str(value).strip().lower()) in _FLAGS:
        return _FLAGS[word]
    raise MlxqError(f"{what} is {show(value)}. Give true or false.")


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise MlxqError(f"{what} is {show(value)}. Give text in quotes.")
    # Descriptions and names reach terminals and model cards, where control codes would act.
    return " ".join(_CONTROL.sub(" ", value).split())


def choice(value: object, valid: Collection[str], what: str) -> str:
    word = text(value, what).lower()
    if word not in valid:
        raise MlxqError(f"{what} is {show(value)}. {suggest(word, valid)}")
    return word


def fields(value: object, what: str, valid: Collection[str] | None = None) -> dict[str, Any]:
    """An object's fields without its nulls. If `valid` is given, any other field is an error."""
    if not isinstance(value, Mapping):
        raise MlxqError(f"{what} is {show(value)}. Give an object in braces.")
    for name in value:
        if valid is not None and name not in valid:
            raise MlxqError(f"{what} has an unknown field {name!r}. {suggest(str(name), valid)}")
    return {name: item for name, item in value.items() if item is not None}

"""Search a regex that came from a file, in bounded time and memory."""

import math
import re
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import regex

from mlxq.errors import MlxqError
from mlxq.recipe.names import checkpoint_names
from mlxq.recipe.rules import Rule

MAX_SEARCH_SECONDS = 1.0
MAX_REPEATS = 10_000

_names_of = lru_cache(maxsize=1 << 14)(checkpoint_names)


def compile_key(rule: Rule) -> Any:
    # Compiling has no timeout, and writes counted repeats out in full. Verbose mode could hide a count.
    counts = re.findall(r"\{([0-9]+)", rule.key)
    if math.prod(int(count) + 1 for count in counts) > MAX_REPEATS or re.search(r"\(\?\w*x", rule.key):
        raise MlxqError(
            f"{rule.place}: the regex {rule.key!r} has huge repeat counts or the verbose flag. Simplify it."
        )
    try:
        return regex.compile(rule.key)
    except Exception as error:  # Its parser fails on odd input with more than regex.error.
        raise MlxqError(
            f"{rule.place}: {rule.key!r} is neither a module's name nor a valid regex ({error}). Fix it."
        ) from None


def search_modules(rule: Rule, paths: Mapping[int, str], deadline: float) -> list[int]:
    """The modules of `paths` in whose names the rule's key is found. Raises `TimeoutError` if it is slow."""
    # Most keys that get here are plain names from another model, and one of their words rules them out.
    words = rule.key.split(".") if re.fullmatch(r"[\w.]+", rule.key) else []
    needed = max(words, key=len, default="")
    names = [(at, name) for at, path in paths.items() for name in _names_of(path) if needed in name]
    if words and not names:
        return []
    compiled = compile_key(rule)
    found: dict[int, None] = {}
    for at, name in names:
        if time.thread_time() > deadline:
            raise TimeoutError
        if at not in found and compiled.search(name, timeout=MAX_SEARCH_SECONDS):
            found[at] = None
    return list(found)

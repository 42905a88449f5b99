"""The pattern language of keys: `N`, `[0-3,7,-1]`, `[80%-100%]`, `*` and `{q,k}`.

Patterns are not turned into regexes. They are matched by carrying forward the set of positions reached so
far, which never backtracks.
"""

import re
from collections.abc import Iterable, Mapping

from mlxq.errors import MlxqError

MAX_KEY = 1000
MAX_ALTERNATIVES = 256

Ranges = tuple[tuple[float, float], ...]
"""Inclusive ranges of indices. A negative index counts from the end, and floats are shares of the length."""
Token = str | Ranges

_SPECIAL = re.compile(r"(\*+|\[[^\[\]]*\]|(?<!\w)N(?!\w))")
_RANGE = re.compile(r"\s*(-?[0-9]{1,9})\s*(?:[-–]\s*(-?[0-9]{1,9})\s*)?")
_SHARES = re.compile(r"\s*([0-9]{1,3})\s*%?\s*[-–]\s*([0-9]{1,3})\s*%\s*")
_ROLE = re.compile(r"@([^.\[]*)(\[[^\[\]]*\])?(?:\.(.*))?", re.DOTALL)
_BRACES = re.compile(r"\{([^{}]*)\}")
_DIGITS = re.compile(r"(?<![0-9])[0-9]+")


def is_exact(key: str) -> bool:
    return not key.startswith("@") and "{" not in key and not _SPECIAL.search(key)


def check_key(key: str, where: str) -> None:
    """Refuse a malformed key as soon as it is read."""
    if not 0 < len(key) <= MAX_KEY:
        raise MlxqError(f"{where}: a key has {len(key):,} characters. Give it from 1 to {MAX_KEY:,}.")
    try:
        for alternative in alternatives(key):
            tokens(alternative)
    except ValueError as error:
        raise MlxqError(f"{where}: {key!r} {error}") from None


def alternatives(key: str) -> list[str]:
    """`key` with its braces multiplied out."""
    found = [key]
    while any(_BRACES.search(text) for text in found):
        expanded: dict[str, None] = {}
        for text in found:
            if match := _BRACES.search(text):
                # A comma between square brackets belongs to the indices.
                for word in re.split(r",(?![^\[\]]*\])", match[1]):
                    expanded[text[: match.start()] + word.strip() + text[match.end() :]] = None
            else:
                expanded[text] = None
            if len(expanded) > MAX_ALTERNATIVES:
                raise ValueError(f"has more than {MAX_ALTERNATIVES} alternatives. Split it, or use * or N.")
        found = list(expanded)
    return found


def tokens(pattern: str) -> list[Token]:
    """The parts of a pattern that has no braces."""
    parts: list[Token] = []
    for position, part in enumerate(_SPECIAL.split(pattern)):
        if position % 2:
            parts.append("*" if part[0] == "*" else index_ranges(part))
        elif stray := re.search(r"[\[\]{}]", part):
            raise ValueError(f"has a {stray[0]} with no partner. Add or remove a bracket.")
        elif part:
            parts.append(part)
    return parts


def index_ranges(text: str) -> Ranges:
    """The indices of `N`, `7`, `[0-3,7,-1]` or `[80%-100%]`."""
    if text == "N":
        return ((0, -1),)
    ranges: list[tuple[float, float]] = []
    for item in text.strip("[], ").split(","):
        if (shares := _SHARES.fullmatch(item)) and int(shares[1]) < int(shares[2]) <= 100:
            ranges.append((int(shares[1]) / 100, int(shares[2]) / 100))
            continue
        match = _RANGE.fullmatch(item)
        if not match:
            raise ValueError(f"has {item!r} among its indices. Write them like [0-3,7,-1] or [80%-100%].")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last and (first < 0) == (last < 0):
            raise ValueError(f"has the backward range {item.strip()}. Write {last}-{first}.")
        ranges.append((first, last))
    return tuple(ranges)


def in_ranges(index: int, ranges: Ranges, length: int) -> bool:
    """A share holds the indices whose middle lies in it."""
    return any(
        a <= (index + 0.5) / length < b
        if isinstance(a, float)
        else a + length * (a < 0) <= index <= b + length * (b < 0)
        for a, b in ranges
    )


def role_parts(key: str) -> tuple[str, str, str | None]:
    """The role, the layers and the name of a key like `@experts[0-3].down_proj`."""
    match = _ROLE.fullmatch(key)
    return (match[1].lower(), match[2] or "", match[3]) if match else (key[1:], "", None)


def list_lengths(names: Iterable[str]) -> dict[str, int]:
    """For each text that comes before an index, such as `model.layers.`, one more than the highest index."""
    lengths: dict[str, int] = {}
    for name in names:
        for match in _DIGITS.finditer(name):
            prefix = name[: match.start()]
            lengths[prefix] = max(lengths.get(prefix, 0), int(match[0]) + 1)
    return lengths


def in_layers(path: str, layers: str, lengths: Mapping[str, int]) -> bool:
    """Whether the first index of a path is among `layers`."""
    index = re.search(r"(?<=\.)[0-9]+(?=\.)", path)
    return bool(index and in_ranges(int(index[0]), index_ranges(layers), lengths[path[: index.start()]]))


def matches(parts: list[Token], name: str, lengths: Mapping[str, int]) -> bool:
    reached: Iterable[int] = (0,)
    for part in parts:
        if part == "*":
            reached = range(min(reached), len(name) + 1)
        elif isinstance(part, str):
            reached = [at + len(part) for at in reached if name.startswith(part, at)]
        else:
            reached = [
                digits.end()
                for at in reached
                if (digits := _DIGITS.match(name, at)) and in_ranges(int(digits[0]), part, lengths[name[:at]])
            ]
        if not reached:
            return False
    return len(name) in reached

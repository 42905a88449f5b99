"""What differs between Python and the command line: the names in a message, and how a result prints."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_COMMANDS = {"evaluate": "eval"}
"""The commands whose name is not their function's."""

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

# Not a ContextVar: the server's threads would not see it.
_on_command_line = False


@contextmanager
def command_line() -> Iterator[None]:
    """Within this, messages name flags and commands."""
    global _on_command_line
    before, _on_command_line = _on_command_line, True
    try:
        yield
    finally:
        _on_command_line = before


def argument(name: str, value: str | float | bool | None = None) -> str:
    """The keyword argument `name`, perhaps with a value, as the user would type it.

    argument("max_tokens")     # `max_tokens`    or  --max-tokens
    argument("method", "rtn")  # method="rtn"    or  --method rtn
    argument("force", True)    # force=True      or  --force
    """
    if _on_command_line:
        flag = f"--{name.replace('_', '-')}"
        return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"
    if value is None:
        return f"`{name}`"
    return f"{name}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value}"


def command(function: str, **arguments: str | float | bool) -> str:
    """A public function of mlxq, as the user would call it.

    command("evaluate", save=True)  # `mlxq.evaluate(..., save=True)`  or  `mlxq eval --save`
    """
    given = [argument(name, value) for name, value in arguments.items()]
    if _on_command_line:
        return f"`{' '.join(['mlxq', _COMMANDS.get(function, function), *given])}`"
    return f"`mlxq.{function}({', '.join(['...', *given])})`" if given else f"`mlxq.{function}`"


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a name from a file cannot steer a terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def size_text(nbytes: float) -> str:
    unit, name = next((u, n) for u, n in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if nbytes >= u or n == "kB")
    return f"{nbytes / unit:.2f} {name}"


class Summarized(dict[str, Any]):
    """A large result, which a notebook shows as one line. `print` and `dict(result)` show all of it."""

    def __init__(self, fields: Mapping[str, Any] | Iterable[tuple[str, Any]], summary: str = "") -> None:
        super().__init__(fields)
        self._summary = summary

    def __repr__(self) -> str:
        return f"<{self._summary}>" if self._summary else str(self)

    def __str__(self) -> str:
        return super().__repr__()


def summary(error: BaseException, limit: int = 300) -> str:
    """Another library's error on one line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."

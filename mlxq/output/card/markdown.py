"""Markdown in which a name or a description, whatever it holds, stays text."""

import re
from collections.abc import Sequence


def _one_line(value: object) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in str(value)).split())


def text(value: object) -> str:
    """For the middle of a line: no markup, HTML, mathematics or automatic link."""
    return re.sub(r"[\\`*_\[\]<>&#~$@]|:(?=\S)|(?<=www)\.", lambda match: f"\\{match[0]}", _one_line(value))


def code(value: object) -> str:
    line = _one_line(value)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line or not line else f"`{line}`"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def python(*lines: str) -> str:
    return "\n".join(["```python", *lines, "```"])


def shell(*commands: str) -> str:
    return "\n".join(["```sh", *commands, "```"])

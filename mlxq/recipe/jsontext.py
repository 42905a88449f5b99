"""JSON as people type it, with the line of every key.

The standard parser takes no comments or trailing commas, and keeps the last of two equal keys in silence.
"""

import json
import re
from typing import Any, NoReturn

from mlxq.errors import MlxqError

MAX_DEPTH = 32

# Spaces, comments, and the fence that comes along with a recipe copied from Markdown.
_GAP = re.compile(r"(?:[\s\ufeff\u200b]++|(?://|#|```)[^\n]*+|/\*.*?\*/)*+", re.DOTALL)
_STRING = re.compile(r""""(?:[^"\\\n]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+'""")
_WORD = re.compile(r"[\w$@.+-]+")
_NUMBER = re.compile(r"[+-]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[+-]?[0-9]++)?|infinity|nan)")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


class Object(dict[str, Any]):
    """A JSON object that knows the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}


def place(source: str, parent: object, key: str) -> str:
    """Where `key` of `parent` stands, for a message."""
    line = parent.lines.get(key) if isinstance(parent, Object) else None
    return f"{source}, line {line}" if line else source


def parse_json(text: str, source: str) -> Any:
    """The value in `text`. `source` names the file in messages."""
    parser = _Parser(text, source)
    if not parser.peek():
        raise MlxqError(f'{source} is empty. A recipe is a JSON object such as {{"*": 4}}.')
    value = parser.value(0)
    if parser.peek():
        parser.expected("the end of the file")
    return value


class _Parser:
    def __init__(self, text: str, source: str) -> None:
        self.text, self.source = text, source
        self.at = 0
        self.line = 1

    def peek(self) -> str:
        """The next character after spaces and comments, or "" at the end."""
        if gap := _GAP.match(self.text, self.at):
            self.line += gap[0].count("\n")
            self.at = gap.end()
        return self.text[self.at : self.at + 1]

    def take(self, char: str) -> bool:
        found = self.peek() == char
        self.at += found
        return found

    def fail(self, message: str) -> NoReturn:
        column = self.at - self.text.rfind("\n", 0, self.at)
        raise MlxqError(f"{self.source}, line {self.line}, column {column}: {message}")

    def expected(self, what: str) -> NoReturn:
        found = self.text[self.at : self.at + 24].split("\n")[0]
        if not found:
            self.fail(f"the file ends where {what} should be. Close its brackets, or fetch it again.")
        if found[0] in "“”„‘’":
            self.fail(f'{found[0]} is a typographic quote. Use plain quotes (").')
        if found.startswith("/*"):
            self.fail("this comment never ends. Close it with */.")
        self.fail(f"expected {what}, found {found!r}. Fix the JSON here.")

    def value(self, depth: int) -> Any:
        char = self.peek()
        if char in ("{", "["):
            if depth >= MAX_DEPTH:
                self.fail(f"nested more than {MAX_DEPTH} levels deep. A recipe is a flat object of rules.")
            self.at += 1
            return self.members(depth + 1) if char == "{" else self.items(depth + 1)
        if char in ('"', "'"):
            return self.string()
        match = _WORD.match(self.text, self.at)
        word = match[0].lower() if match else ""
        if word not in _CONSTANTS and (len(word) > 400 or not _NUMBER.fullmatch(word)):
            self.expected("a value (text needs quotes)")
        self.at += len(word)
        if word in _CONSTANTS:
            return _CONSTANTS[word]
        return int(word) if word.lstrip("+-").isdigit() else float(word)

    def string(self) -> str:
        match = _STRING.match(self.text, self.at)
        if not match:
            self.fail("this text has no closing quote on its line. Add one.")
        body = match[0][1:-1]
        if "\\" in body:
            # Spell single-quoted text as JSON, so that the standard parser reads its escapes.
            body = re.sub(r'\\.|"', lambda m: {"\\'": "'", '"': '\\"'}.get(m[0], m[0]), body)
            try:
                body = json.loads(f'"{body}"', strict=False).encode("utf-8", "replace").decode()
            except ValueError:
                self.fail("this text has a backslash that JSON does not allow. Write it as \\\\.")
        self.at = match.end()
        return body

    def key(self) -> str:
        if self.peek() in ('"', "'"):
            return self.string()
        match = _WORD.match(self.text, self.at)
        if not match:
            self.expected("a key in quotes")
        self.at = match.end()
        return match[0]

    def members(self, depth: int) -> Object:
        found = Object()
        while not self.take("}"):
            key = self.key().strip()
            if key in found:
                raise MlxqError(
                    f"{self.source}, line {self.line}: the key {key!r} is repeated; "
                    f"it first stands on line {found.lines[key]}. Keep one of the two."
                )
            found.lines[key] = self.line
            if not self.take(":"):
                self.expected("':'")
            found[key] = self.value(depth)
            if not self.take(",") and self.peek() != "}":
                self.expected("',' or '}'")
        return found

    def items(self, depth: int) -> list[Any]:
        found = []
        while not self.take("]"):
            found.append(self.value(depth))
            if not self.take(",") and self.peek() != "]":
                self.expected("',' or ']'")
        return found

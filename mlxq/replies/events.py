"""What a reply is made of, in the order that the model writes it."""

import secrets
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Text:
    """A piece of the answer."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """A piece of what the model writes for itself before it answers."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: secrets.token_hex(5)[:9])
    """Mistral's templates take only ids of nine letters and digits."""


@dataclass(frozen=True)
class Scored:
    """A token of the answer, and the likeliest ones in its place, each with its log-probability."""

    token: tuple[int, float]
    likeliest: list[tuple[int, float]]


@dataclass(frozen=True)
class End:
    reason: Literal["stop", "length", "tool_calls"]


Content = Text | Reasoning | ToolCall
Event = Content | Scored | End

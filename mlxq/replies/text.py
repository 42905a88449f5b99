"""Tokens as text, piece by piece. Joined, the pieces do not depend on where the tokens divide the text."""

import re
from collections.abc import Collection
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Detokenizer:
    """Its pieces join into exactly what the tokenizer decodes from all the tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._before: list[int] = []
        """The tokens of the last piece. A token's text may depend on whether any comes before it."""
        self._waiting: list[int] = []

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def rest(self) -> str:
        """The text of the tokens that have given none yet."""
        return self._decode(self._before + self._waiting)[len(self._decode(self._before)) :]

    def add(self, token: int) -> str:
        self._waiting.append(token)
        # SentencePiece decodes a run of byte tokens as a whole, so one more may change them all.
        if _BYTE_TOKEN.fullmatch(self._tokenizer.convert_ids_to_tokens(token) or "<0x00>"):
            return ""
        if not (piece := self.rest()) or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._before, self._waiting = self._waiting, []
        return piece


def first_mark(text: str, marks: Collection[str], is_final: bool) -> tuple[int, str | None]:
    """The place of the first of `marks` in `text`, and that mark; of two at one place, the longer.

    With None, no mark starts before that place, whatever text follows.
    """
    found = ((text.find(mark), -len(mark), mark) for mark in marks if mark in text)
    place, _, mark = min(found, default=(len(text), 0, None))
    earliest = max(0, len(text) - max(map(len, marks), default=0))
    for start in () if is_final else range(earliest, min(place + 1, len(text))):
        if any(len(other) > len(text) - start and other.startswith(text[start:]) for other in marks):
            return start, None
    return place, mark


class StopFilter:
    """Passes on the text before the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Collection[str]) -> None:
        self._stops, self._held, self.has_stopped = stops, "", False

    def add(self, text: str, is_final: bool = False) -> str:
        text = self._held + text
        place, stop = first_mark(text, self._stops, is_final)
        self._held, self.has_stopped = text[place:], stop is not None
        return text[:place]

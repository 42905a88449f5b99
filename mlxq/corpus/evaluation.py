"""Held-out text to the windows that a model is scored on."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlxq.corpus.chat import opening_tokens
from mlxq.corpus.documents import read_documents
from mlxq.corpus.tokens import EVALUATION_FILE, as_text
from mlxq.errors import MlxqError
from mlxq.progress import notice
from mlxq.wording import argument

Name = str | os.PathLike[str]

_WHOLE_CHARACTERS = 2_000_000
"""A tokenizer takes some hundred bytes of memory a character, so a longer text is tokenized in parts."""

_TOKEN_CHARACTERS = 16
"""More than a token of ordinary text has."""


def text_name(names: Sequence[Name]) -> str:
    """The text's name for a card: a data set's id, or a file's name without its folder."""
    shown = (Path(p).resolve().name if os.path.exists(p := os.path.expanduser(n)) else p for n in names)
    return ", ".join(shown) or "bundled"


def _spread(text: str, tokenizer: Any, count: int, length: int) -> list[list[int]]:
    """At most `count` runs of `length` tokens, spread evenly; or all the tokens, if they are fewer."""
    stretch = length * _TOKEN_CHARACTERS
    if len(text) > max(_WHOLE_CHARACTERS, count * stretch):
        parts = (text[at : at + stretch] for at in np.linspace(0, len(text) - stretch, count).astype(int))
        runs = [tokenizer.encode(part, add_special_tokens=False)[:length] for part in parts]
        if all(len(run) == length for run in runs):
            return runs
    ids = tokenizer.encode(text, add_special_tokens=False)
    whole = max(1, len(ids) // length)
    return [ids[at : at + length] for at in np.linspace(0, whole - 1, min(whole, count)).astype(int) * length]


def held_out_windows(
    names: Sequence[Name], tokenizer: Any, count: int, length: int, *, whole: bool
) -> list[list[int]]:
    """About `count` windows of `length` tokens, shared evenly among the texts, or from the bundled one.

    Each opens as any text of the model does. A text shorter than a window gives what it has, or with
    `whole` is refused.
    """
    opening, windows = opening_tokens(tokenizer), []
    share = max(1, count // max(1, len(names)))
    for name in names or [EVALUATION_FILE]:
        label = os.fspath(name) if names else "The bundled text"
        text = "\n\n".join(as_text(document, tokenizer) for document in read_documents(name, held_out=True))
        runs = _spread(text, tokenizer, share, length - len(opening))
        found = [opening + run for run in runs]
        if whole and len(found[0]) < length:
            raise MlxqError(
                f"{label} has {len(found[0]):,} tokens, too few for {argument('context', length)}. Give a "
                f"long text, such as a book or a code base, with {argument('text')}; or a shorter context."
            )
        if len(found[0]) < 2:
            raise MlxqError(f"{label} has fewer than two tokens. Give a longer text.")
        if len(found) < share:
            notice(f"{label} fills only {len(found)} of {share} windows, so the figures are less certain.")
        windows += found
    return windows

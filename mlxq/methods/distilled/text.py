"""The windows of tokens that a student trains on, and those that it is checked on."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.corpus.chat import opening_tokens
from mlxq.corpus.selfwritten import BLANK
from mlxq.corpus.tokens import render
from mlxq.errors import MlxqError

STEP_TOKENS = 1024

HELD_OUT_TOKENS = 4096
"""The most tokens that are kept from training, to check it."""

OPENING = 24
"""Tokens of given text that a written window starts from."""

_CHAT_SPACING = 5
"""One written window in this many is an answer in a chat, so that the student still answers and stops."""

_ANSWER = "ANSWER-STARTS-HERE"


@dataclass(frozen=True)
class TrainingText:
    """Windows [count, length]: `held_out` of them for the checks, then `rows` for each step."""

    windows: np.ndarray
    held_out: int
    rows: int

    @property
    def steps(self) -> int:
        return (len(self.windows) - self.held_out) // self.rows

    @property
    def held_out_batches(self) -> list[range]:
        return [
            range(self.held_out)[start : start + self.rows] for start in range(0, self.held_out, self.rows)
        ]

    def step_rows(self, step: int) -> range:
        return range(start := self.held_out + step * self.rows, start + self.rows)

    def batch(self, rows: range) -> mx.array:
        return mx.array(self.windows[rows])

    def share(self, rank: int, size: int) -> tuple["TrainingText", np.ndarray]:
        """One rank's windows of every batch, and their numbers here. A step grows to be shared evenly."""
        rows, training = -(-self.rows // size), len(self.windows) - self.held_out
        steps, held_out = -(-training // (rows * size)), np.arange(rank, self.held_out, size)
        own = np.append(held_out, self.held_out + np.arange(rank, steps * rows * size, size) % training)
        return TrainingText(self.windows[own], len(held_out), rows), own

    @property
    def tokens(self) -> int:
        """The number of training tokens."""
        return self.windows[self.held_out :].size

    @property
    def written_tokens(self) -> int:
        """How many of the training tokens are still `BLANK`."""
        return int((self.windows[self.held_out :] == BLANK).sum())


def _chat_opening(ids: Sequence[int], tokenizer: Any) -> list[int]:
    """A conversation up to the first token of the answer to `ids`. Empty, if the model holds none."""
    request = tokenizer.decode(ids, skip_special_tokens=True).strip()
    messages = [{"role": "user", "content": request}, {"role": "assistant", "content": _ANSWER}]
    with suppress(MlxqError):
        if tokenizer.has_chat_template:
            text = render({"messages": messages, "tools": None}, tokenizer).partition(_ANSWER)[0]
            return tokenizer.encode(text, add_special_tokens=False)
    return []


def _openings(ids: Sequence[int], tokenizer: Any, count: int, length: int) -> np.ndarray:
    """Windows [count, length] that begin with stretches from all over `ids`, and are `BLANK` from there."""
    windows = np.full((count, length), BLANK, np.int32)
    first, size = opening_tokens(tokenizer), min(OPENING, len(ids), math.ceil(length / 4))
    starts = np.random.default_rng(0).permutation(np.linspace(0, len(ids) - size, count).astype(int))
    for row, start in enumerate(starts):
        stretch = list(ids[start : start + size])
        chat = _chat_opening(stretch, tokenizer) if row % _CHAT_SPACING == 1 else []
        opening = chat if 0 < len(chat) <= length // 2 else first + stretch
        windows[row, : len(opening)] = opening
    return windows


def lay_out(
    ids: Sequence[int], calibrated: int, tokenizer: Any, steps: int, batch: tuple[int, int]
) -> TrainingText:
    """Windows for `steps` steps of shape `batch`: all of `ids` that fit, and openings for the rest.

    Calibration has fitted the first `calibrated` of `ids`. They would flatter the start in a check, and
    teach the least, so windows are taken from the end.
    """
    rows, length = batch
    held_out = rows * max(1, min(HELD_OUT_TOKENS // (rows * length), steps // 8))
    first = opening_tokens(tokenizer)
    body = length - len(first)
    given = [[*first, *ids[end - body : end]] for end in range(len(ids), body - 1, -body)]
    unseen = max(0, len(ids) - calibrated) // body
    checked = min(held_out, unseen)
    trained = min(steps * rows, len(given) - checked)
    windows = np.array(given[: checked + trained], np.int32).reshape(-1, length)
    written = _openings(ids, tokenizer, held_out + steps * rows - len(windows), length)
    training = np.concatenate([windows[checked:], written[held_out - checked :]])
    parts = windows[:checked], written[: held_out - checked], np.random.default_rng(0).permutation(training)
    return TrainingText(np.concatenate(parts), held_out, rows)

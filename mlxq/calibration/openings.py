"""Very short windows that show calibration how texts begin.

Many models turn a text's first token into an attention sink, by a path that no other token takes. Ordinary
windows hold too few first tokens to protect that path, and a model that loses it fails on the whole text.
"""

from contextlib import suppress
from itertools import accumulate
from typing import Any

import mlx.core as mx

from mlxq.calibration.walk import BATCH_TOKENS, batches_of
from mlxq.checkpoint.architecture import load_tokenizer
from mlxq.checkpoint.source import Source
from mlxq.corpus.tokens import render
from mlxq.errors import MlxqError

LENGTH = 2
"""On a single token, some architectures take the path that they use for decoding."""

_SPACING = 32
"""Calibration tokens for each opening."""

_CHAT_SPACING = 16
"""One opening in this many is that of a chat."""

_FIRST_TOKEN_WEIGHT = 4.0

_BATCH_TOKENS = 256
"""A recurrent layer holds a large state for each window, however short."""


def openings_of(windows: mx.array, tokenizer: Any) -> mx.array:
    """Openings [count, LENGTH]: tokens from all over the windows, each as the start of a text or a chat."""
    tokens = windows.flatten()
    starts = mx.arange(_SPACING // 2, len(tokens) - LENGTH, _SPACING)
    openings = tokens[starts[:, None] + mx.arange(LENGTH)]
    if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]:
        openings[:, 0] = tokenizer.bos_token_id
    with suppress(MlxqError):  # a template that takes no plain conversation has no usual opening
        chat = render({"messages": [{"role": "user", "content": "Hello"}], "tools": None}, tokenizer)
        if len(ids := tokenizer.encode(chat, add_special_tokens=False)) >= LENGTH:
            openings[::_CHAT_SPACING] = mx.array(ids[:LENGTH])
    return openings


class Batches:
    """What goes through the model: the openings of `windows`, then the windows, `tokens` at a time."""

    def __init__(self, source: Source, windows: mx.array, tokens: int = BATCH_TOKENS) -> None:
        openings = openings_of(windows, load_tokenizer(source.folder, source.trust_remote_code))
        self.arrays = batches_of(openings, _BATCH_TOKENS)
        self.first_ordinary = len(self.arrays)
        self.arrays += batches_of(windows, tokens)
        self._openings, self._ordinary = len(openings), windows.size

    def weights(self) -> mx.array:
        """How much each token [T] counts."""
        first = mx.tile(mx.array([_FIRST_TOKEN_WEIGHT] + [1.0] * (LENGTH - 1)), self._openings)
        return mx.concatenate([first, mx.ones(self._ordinary)])

    def split(self, tokens: mx.array) -> list[mx.array]:
        """Values [T], by batch."""
        return mx.split(tokens, list(accumulate(batch.size for batch in self.arrays[:-1])))

"""Windows of tokens as batches, with two-token windows that exercise the attention sink.

Many models turn a text's first token into an attention sink, by a path that no other token takes. Ordinary
windows hold too few first tokens to protect that path, and a model that loses it fails on the whole text.
"""

from typing import Any

import mlx.core as mx

from mlxq.corpus.chat import opening_tokens
from mlxq.corpus.tokens import render
from mlxq.errors import MlxqError
from mlxq.progress import notice
from mlxq.source.checkpoint import Source
from mlxq.walk.language import split_windows
from mlxq.walk.walkable import Batch

LENGTH = 2
"""Of an opening. On a single token, some architectures take the path that they use for decoding."""

NO_CHAT = "The chat template takes no plain conversation, so calibration leaves out how a chat begins."

_SPACING = 32
"""Calibration tokens for each opening."""

_CHAT_SPACING = 16
"""One opening in this many is that of a chat."""

_FIRST_TOKEN_WEIGHT = 4.0

_BATCH_TOKENS = 256
"""Of openings. A recurrent layer holds a large state for each window, however short."""


def chat_opening(tokenizer: Any) -> list[int] | None:
    """The tokens that start a chat, or None if the template refuses a plain conversation."""
    try:
        chat = render({"messages": [{"role": "user", "content": "Hello"}], "tools": None}, tokenizer)
    except MlxqError:
        return None
    return tokenizer.encode(chat, add_special_tokens=False)


def openings_of(windows: mx.array, tokenizer: Any) -> mx.array:
    """Openings [count, LENGTH]: tokens from all over the windows, each as the start of a text or a chat.

    Every second one starts with a token from all over the vocabulary, since rare tokens lose the sink first.
    """
    tokens = windows.flatten()
    starts = mx.arange(_SPACING // 2, len(tokens) - LENGTH, _SPACING)
    openings = tokens[starts[:, None] + mx.arange(LENGTH)]
    rare = len(openings) // 2
    openings[1::2, 0] = ((mx.arange(rare) + 0.5) / rare * tokenizer.vocab_size).astype(mx.int32)
    for place, token in enumerate(opening_tokens(tokenizer)[:LENGTH]):
        openings[:, place] = token
    if (ids := chat_opening(tokenizer)) is None:
        notice(NO_CHAT)
    elif len(ids) >= LENGTH:
        openings[::_CHAT_SPACING] = mx.array(ids[:LENGTH])
    return openings


def calibration_batches(source: Source, windows: mx.array, tokens: int) -> list[Batch]:
    """The openings of `windows`, then the windows, about `tokens` at a time."""
    openings = openings_of(windows, source.tokenizer)
    weights = mx.array([_FIRST_TOKEN_WEIGHT] + [1.0] * (LENGTH - 1))
    return [
        *(Batch(part, mx.tile(weights, len(part))) for part in split_windows(openings, _BATCH_TOKENS)),
        *map(Batch, split_windows(windows, tokens)),
    ]

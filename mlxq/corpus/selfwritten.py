"""Text that a model writes itself."""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlxq.device import on_cpu, stand_ins
from mlxq.device.inference import prepare
from mlxq.device.kernels import generating, probabilities
from mlxq.progress import Progress
from mlxq.source.checkpoint import Source
from mlxq.walk.budget import Budget

BLANK = -1
"""In a window of tokens, a place that the model is to fill."""

_OPENING = 16
"""Tokens of each seed window that are kept. They spread the model over prose, code and languages."""

_AT_ONCE = 32


def draws_for(windows: mx.array) -> mx.array:
    """A fixed uniform number for each place, so that the text does not depend on how it is batched."""
    return mx.random.uniform(shape=windows.shape, key=mx.random.key(0))


def sample_columns(
    forward: Callable[..., mx.array], cache: list[Any], windows: mx.array, draws: mx.array
) -> Iterator[mx.array]:
    """Yield the columns [B, 1] of `windows` [B, L], with each `BLANK` sampled at temperature 1.

    `forward(tokens, cache=cache)` gives logits. No window may begin with a blank.
    """
    given = max(1, int(mx.argmax((windows == BLANK).any(0))))
    unread = windows[:, :given]
    yield from mx.split(unread, given, 1)
    for position in range(given, windows.shape[1]):
        p, _ = probabilities(forward(unread, cache=cache)[:, -1].astype(mx.float32))
        running = mx.cumsum(p, -1)
        chosen = (running < draws[:, position, None] * running[:, -1:]).sum(-1, keepdims=True)
        column = windows[:, position, None]
        unread = mx.where(column == BLANK, chosen.astype(windows.dtype), column)
        mx.eval(unread)
        yield unread


def continue_windows(source: Source, seeds: mx.array, budget: Budget, progress: Progress) -> mx.array:
    """Windows shaped like `seeds`, which the source writes on from their first tokens."""
    model = source.load()
    if on_cpu() and not stand_ins():
        model.set_dtype(mx.float32)  # MLX's own CPU code has no product for 16-bit experts
    prepare(model)
    blanked, draws = mx.where(mx.arange(seeds.shape[1]) < _OPENING, seeds, BLANK), draws_for(seeds)
    windows = []
    with budget.enforced(), generating():
        for start in range(0, len(seeds), _AT_ONCE):
            rows, columns = slice(start, start + _AT_ONCE), []
            for column in sample_columns(model, make_prompt_cache(model), blanked[rows], draws[rows]):
                columns.append(column)
                progress("Writing text", start * seeds.shape[1] + len(column) * len(columns), seeds.size)
            windows.append(mx.concatenate(columns, 1))
    return mx.concatenate(windows)

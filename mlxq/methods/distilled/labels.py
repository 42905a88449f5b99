"""The source's predictions on the training text, and the KL of other logits from them.

The last block's output goes to disk. It is far smaller than the logits, which the source's head makes again.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxq.device.kernels import probabilities
from mlxq.evaluation.divergence import kl_divergence
from mlxq.progress import Progress
from mlxq.walk import store
from mlxq.walk.blocks import Walk
from mlxq.walk.budget import Budget, Resources
from mlxq.walk.language import EmbedAndHead, split_windows
from mlxq.walk.schedule import Schedule
from mlxq.walk.walkable import Batch
from mlxq.walk.weights import Weights

PASS_TOKENS = 1 << 19
"""The most tokens of one pass through the source, which is also the most that a kill loses."""


def label(schedule: Schedule, windows: np.ndarray, budget: Budget, folder: Path, progress: Progress) -> None:
    """Save the last block's output for each of `windows` [count, length] that `folder` has none for."""
    missing = [row for row in range(len(windows)) if not store.file_of(folder, f"label-{row}").exists()]
    length, blocks = windows.shape[1], len(schedule.blocks)
    for start in range(0, len(missing), at_once := PASS_TOKENS // length):
        rows = missing[start : start + at_once]
        batches = split_windows(mx.array(windows[rows]), schedule.batch_tokens)
        walk = Walk(schedule, list(map(Batch, batches)), Resources(budget, folder))
        ends = EmbedAndHead(walk.weights.model)
        with walk:
            for index, _ in enumerate(walk):
                progress("Labelling", start + len(rows) * index / blocks, len(missing))
            parts = (
                part for states in walk.outputs() for part in mx.unflatten(ends.rows(states), 0, (-1, length))
            )
            for row, part in zip(rows, parts, strict=True):
                store.save_named(store.file_of(folder, f"label-{row}"), {"states": part})
        progress("Labelling", start + len(rows), len(missing))


Targets = Iterator[tuple[slice, mx.array, mx.array]]
"""A few tokens at a time: which they are, the source's probabilities [tokens, V], and their logarithms."""


class Labels:
    """The labels that `label` left in `folder`. Of the source, only the head is in memory."""

    def __init__(self, schedule: Schedule, budget: Budget, folder: Path) -> None:
        self._folder, self._weights = folder, Weights(schedule.walkable, budget)
        self._ends = EmbedAndHead(self._weights.model)
        self._weights.load_outside(schedule.blocks)
        self._piece = max(1, budget.piece // self._ends.vocabulary)

    def targets(self, rows: Sequence[int]) -> Targets:
        files = (store.file_of(self._folder, f"label-{row}") for row in rows)
        states = mx.concatenate([store.load_named(file)["states"] for file in files])
        pieces = -(-len(states) // self._piece)
        for i in range(pieces):
            piece = slice(len(states) * i // pieces, len(states) * (i + 1) // pieces)
            with self._weights.in_use():
                logits = self._ends.logits(states[piece])
            yield piece, *probabilities(logits)


def divergence(logits: mx.array, p: mx.array, log_p: mx.array) -> tuple[mx.array, mx.array]:
    """KL(p ‖ softmax(logits)) summed over the tokens, and its gradient at the logits [T, V]."""
    q, log_q = probabilities(logits)
    return kl_divergence(p, log_p, log_q).sum(), q - p

"""What a model predicts for sequences of tokens, computed one block at a time, within a memory budget."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxq.device.inference import make_runnable
from mlxq.errors import MlxqError
from mlxq.evaluation.chunks import Chunk, Chunks
from mlxq.progress import notice
from mlxq.source.architecture import blocks_of
from mlxq.source.opening import LazyModel
from mlxq.walk.blocks import Walk
from mlxq.walk.budget import Budget, Resources
from mlxq.walk.hooks import Call, intercepted
from mlxq.walk.language import EmbedAndHead, language_model
from mlxq.walk.schedule import schedule
from mlxq.walk.walkable import Batch
from mlxq.walk.weights import Weights
from mlxq.wording import argument, size_text

OnShare = Callable[[float], None]
"""Called with the share of the work that is done."""

_BATCH_TOKENS = 2048
_LEAST_TOKENS = 64
_PIECE_BYTES = 32 << 20
"""Of logits, unless the head is so large that reading it for each piece would take longer than using it."""


def weight_bytes(module: nn.Module) -> int:
    return sum(array.nbytes for _, array in tree_flatten(module.parameters()))


@dataclass(frozen=True)
class Predictions:
    ends: EmbedAndHead
    weights: Weights
    rows: mx.array
    """The hidden states [tokens, width] that reached the final norm."""
    piece: int
    routes: dict[str, list[np.ndarray]]
    """By module of experts: the experts [..., k] that each of its calls chose."""

    def logits(self) -> Iterator[mx.array]:
        """The logits of the final hidden states, a piece at a time."""
        with self.weights.in_use(eager=True):
            for start in range(0, len(self.rows), self.piece):
                yield self.ends.logits(self.rows[start : start + self.piece])


class Predictor:
    """Runs models that have the shapes of `model`. All of them get the same batches and pieces."""

    def __init__(self, model: nn.Module, max_memory: int | None) -> None:
        self.budget, ends = Budget(max_memory) if max_memory else Budget.default(), EmbedAndHead(model)
        blocks = list(map(weight_bytes, blocks_of(model).values()))
        self._weights = max(blocks, default=0) + 2 * (weight_bytes(model) - sum(blocks))
        """One block, and the embedding and head of the source and of one other model."""
        self._room = self.budget.limit - self._weights
        self._width, self._in_chunks = ends.width, Chunks(model).possible
        wanted = max(_PIECE_BYTES // (4 * ends.vocabulary), ends.width // 16)
        self._piece = max(1, min(wanted, self._room // (32 * 4 * ends.vocabulary)))

    def _held(self, length: int) -> int:
        """A sequence's bytes during a pass: its states in and out, both models' last ones, and masks."""
        return length * (4 * 4 * self._width + length // 2)

    def _working(self, length: int) -> int:
        """A token's bytes within a block: its MLP's activations, and its attention scores."""
        return 4 * (32 * self._width + 3 * max(4, self._width // 64) * length)

    def check(self, length: int) -> None:
        """Stop unless the budget holds a sequence of `length` tokens."""
        tokens = min(_LEAST_TOKENS, length) if self._in_chunks else length
        least = self._weights + self._held(length) + tokens * self._working(length)
        if least > self.budget.limit:
            raise MlxqError(
                f"Scoring {length:,} tokens at once takes {size_text(1.01 * least)}, and the budget is "
                f"{size_text(self.budget.limit)}. Give at least that as {argument('max_memory')}"
                + (f", or a shorter {argument('context')}." if self._room > 0 else ".")
            )

    def groups(self, sequences: Sequence[Sequence[int]]) -> list[slice]:
        """As many sequences as one pass can take, in half of the room that the weights leave."""
        starts, used = [0], 0
        for i, size in enumerate(self._held(len(sequence)) for sequence in sequences):
            if used and used + size > self._room // 2:
                starts, used = [*starts, i], 0
            used += size
        return [slice(*edges) for edges in pairwise([*starts, len(sequences)]) if sequences]

    def _batch_tokens(self, length: int) -> int:
        """How many tokens a block takes at once, in a quarter of the free memory."""
        return min(_BATCH_TOKENS, max(_LEAST_TOKENS, self._room // 4 // self._working(length)))

    def _chunks(self, sequences: Sequence[Sequence[int]], padded: bool) -> Iterator[Chunk]:
        """Neighbouring sequences in batches. Padding follows a sequence, so none of its tokens sees it."""
        first = 0
        while first < len(sequences):
            end, length = first + 1, len(sequences[first])
            while end < len(sequences) and (padded or len(sequences[end]) == length):
                longest = max(length, len(sequences[end]))
                if (end + 1 - first) * longest > self._batch_tokens(longest):
                    break
                end, length = end + 1, longest
            tokens = mx.array([[*some, *[0] * (length - len(some))] for some in sequences[first:end]])
            parts = -(-length // self._batch_tokens(length))
            if parts > 1 and not self._in_chunks:
                notice("This model cannot read a window in parts, so it takes more memory.")
                parts = 1
            for start, stop in pairwise(length * part // parts for part in range(parts + 1)):
                yield Chunk(tokens[:, start:stop], first, start, stop == length)
            first = end

    def read(
        self,
        lazy: LazyModel,
        sequences: Sequence[Sequence[int]],
        step: OnShare,
        kept: Sequence[int] | None = None,
    ) -> Predictions:
        """Run a model. Keeps every token and the routes, or only the last `kept` tokens of each sequence."""
        model = make_runnable(lazy.load())
        ends, chunks = EmbedAndHead(model), Chunks(model)
        batches = list(self._chunks(sequences, padded=kept is not None))
        routes: dict[str, list[np.ndarray]] = defaultdict(list)
        reached: list[mx.array] = []

        def note(path: str, call: Call) -> Any:
            reached.append(mx.array(call.x))  # the walk empties in place what it keeps on disk
            return call.run()

        traced = schedule(language_model("This model", lambda: model, read=lazy.read))
        in_chunks = replace(traced, walkable=replace(traced.walkable, forward=lambda _, c: chunks.forward(c)))
        walk = Walk(in_chunks, list(map(Batch, batches)), Resources(self.budget))
        if kept is None:
            walk.on_route = lambda _, path, chosen: routes[path].append(np.array(chosen).astype(np.uint16))
        with chunks.handing_over(), walk, intercepted([ends.norm], note):
            for number, _ in enumerate(walk):
                step(number / len(walk.stages))
            list(walk.results())
        step(1)
        rows = []
        for chunk, hidden in zip(batches, reached, strict=True):
            for i, states in enumerate(hidden, chunk.batch):
                end = len(sequences[i]) - chunk.start
                rows.append(states[0 if kept is None else max(0, end - kept[i]) : end])
        mx.eval(together := mx.concatenate(rows))
        return Predictions(ends, walk.weights, together, self._piece, routes)

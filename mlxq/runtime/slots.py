"""One MoE layer with only some of its experts in memory.

The layer's own code runs on stacks of slots, with slot numbers in place of expert numbers. So every format
that mlx-lm runs gives the values that it gives with all experts in memory.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from mlxq.device.inference import prepare
from mlxq.errors import MlxqError
from mlxq.routing import DECAY, ExpertLayer, first_scores
from mlxq.runtime.reader import Place, ShardReader

_EMPTY = -1

_PASSING_SHARE = 4
"""A prompt's rarely used experts pass through one slot in this many, and leave the others alone."""


@dataclass
class Traffic:
    """Running totals. An expert that several tokens of one step need counts once."""

    tokens: int = 0
    needed: int = 0
    missed: int = 0
    nbytes: int = 0


class Slots:
    """Call it as the layer. `places` has each expert's place for the parameters that stay on disk."""

    def __init__(
        self, layer: nn.Module, places: Mapping[str, Sequence[Place]], sizes: ExpertLayer, reader: ShardReader
    ) -> None:
        self.sizes, self.traffic, self._places, self._reader = sizes, Traffic(), places, reader
        arrays = dict(tree_flatten(layer.parameters()))
        self._formats = {name: (arrays[name].shape[1:], arrays[name].dtype) for name in places}
        self._template = self._layer = layer
        layer.update(tree_unflatten(self._blank(0)))
        for name in arrays.keys() - places.keys():
            mx.eval(arrays[name])
        self._scores = first_scores(sizes.routing["most_used"] if sizes.routing else range(sizes.experts))
        self._held = np.zeros(0, int)
        """[slots]: the expert in each."""
        self._slot_of = np.full(sizes.experts, _EMPTY)
        self._rows: dict[str, np.ndarray] = {}
        """The bytes [slots, size] of each stack of slots."""
        self._small: dict[str, mx.array] = {}
        """Biases and adapters, for all experts."""
        self._output: mx.array | None = None

    def __len__(self) -> int:
        return len(self._held)

    def _blank(self, count: int) -> list[tuple[str, mx.array]]:
        return [(name, mx.zeros((count, *shape), dtype)) for name, (shape, dtype) in self._formats.items()]

    def release(self) -> None:
        """Free the slots. `allocate` must come before the next call."""
        mx.eval(self._output)
        self._layer, self._rows, self._held = self._template, {}, self._held[:0]
        self._slot_of[:] = _EMPTY

    def allocate(self, count: int) -> None:
        """Make `count` slots, and fill them with the experts that score highest."""
        self._layer, stacks = copy.deepcopy(self._template), dict(self._blank(count))
        self._layer.update(tree_unflatten(list(stacks.items())))
        prepare(self._layer)
        arrays = dict(tree_flatten(self._layer.parameters()))
        if any(arrays[name] is not stack for name, stack in stacks.items()):
            raise MlxqError("This device converts the experts' format, so they cannot stay on disk.")
        self._small = {
            n: a for n, a in arrays.items() if n not in stacks and a.shape[:1] == self._scores.shape
        }
        self._rows = {name: np.asarray(a.view(mx.uint8)).reshape(count, -1) for name, a in stacks.items()}
        self._held = np.full(count, _EMPTY)
        self._load(np.sort(np.argsort(-self._scores)[:count]), np.arange(count))

    def _load(self, experts: np.ndarray, slots: np.ndarray) -> None:
        # Until the reads have succeeded, the slots count as empty.
        evicted = self._held[slots]
        self._slot_of[evicted[evicted != _EMPTY]] = self._held[slots] = _EMPTY
        pairs = list(zip(experts.tolist(), slots.tolist(), strict=True))
        self._reader.read(
            [(self._places[name][e], rows[slot]) for name, rows in self._rows.items() for e, slot in pairs]
        )
        if self._small:
            held = self._held.copy()
            held[slots] = experts
            self._layer.update(tree_unflatten([(n, a[mx.array(held)]) for n, a in self._small.items()]))
        self._held[slots], self._slot_of[experts] = experts, slots

    def _note(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Score the experts [T, k] of a step. Returns which [E] are needed, and those that are missing."""
        weights = np.repeat(DECAY ** np.arange(len(chosen) - 1, -1, -1), chosen.shape[1])
        self._scores *= DECAY ** len(chosen)
        self._scores += np.bincount(chosen.ravel(), weights, len(self._scores))
        needed = np.zeros(len(self._scores), bool)
        needed[chosen] = True
        missing = np.flatnonzero(needed & (self._slot_of == _EMPTY))
        self.traffic.tokens += len(chosen)
        self.traffic.needed += int(needed.sum())
        self.traffic.missed += len(missing)
        self.traffic.nbytes += len(missing) * self.sizes.expert_bytes
        return needed, missing

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        mx.eval(indices, self._output)  # after this, nothing has yet to read the slots
        chosen = np.asarray(indices).astype(int).reshape(-1, indices.shape[-1])
        needed, missing = self._note(chosen)
        if len(missing):
            scores = np.where(self._held == _EMPTY, -1, self._scores[self._held])
            worst = np.argsort(scores)
            passing = max(chosen.shape[1], len(self) // _PASSING_SHARE)
            idle = worst[~needed[self._held[worst]] | (self._held[worst] == _EMPTY)][:passing]
            if len(missing) > len(idle):
                return self._in_rounds(x, indices.shape, chosen, missing, worst, passing)
            self._load(missing, idle[: len(missing)])
        y = self._layer(x, mx.array(self._slot_of[chosen].astype(np.uint32).reshape(indices.shape)))
        # One token's output is not waited for. That of many is too large to hold on to.
        self._output = y if len(chosen) == 1 else mx.eval(y)
        return y

    def _in_rounds(
        self,
        x: mx.array,
        shape: tuple[int, ...],
        chosen: np.ndarray,
        missing: np.ndarray,
        worst: np.ndarray,
        passing: int,
    ) -> mx.array:
        """First the experts in memory, then the `missing` ones through the `worst` slots, the best last."""
        rows, outputs, places = mx.broadcast_to(x, (*shape[:-1], x.shape[-1])).flatten(0, -2), [], []

        def run(experts: np.ndarray) -> None:
            if len(own := np.flatnonzero(np.isin(chosen, experts))):
                slots = mx.array(self._slot_of[chosen.ravel()[own], None].astype(np.uint32))
                mx.eval(y := self._layer(rows[mx.array(own // shape[-1])], slots))
                outputs.append(y)
                places.append(own)

        run(held := self._held[self._held != _EMPTY])
        missing = missing[np.argsort(self._scores[missing])]
        bar = np.sort(self._scores[np.concatenate([held, missing])])[-len(self) :][0]
        slots = worst[: max(passing, np.count_nonzero(self._scores[missing] >= bar))]
        for end in reversed(range(len(missing), 0, -len(slots))):
            experts = missing[max(0, end - len(slots)) : end]
            self._load(experts, slots[: len(experts)])
            run(experts)
        return mx.concatenate(outputs)[mx.array(np.argsort(np.concatenate(places)))].reshape(*shape, -1)

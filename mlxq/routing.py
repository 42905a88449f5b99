"""Experts in slots: how often a MoE layer misses, how layers share memory, and what a token then reads."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

DECAY = 0.98
"""An expert's score is the number of tokens that chose it, each weighted by this to the power of its age.

The slot with the lowest score is overwritten first.
"""

_POINTS = 13


class Routing(TypedDict):
    """What one MoE layer's router did on the calibration text."""

    most_used: list[int]
    """Every expert, the most used first."""
    slots: list[int]
    miss_rates: list[float]
    """The share of a token's experts that is not in memory, with each number of `slots`."""


def first_scores(most_used: Sequence[int]) -> np.ndarray:
    """Scores [E] before any token. All are below that of one use."""
    return 1 - (np.argsort(most_used) + 1) / (len(most_used) + 1)


def measure_routing(routes: np.ndarray, experts: int) -> Routing:
    """Simulate the slots, token by token, on the experts [windows, tokens, k] that a layer chose."""
    windows, _, top_k = routes.shape
    most_used = np.argsort(-np.bincount(routes.ravel(), minlength=experts), kind="stable")
    slots = np.unique(np.linspace(top_k, experts, _POINTS).round().astype(int))
    scores, window = np.tile(first_scores(most_used.tolist()), (windows, 1)), np.arange(windows)[:, None]
    held = np.tile(np.argsort(most_used)[:, None] < slots, (windows, 1, 1))  # [windows, E, slots]
    misses = np.zeros(len(slots))
    for chosen in routes.swapaxes(0, 1):
        misses += (~held[window, chosen]).sum((0, 1))
        scores *= DECAY
        scores[window, chosen] += 1
        priority, held[window, chosen] = scores.copy(), True
        priority[window, chosen] = np.inf
        order = np.argsort(-priority, 1)
        held[window, order] &= held[window, order].cumsum(1, np.int16) <= slots
    rates = (misses / routes.size).round(4)
    return Routing(most_used=most_used.tolist(), slots=slots.tolist(), miss_rates=rates.tolist())


@dataclass(frozen=True)
class ExpertLayer:
    """The sizes of one MoE layer. Without `routing`, each expert is taken to be as likely as any other."""

    experts: int
    top_k: int
    expert_bytes: int
    routing: Routing | None = None

    @classmethod
    def of(cls, experts: int, top_k: int, expert_bytes: int, routing: Routing | None) -> "ExpertLayer":
        """`top_k` is the config's. `routing` is from a file, and is used only if it fits the layer."""
        with suppress(LookupError, TypeError, ValueError):
            if routing and sorted(routing["most_used"]) == list(range(experts)):
                layer = cls(experts, int(routing["slots"][0]), expert_bytes, routing)
                if np.isfinite(layer.miss_rates()).all():
                    return layer
        return cls(experts, min(top_k, experts), expert_bytes)

    def miss_rates(self) -> np.ndarray:
        """[E + 1]: with each number of slots from none to all."""
        slots, rates = (self.routing["slots"], self.routing["miss_rates"]) if self.routing else ([], [])
        return np.interp(np.arange(self.experts + 1), [0, *slots, self.experts], [1, *rates, 0])


def share_slots(layers: Sequence[ExpertLayer], nbytes: int) -> list[int]:
    """The slots of each layer that read the least within `nbytes`. Every layer gets one in any case."""
    owners, ranks, gains = [], [], []
    for owner, layer in enumerate(layers):
        # A slot saves as many of its own bytes a token as it spares misses, so sizes do not enter.
        gain = np.sort(-np.diff(layer.miss_rates()) * layer.top_k)[::-1].round(9)
        gain[: layer.top_k] = np.inf  # with fewer, one token takes several rounds of reads
        owners.append(np.full(layer.experts, owner))
        ranks.append(np.arange(layer.experts) / layer.experts)
        gains.append(gain)
    order = np.concatenate(owners)[np.lexsort((np.concatenate(ranks), -np.concatenate(gains)))]
    affordable = np.array([layer.expert_bytes for layer in layers])[order].cumsum() <= nbytes
    return np.maximum(1, np.bincount(order[affordable], minlength=len(layers))).tolist()


def slot_bytes(layers: Sequence[ExpertLayer], slots: Sequence[int] | None = None) -> int:
    """Of these slots, or of all experts."""
    counts = slots or [layer.experts for layer in layers]
    return sum(layer.expert_bytes * count for layer, count in zip(layers, counts, strict=True))


def predicted_reads(layers: Sequence[ExpertLayer], slots: Sequence[int]) -> int:
    """The bytes that one token of a reply reads, on average."""
    pairs = zip(layers, slots, strict=True)
    return round(sum(layer.top_k * layer.expert_bytes * layer.miss_rates()[count] for layer, count in pairs))

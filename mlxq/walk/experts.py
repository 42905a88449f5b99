"""The loop over experts: a MoE layer's own code, on the tokens that are routed to each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.device import stand_ins
from mlxq.device.kernels import placed_rows
from mlxq.walk.budget import batch_tokens
from mlxq.walk.hooks import Call, Forward, Precision, Site, hidden, intercepted
from mlxq.walk.walkable import InputRows
from mlxq.walk.weights import rows_of

_PIECE_BATCHES = 4
"""An expert's rows need no attention, so more of them than a batch's fit at once."""


def router_scores(caller: Call, moe: nn.Module, call: Call) -> mx.array:
    """The router's weight [T, k] for each expert that it chose for each token.

    The scores are local to the caller, but they are the derivative of its output by the MoE layer's.
    """

    def with_output(y: mx.array) -> mx.array:
        with intercepted([Site("", moe)], lambda *_: y):
            return hidden(caller.copy().run()).sum()

    slope = mx.grad(with_output)(mx.ones((*call.indices.shape, call.x.shape[-1])))
    return rows_of(mx.abs(slope[..., :: max(1, slope.shape[-1] // 16)]).mean(-1))


def row_weights(scores: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Weights [T, k] of mean 1: the weights of `tokens` [T], shared out by `scores`."""
    weights = scores * (tokens[:, None] / (scores.sum(-1, keepdims=True) + 1e-30))
    return weights / (weights.mean() + 1e-30)


def chosen_experts(call: Call) -> mx.array:
    return call.indices.reshape(-1, call.indices.shape[-1])


def _pieces(
    moe: nn.Module, routes: np.ndarray, experts: Sequence[int], batches: float = _PIECE_BATCHES
) -> Iterator[tuple[np.ndarray, dict[int, slice]]]:
    """The places in `routes` [T, k] that name `experts`, a bounded number at a time, and each expert's."""
    widest = max(max(part.weight.shape[1:]) for part in moe.values() if "weight" in part)
    size, order = (
        math.ceil(batches * batch_tokens(_PIECE_BATCHES * widest)),
        np.argsort(routes, None, "stable"),
    )
    bounds = np.searchsorted(routes.ravel()[order], np.arange(max(experts) + 2))
    piece: dict[int, np.ndarray] = {}

    def joined() -> tuple[np.ndarray, dict[int, slice]]:
        ends = accumulate(map(len, piece.values()))
        spans = {e: slice(end - len(own), end) for (e, own), end in zip(piece.items(), ends, strict=True)}
        return np.concatenate(list(piece.values())), spans

    for expert in experts:
        places = order[bounds[expert] : bounds[expert + 1]]
        for start in range(parts := -(-len(places) // size)):
            own = places[start::parts]  # so that each part has its share of every kind of token
            if expert in piece or len(own) + sum(map(len, piece.values())) > size:
                yield joined()
                piece.clear()
            piece[expert] = own
    if piece:
        yield joined()


def _run(moe: nn.Module, rows: mx.array, precision: Precision, spans: dict[int, slice]) -> Forward:
    """Call the layer on sorted rows, with a dummy index so that SwitchGLU skips its own sort."""
    return Forward(partial(moe, rows, mx.zeros((1, 1), mx.uint32)), precision, spans)


def run_moe_layer(moe: nn.Module, runs: Sequence[Forward]) -> None:
    """Compute a MoE layer for all the paused runs at once, so that each expert is decoded once."""
    x = mx.concatenate([rows_of(run.call.x) for run in runs])
    routes = np.asarray(mx.concatenate([chosen_experts(run.call) for run in runs]))
    mx.eval(x)

    def output(piece: tuple[np.ndarray, dict[int, slice]]) -> mx.array:
        places, spans = piece
        (run := _run(moe, x[mx.array(places // routes.shape[1])], runs[0].precision, spans)).reach(())
        return rows_of(run.result)

    batches = 0.5 if stand_ins() else _PIECE_BATCHES  # small enough for every core to get some
    pieces, start = list(_pieces(moe, routes, range(routes.max() + 1), batches)), 0
    y = placed_rows(output, pieces, [places for places, _ in pieces], x.shape[-1])
    for run in runs:
        run.call.output = y[start : (start := start + run.call.indices.size)].reshape(
            *run.call.indices.shape, -1
        )


@dataclass(frozen=True)
class Routed:
    """The inputs of a MoE layer, and the experts that its router chose."""

    inputs: dict[Precision, mx.array]
    """[T, D] of each role."""
    routes: np.ndarray
    """[T, k]: the experts of each token, as the last role chose them."""
    weights: np.ndarray
    """[T, k]"""

    def rows(
        self, moe: nn.Module, stack: str, experts: Sequence[int], with_source: bool
    ) -> Iterator[list[InputRows]]:
        """The input rows of the experts of one projection. The source uses the quantized model's routes."""
        for places, spans in _pieces(moe, self.routes, experts):
            tokens, seen = mx.array(places // self.routes.shape[1]), []
            for precision, x in list(self.inputs.items())[0 if with_source else -1 :]:
                (run := _run(moe, x[tokens], precision, spans)).reach({stack})
                seen.append(rows_of(run.call.x))
                run.close()
            weights = mx.array(self.weights.ravel()[places], mx.float32)
            yield [
                InputRows(
                    e, seen[-1][own], seen[0][own] if len(seen) > 1 else None, weights[own], tokens[own]
                )
                for e, own in spans.items()
            ]

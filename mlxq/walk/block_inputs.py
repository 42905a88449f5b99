"""The inputs of a block's linears: each batch runs until it calls them, and pauses there.

As many as the budget holds stay paused. The others run the block again from its start for the next linears.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxq.walk import experts, store
from mlxq.walk.budget import Resources
from mlxq.walk.hooks import Forward, Precision
from mlxq.walk.schedule import Schedule, input_dependent_calls, moe_layers, parent
from mlxq.walk.walkable import Batch, InputRows, Linears
from mlxq.walk.weights import Weights, rows_of


class BatchState:
    """The paused forward pass of one batch, with the source's weights or the quantized ones."""

    def __init__(self, run: Forward) -> None:
        self.outer, self.precision = run, run.precision
        self.inner: Forward | None = None
        """The run of the block before which `outer` is paused."""
        self.state = mx.zeros(0)
        self.file: Path | None = None
        """Where `state` is, if not in memory."""

    @contextmanager
    def present(self) -> Iterator[None]:
        state = self.state
        if self.file:
            store.unpark(state, self.file)
        yield
        if self.file and state is self.state:
            state[:] = mx.zeros((), state.dtype)

    def enter(self, final: bool = False) -> Forward:
        """A run that is not `final` may be dropped, so it must leave the call's caches as they are."""
        call = self.outer.call
        leaves = (leaf for _, leaf in tree_flatten([call.args, call.kwargs]))
        if final and not all(isinstance(leaf, mx.array | str | float | int | None) for leaf in leaves):
            self.leave()
        if self.inner is None:
            self.inner = Forward((call if final else call.copy()).run, self.precision)
        return self.inner

    def leave(self) -> None:
        if self.inner is not None:
            self.inner.close()
        self.inner = None


@dataclass(frozen=True)
class BlockInputs:
    path: str
    batches: Sequence[tuple[Batch, dict[Precision, BatchState]]]
    """The batches that are paused before this block."""
    schedule: Schedule
    weights: Weights
    resources: Resources
    fallbacks: set[str]

    def _sweep(self, stop: str, held_out: bool) -> Iterator[tuple[Batch, dict[Precision, Forward]]]:
        """Run each batch in turn until it calls the module `stop`."""
        order, held = self.schedule.order, self.resources.budget.held
        states = sum(one.state.nbytes for _, passes in self.batches for one in passes.values())
        before = order[order.index(self.path) : order.index(stop)] if stop in order else ()
        moe_top_k = moe_layers(self.weights.model)
        # A MoE layer that a pass went through alone would decode every expert for that pass.
        room = held * (not any(parent(path) in moe_top_k for path in before))
        for batch, passes in self.batches:
            if batch.held_out != held_out:
                continue
            with ExitStack() as present:
                for one in passes.values():
                    present.enter_context(one.present())
                runs = {
                    precision: one.outer if stop == self.path else one.enter()
                    for precision, one in passes.items()
                }
                if not all(run.reach({stop}) for run in runs.values()):
                    raise input_dependent_calls(self.schedule.walkable, self.path)
                yield batch, runs
                own = sum(one.state.nbytes for one in passes.values())
                room -= (size := own + sum(run.call.x.nbytes for run in runs.values()))
                # With room for fewer than half of the batches, holding any would save little time.
                for one in passes.values() if room < 0 or size * states > 2 * held * own else ():
                    one.leave()

    def _dense_rows(self, stop: str, _: Sequence[int], held_out: bool) -> Iterator[list[InputRows]]:
        start = 0
        for batch, runs in self._sweep(stop, held_out):
            *source, x = (rows_of(run.call.x) for run in runs.values())
            if source and source[0].shape != x.shape:
                raise input_dependent_calls(self.schedule.walkable, self.path)
            weights = batch.weights_of(len(x))
            yield [
                InputRows(0, x, source[0] if source else None, weights, slice(start, start := start + len(x)))
            ]

    def _scores(self, path: str, run: Forward) -> mx.array:
        if parent(path) != self.path and (caller := run.calls.get(parent(path))):
            score = Forward(
                partial(experts.router_scores, caller, self.weights.named[path], run.call), run.precision
            )
            score.reach(())
            if 0 < float(score.result.sum()) < float("inf"):
                return score.result
        self.fallbacks.add("The router's scores could not be read, so a token's experts count alike.")
        return mx.ones(experts.chosen_experts(run.call).shape)

    def _routed(self, path: str, held_out: bool) -> experts.Routed:
        parts: dict[str, list[mx.array]] = defaultdict(list)
        for batch, runs in self._sweep(path, held_out):
            *_, last = runs.values()
            found = {precision.value: rows_of(run.call.x) for precision, run in runs.items()}
            found |= {"routes": experts.chosen_experts(last.call), "scores": self._scores(path, last)}
            weights = batch.weights_of(len(found["routes"]))
            mx.eval(
                found := found | {"tokens": mx.ones(len(found["routes"])) if weights is None else weights}
            )
            for name, array in found.items():
                parts[name].append(array)
        joined = {name: mx.concatenate(arrays) for name, arrays in parts.items()}
        mx.eval(joined := joined if held_out else self.resources.ranks.gather(joined))
        # An error's cost grows with the square of its score. Fitting to that gives worse results.
        scores = np.asarray(joined["scores"]) ** (2 if held_out else 1)
        return experts.Routed(
            {precision: joined[precision.value] for precision in Precision if precision.value in joined},
            np.asarray(joined["routes"]),
            experts.row_weights(scores, np.asarray(joined["tokens"])),
        )

    def linears(self, input_groups: Iterable[list[str]]) -> Iterator[Linears]:
        for moe, siblings in groupby(input_groups, lambda paths: parent(paths[0])):
            routed = cache(partial(self._routed, moe))
            for paths in siblings:
                weights = {path: self.weights.modules[path].weight for path in paths}
                mx.eval(weights)  # a head is still on disk
                if moe not in self.schedule.moe_top_k:
                    tied = hasattr(self.weights.modules[paths[0]], "as_linear")
                    stacked = {path: weight[None] for path, weight in weights.items()}
                    yield Linears(stacked, partial(self._dense_rows, paths[0]), tied)
                    continue
                counts = np.bincount(routed(False).routes.ravel(), minlength=len(weights[paths[0]])).tolist()
                first = self.schedule.first_with_input[paths[0]] == self.schedule.stacks(moe)[0]
                *source, x = routed(False).inputs.values()
                unrouted = InputRows(0, x, source[0] if source else None, None, slice(len(x)))
                rows = partial(_expert_rows, routed, self.weights.named[moe], paths[0], not first)
                yield Linears(weights, rows, counts=counts, unrouted=unrouted if first else None)


def _expert_rows(
    routed: Callable[[bool], experts.Routed],
    moe: nn.Module,
    stack: str,
    with_source: bool,
    chosen: Sequence[int],
    held_out: bool,
) -> Iterator[list[InputRows]]:
    return routed(held_out).rows(moe, stack, chosen, with_source)

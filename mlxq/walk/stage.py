"""Within a block, the batches go one by one to each stop, where a team of modules gets its inputs.

As many as the budget holds wait there, and the others run the block again from its door for the next stop.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.walk import experts
from mlxq.walk.hooks import Role, Run
from mlxq.walk.passes import Pass
from mlxq.walk.resources import Resources
from mlxq.walk.schedule import Schedule, expert_banks, out_of_step, parent
from mlxq.walk.subject import Batch, Rows, Stop
from mlxq.walk.weights import Weights, rows_of


@dataclass(frozen=True)
class Stage:
    path: str
    batches: Sequence[tuple[Batch, dict[Role, Pass]]]
    """Those that wait at its door."""
    schedule: Schedule
    weights: Weights
    resources: Resources
    fallbacks: set[str]

    def _sweep(self, stop: str, held_out: bool) -> Iterator[tuple[Batch, dict[Role, Run]]]:
        """Bring each batch in turn to `stop`."""
        order, held = self.schedule.order, self.resources.budget.held
        states = sum(one.state.nbytes for _, passes in self.batches for one in passes.values())
        before = order[order.index(self.path) : order.index(stop)] if stop in order else ()
        banks = expert_banks(self.weights.model)
        # A bank that a pass went through alone would decode every expert for that pass.
        room = held * (not any(parent(path) in banks for path in before))
        for batch, passes in self.batches:
            if batch.held_out != held_out:
                continue
            with ExitStack() as present:
                for one in passes.values():
                    present.enter_context(one.present())
                runs = {role: one.outer if stop == self.path else one.enter() for role, one in passes.items()}
                if not all(run.reach({stop}) for run in runs.values()):
                    raise out_of_step(self.schedule.subject, self.path)
                yield batch, runs
                own = sum(one.state.nbytes for one in passes.values())
                room -= (size := own + sum(run.call.x.nbytes for run in runs.values()))
                # With room for fewer than half of the batches, holding any would save little time.
                for one in passes.values() if room < 0 or size * states > 2 * held * own else ():
                    one.leave()

    def _dense_rows(self, stop: str, _: Sequence[int], held_out: bool) -> Iterator[list[Rows]]:
        start = 0
        for batch, runs in self._sweep(stop, held_out):
            *source, x = (rows_of(run.call.x) for run in runs.values())
            if source and source[0].shape != x.shape:
                raise out_of_step(self.schedule.subject, self.path)
            weights = batch.weights_of(len(x))
            yield [Rows(0, x, source[0] if source else None, weights, slice(start, start := start + len(x)))]

    def _scores(self, path: str, run: Run) -> mx.array:
        if parent(path) != self.path and (caller := run.calls.get(parent(path))):
            score = Run(partial(experts.router_scores, caller, self.weights.named[path], run.call), run.role)
            score.reach(())
            if 0 < float(score.result.sum()) < float("inf"):
                return score.result
        self.fallbacks.add("The router's scores could not be read, so a token's experts count alike.")
        return mx.ones(experts.chosen_experts(run.call).shape)

    def _routed(self, path: str, held_out: bool) -> experts.Routed:
        parts: dict[str, list[mx.array]] = defaultdict(list)
        for batch, runs in self._sweep(path, held_out):
            *_, last = runs.values()
            found = {role.value: rows_of(run.call.x) for role, run in runs.items()}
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
            {role: joined[role.value] for role in Role if role.value in joined},
            np.asarray(joined["routes"]),
            experts.row_weights(scores, np.asarray(joined["tokens"])),
        )

    def stops(self, teams: Iterable[list[str]]) -> Iterator[Stop]:
        for bank, siblings in groupby(teams, lambda team: parent(team[0])):
            routed = cache(partial(self._routed, bank))
            for team in siblings:
                weights = {path: self.weights.modules[path].weight for path in team}
                mx.eval(weights)  # a head is still on disk
                if bank not in self.schedule.banks:
                    tied = hasattr(self.weights.modules[team[0]], "as_linear")
                    stacked = {path: weight[None] for path, weight in weights.items()}
                    yield Stop(stacked, partial(self._dense_rows, team[0]), tied)
                    continue
                counts = np.bincount(routed(False).routes.ravel(), minlength=len(weights[team[0]])).tolist()
                first = self.schedule.leaders[team[0]] == self.schedule.stacks(bank)[0]
                *source, x = routed(False).inputs.values()
                unrouted = Rows(0, x, source[0] if source else None, None, slice(len(x)))
                rows = partial(_expert_rows, routed, self.weights.named[bank], team[0])
                yield Stop(weights, rows, counts=counts, unrouted=unrouted if first else None)


def _expert_rows(
    routed: Callable[[bool], experts.Routed],
    bank: nn.Module,
    stack: str,
    chosen: Sequence[int],
    held_out: bool,
) -> Iterator[list[Rows]]:
    return routed(held_out).rows(bank, stack, chosen)

"""Calibration of a bank of experts, each on the tokens that are routed to it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.calibration.lockstep import Call, Lockstep, Site, intercepted
from mlxq.calibration.statistics import Solved, moments, rows_of, solve_team
from mlxq.calibration.walk import arrays_in
from mlxq.checkpoint.survey import is_expert_stack
from mlxq.grid import Grid
from mlxq.solvers.plain import nonzero

PRIOR_TOKENS = 3072
"""Every expert starts from this many tokens' worth of what is known without its own."""

BUDGET_BYTES = 2 << 30
"""For the experts that are solved together. One expert is always taken, whatever it needs."""

_MOST_WEIGHTS = 1 << 22
"""A larger batch than this is no faster."""


def experts_at_once(rows: int, width: int, tokens: int) -> int:
    """How many experts of `rows` x `width` and `tokens` tokens fit the budget, with the solver's copies."""
    each = 4 * (8 * width * width + 8 * rows * width + 4 * tokens * width)
    return max(1, min(BUDGET_BYTES // each, 2 * _MOST_WEIGHTS // (rows * width)))


def indices_of(call: Call) -> mx.array:
    return call.args[1] if len(call.args) > 1 else call.kwargs["indices"]


def router_scores(caller: Call, bank: nn.Module, call: Call) -> mx.array:
    """How much of each chosen expert's output reaches its caller's: [..., k].

    The scores are local to the caller, but they are the derivative of its output by the bank's.
    """

    def with_output(y: mx.array) -> mx.array:
        with intercepted([Site("", bank)], lambda *_: y):
            output = caller.run()
        return (output[0] if isinstance(output, tuple) else output).sum()

    slope = mx.grad(with_output)(mx.ones((*indices_of(call).shape, call.x.shape[-1])))
    return mx.abs(slope[..., :: max(1, slope.shape[-1] // 16)]).mean(-1)


def row_weights(scores: mx.array, tokens: mx.array, power: int = 1) -> mx.array:
    """Weights [T, k] of mean 1 for a bank's rows: the weights of `tokens` [T], shared out by router score."""
    weights = (scores if 0 < float(scores.sum()) < float("inf") else mx.ones_like(scores)) ** power
    weights = weights * (tokens[:, None] / nonzero(weights.sum(-1, keepdims=True)))
    return weights / nonzero(weights.mean())


def block_stops(
    block: str,
    calls: Sequence[Call],
    models: Sequence[Mapping[str, nn.Module]],
    teams: Mapping[str, list[str]],
    banks: Mapping[str, nn.Module],
) -> Iterator[tuple[str, list[Call], list[mx.array]]]:
    """Run a block's `calls` to their end, pausing at each team's first module or at its bank.

    `models` holds the modules, by path, of each model that has calls. At a bank, the router scores [T, k]
    of the last model's calls come too.
    """
    wanted = {parent for path in teams if (parent := path.rpartition(".")[0]) in banks}
    callers = {path.rpartition(".")[0] for path in wanted} - {block}
    paths = [path for path in teams if path.rpartition(".")[0] not in wanted] + [*wanted, *callers]
    own = slice(len(calls) - len(calls) // len(models), None)
    held: dict[str, list[Call]] = {}
    with Lockstep(
        [call.run for call in calls], [Site(p, model[p]) for model in models for p in paths]
    ) as run:
        for path, inner in run:
            if path in callers:
                held[path] = inner[own]
            elif path in wanted:
                around = held.pop(path.rpartition(".")[0], None)
                scores = [
                    router_scores(around[i], models[-1][path], call)
                    if around
                    else mx.ones(indices_of(call).shape)
                    for i, call in enumerate(inner[own])
                ]
                for part in scores:
                    mx.eval(part)
                yield path, inner, [rows_of(part) for part in scores]
            else:
                yield path, inner, []
    for call, output in zip(calls, run.results, strict=True):
        call.output = output
        mx.eval(arrays_in(output))


@dataclass(frozen=True)
class Routing:
    """The tokens of several batches, and the experts [T, k] that each goes to."""

    x: mx.array
    experts: np.ndarray

    @staticmethod
    def of(calls: Sequence[Call]) -> "Routing":
        chosen = [np.asarray(indices_of(call)).reshape(-1, indices_of(call).shape[-1]) for call in calls]
        return Routing(mx.concatenate([rows_of(call.x) for call in calls]), np.concatenate(chosen))

    def rows(self, tokens: np.ndarray) -> mx.array:
        """With no tokens, one row for the bank's code to run on, which counts for nothing."""
        return self.x[mx.array(tokens if len(tokens) else [0])]

    def slots(self, expert: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that go to `expert`, and which of their k choices it is."""
        tokens, choices = np.nonzero(self.experts == expert)
        return tokens, choices


def stacks_of(path: str, bank: nn.Module) -> dict[str, nn.Module]:
    parts = {f"{path}.{name}": part for name, part in bank.items() if isinstance(part, nn.Module)}
    return {name: part for name, part in parts.items() if is_expert_stack(part)}


def expert_passes(bank: nn.Module, inputs: Sequence[mx.array]) -> list[Callable[[], mx.array]]:
    """The bank's own code on rows [n, D] for one expert each. Whoever answers its stacks picks the expert."""
    return [partial(bank, rows, mx.zeros((1, 1), mx.uint32)) for rows in inputs]


def apply_expert(call: Call, weight: mx.array, stack: nn.Module, expert: int) -> None:
    y = rows_of(call.x) @ weight.astype(mx.float32).T
    call.output = (y + stack.bias[expert] if "bias" in stack else y).reshape(*call.x.shape[:-1], len(weight))
    mx.eval(call.output)


def expert_moments(
    x: mx.array, source: mx.array | None, weights: np.ndarray, pooled: mx.array | None
) -> tuple[mx.array, mx.array | None]:
    """`moments` of one expert's first `len(weights)` rows, with a prior.

    `pooled` is the mean of xxᵀ over all tokens, for a stack whose input is the bank's own.
    """
    sources = None if source is None else [rows_of(source)[: len(weights)]]
    h, drift = moments([rows_of(x)[: len(weights)]], sources, [mx.array(weights)])
    if pooled is None:
        energy = mx.diagonal(h) / max(float(weights.sum()), 1.0)
        pooled = mx.diag(energy + energy.mean()) / 2
    return h + PRIOR_TOKENS * pooled, drift


def chunks_of(stacks: Mapping[str, nn.Module], choices: int) -> Iterator[range]:
    shapes = [stack.weight.shape for stack in stacks.values()]
    count = shapes[0][0]
    step = min(experts_at_once(2 * rows, width, choices // count) for _, rows, width in shapes)
    return (range(start, min(start + step, count)) for start in range(0, count, step))


class _Outputs:
    """A bank's output rows, gathered expert by expert."""

    def __init__(self, routing: Routing) -> None:
        self._routing, self._place = routing, np.zeros(routing.experts.shape, np.int32)
        self._parts: list[mx.array] = []

    def add(self, expert: int, tokens: np.ndarray, y: mx.array) -> None:
        row = np.zeros(len(self._place), np.int32)
        row[tokens] = np.arange(len(tokens)) + sum(map(len, self._parts))
        slots = self._routing.slots(expert)
        self._place[slots] = row[slots[0]]
        self._parts.append(rows_of(y))

    def answer(self, calls: Sequence[Call]) -> None:
        rows, start = mx.concatenate(self._parts), 0
        self._parts.clear()
        for call in calls:
            shape = indices_of(call).shape
            end = start + indices_of(call).size // shape[-1]
            call.output = rows[mx.array(self._place[start:end])].reshape(*shape, -1)
            start = end


def solve_bank(
    path: str,
    bank: nn.Module,
    calls: tuple[Sequence[Call], Sequence[Call]],
    importance: mx.array,
    teams: Mapping[str, list[str]],
    grids: Mapping[str, Grid],
    current: Mapping[str, mx.array],
    metric: mx.array | None,
) -> tuple[dict[str, Solved], np.ndarray]:
    """Solve the `teams` of the source's `bank`, and answer `calls`: the source's, then the quantized model's.

    `importance` [T, k] weights the quantized model's rows. `current` holds its stacks as they are now.
    `metric` [D, D] says what an error in the bank's output costs, which is its last stack's.
    Also returns how many tokens each expert saw.
    """
    source, student = Routing.of(calls[0]), Routing.of(calls[1])
    outputs = _Outputs(source), _Outputs(student)
    stacks = stacks_of(path, bank)
    pooled = moments([student.x], None)[0] / len(student.x)
    weights = np.asarray(importance)
    parts: dict[str, list[Solved]] = defaultdict(list)
    for chunk in chunks_of(stacks, student.experts.size):
        slots = [student.slots(e) for e in chunk]
        # The source runs each expert on the quantized model's tokens, then on those that only it sends there.
        both = [
            np.append(s[0], np.setdiff1d(source.slots(e)[0], s[0])) for e, s in zip(chunk, slots, strict=True)
        ]
        tokens = both + [s[0] for s in slots]
        inputs = [(source, student)[i // len(chunk)].rows(t) for i, t in enumerate(tokens)]
        fresh: dict[str, Solved] = {}
        with Lockstep(expert_passes(bank, inputs), [Site(*item) for item in stacks.items()]) as run:
            for turn, (name, inner) in enumerate(run):
                theirs, ours = inner[: len(chunk)], inner[len(chunk) :]
                if name in teams:
                    hs, drifts = zip(
                        *(
                            expert_moments(call.x, call0.x, weights[slot], None if turn else pooled)
                            for call, call0, slot in zip(ours, theirs, slots, strict=True)
                        ),
                        strict=True,
                    )
                    metrics = {name: metric} if metric is not None and turn == len(stacks) - 1 else {}
                    team = {p: stacks[p].weight[chunk.start : chunk.stop] for p in teams[name]}
                    fresh |= solve_team(team, grids, mx.stack(list(hs)), mx.stack(list(drifts)), metrics)
                    del hs, drifts
                now = (
                    fresh[name].packed.decode() if name in fresh else current[name][chunk.start : chunk.stop]
                )
                for i, e in enumerate(chunk):
                    apply_expert(theirs[i], stacks[name].weight[e], stacks[name], e)
                    apply_expert(ours[i], now[i], stacks[name], e)
        for i, y in enumerate(run.results):
            outputs[i // len(chunk)].add(chunk[i % len(chunk)], tokens[i], y)
        for name, solved in fresh.items():
            parts[name].append(solved)
    for side, pending in zip(outputs, calls, strict=True):
        side.answer(pending)
    counts = np.bincount(student.experts.ravel(), minlength=len(next(iter(stacks.values())).weight))
    return {name: Solved.join(solved) for name, solved in parts.items()}, counts

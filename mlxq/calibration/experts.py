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
from mlxq.checkpoint.survey import is_expert_stack
from mlxq.grid import Grid

PRIOR_TOKENS = 256
"""Every expert starts from this many tokens' worth of what is known without its own."""

SCORE_POWER = 1.0

BUDGET_BYTES = 2 << 30
"""For the experts that are solved together. One expert is always taken, whatever it needs."""

_MOST_WEIGHTS = 1 << 22
"""A larger batch than this is no faster."""


def experts_at_once(rows: int, width: int, tokens: int) -> int:
    """How many experts of `rows` x `width` with `tokens` tokens each fit the budget, with the solver's copies."""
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


@dataclass(frozen=True)
class Routing:
    """The tokens of several batches, and the experts [T, k] that each goes to."""

    x: mx.array
    experts: np.ndarray

    @staticmethod
    def of(calls: Sequence[Call]) -> "Routing":
        chosen = [np.asarray(indices_of(call)).reshape(-1, indices_of(call).shape[-1]) for call in calls]
        return Routing(mx.concatenate([rows_of(call.x) for call in calls]), np.concatenate(chosen))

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


def with_prior(h: mx.array, pooled: mx.array | None, mass: float) -> mx.array:
    """`pooled` is the mean of xxᵀ over all tokens, where the stack's input is the bank's own."""
    if pooled is not None:
        return h + PRIOR_TOKENS * pooled
    energy = mx.diagonal(h) / max(mass, 1.0)
    return h + mx.diag(PRIOR_TOKENS * (energy + energy.mean()) / 2)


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
) -> tuple[dict[str, Solved], np.ndarray]:
    """Solve the `teams` of the source's `bank`, and answer `calls`: the source's, then the quantized model's.

    `importance` [T, k] weights the quantized model's rows. `current` holds its stacks as they are now.
    Also returns how many tokens each expert saw.
    """
    source, student = Routing.of(calls[0]), Routing.of(calls[1])
    outputs = _Outputs(source), _Outputs(student)
    stacks = stacks_of(path, bank)
    pooled = moments([student.x], None)[0] / len(student.x)
    weights = np.asarray(importance / importance.mean())
    parts: dict[str, list[Solved]] = defaultdict(list)
    for chunk in chunks_of(stacks, student.experts.size):
        slots = [student.slots(e) for e in chunk]
        # The source runs each expert on the quantized model's tokens, then on those that only it sends there.
        both = [
            np.append(s[0], np.setdiff1d(source.slots(e)[0], s[0])) for e, s in zip(chunk, slots, strict=True)
        ]
        tokens = both + [s[0] for s in slots]
        # An expert with no tokens runs on one, which counts for nothing.
        inputs = [
            (source, student)[i // len(chunk)].x[mx.array(t if len(t) else [0])] for i, t in enumerate(tokens)
        ]
        fresh: dict[str, Solved] = {}
        with Lockstep(expert_passes(bank, inputs), [Site(*item) for item in stacks.items()]) as run:
            for turn, (name, inner) in enumerate(run):
                theirs, ours = inner[: len(chunk)], inner[len(chunk) :]
                if turn == 0:
                    entrance = ours[0].x
                if name in teams:
                    hs, drifts = [], []
                    for call, call0, slot in zip(ours, theirs, slots, strict=True):
                        n, w = len(slot[0]), weights[slot]
                        h, drift = moments([rows_of(call.x)[:n]], [rows_of(call0.x)[:n]], [mx.array(w)])
                        hs.append(with_prior(h, pooled if ours[0].x is entrance else None, float(w.sum())))
                        drifts.append(drift)
                    team = {p: stacks[p].weight[chunk.start : chunk.stop] for p in teams[name]}
                    fresh |= solve_team(team, grids, mx.stack(hs), mx.stack(drifts))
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

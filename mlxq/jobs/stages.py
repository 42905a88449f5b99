"""What each stage of a job costs, from shapes alone.

The memory terms follow the arrays that `walk`, `measure` and `solvers` hold. Their factors were fitted to
`scripts/benchmark_memory.py`, which shows when a change there has outdated them.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from mlxq.checkpoint.facts import attention_heads, experts_per_token
from mlxq.corpus.tokens import window_length
from mlxq.device import on_cpu
from mlxq.distil.labels import PASS_TOKENS
from mlxq.distil.text import STEP_TOKENS
from mlxq.distil.writing import writing_sizes
from mlxq.layout import ModuleInfo
from mlxq.methods.tuned import GRADIENT_TOKENS
from mlxq.recipe import Plan, Row
from mlxq.solvers.calibrated import MOST_BITS
from mlxq.walk.budget import Budget, batch_tokens

_FLOAT = 4
_TRIED_EXPERTS = 8


@dataclass(frozen=True)
class Stage:
    memory: float
    """The most bytes held at once."""
    disk: float = 0
    """Bytes of saved states."""
    flops: float = 0
    """Of matrix products."""
    steps: float = 0
    """Elementwise operations, each on one value."""
    launches: float = 0
    traffic: float = 0
    """Bytes read from disk or written to it."""


@dataclass(frozen=True)
class _Team:
    """Modules of one block that share their input: [experts, rows, width] together."""

    experts: int
    rows: int
    width: int
    alone: bool
    fan: int
    """How many of its experts a token goes to."""

    @property
    def square(self) -> int:
        return _FLOAT * self.width**2


def is_calibrated(row: Row) -> bool:
    """Whether calibration would round this module. Only a trace of the model can be sure."""
    module, grid = row.module, row.grid
    if not grid or grid.mode != "affine" or grid.bits > MOST_BITS or row.lossless:
        return False
    return _is_walked(module) and not (module.stored and module.stored.bits <= grid.bits)


def _is_walked(module: ModuleInfo) -> bool:
    stacked_heads = len(module.shape) > 2 and module.role != "experts"
    return not (module.is_part or stacked_heads or (module.role == "embedding" and not module.tied))


def block_of(path: str) -> str:
    """The start of a path as far as its first number, or "" outside the blocks."""
    return match[0] if (match := re.match(r".*?\.\d+\.", path)) else ""


class Shapes:
    """A plan as a walk meets it, with `tokens` of calibration text."""

    def __init__(self, plan: Plan, config: dict[str, Any], tokens: int) -> None:
        self.plan, self.tokens, self._window = plan, tokens, window_length(config)
        self._top_k = experts_per_token(config)
        self._heads = attention_heads(config) or 1
        blocks = defaultdict(list)
        for row in plan.rows:
            if not row.module.is_part:
                blocks[block_of(row.module.path)].append(row)
        self._outside, self._blocks = blocks.pop("", []), list(blocks.values())
        inner = [row.module for rows in self._blocks for row in rows]
        self._width = max((row.module.shape[-1] for row in self._outside if row.module.role), default=1)
        self._words = max((row.module.shape[0] for row in self._outside), default=1)
        self._widest = max((max(m.shape[-2:]) * self._fan(m) for m in inner), default=1)
        self._active = sum(math.prod(m.shape[-2:]) * self._fan(m) for m in inner)
        self.routed = any(module.role == "experts" and len(module.shape) > 2 for module in inner)
        self._stored = sum(row.module.nbytes(None) for row in plan.rows)

    def _fan(self, module: ModuleInfo) -> int:
        stack = math.prod(module.shape[:-2])
        return min(stack, self._top_k) if module.role == "experts" else stack

    def _teams(self, modules: Iterable[ModuleInfo]) -> list[_Team]:
        teams = defaultdict(list)
        for module in modules:
            parent, _, name = module.path.rpartition(".")
            teams[parent, module.shape[-1], bool(re.match("o_|out|down", name))].append(module)
        return [
            _Team(
                math.prod(m.shape[:-2]),
                sum(o.shape[-2] for o in team),
                m.shape[-1],
                len(team) == 1,
                self._fan(m),
            )
            for team in teams.values()
            for m in team[:1]
        ]

    def _batch(self, tokens: int) -> int:
        return min(tokens, max(self._window, batch_tokens(self._widest) // self._window * self._window))

    def _resident(self, rows: Iterable[Row], rounded: bool) -> int:
        """A block's weights as stored, and perhaps as rounded."""
        return sum(row.module.nbytes(None) + rounded * row.nbytes for row in rows)

    def _forward(self, budget: Budget, tokens: int, roles: int) -> float:
        """What the batches hold within a block, with the weights that are decoded for them."""
        largest = max((math.prod(r.module.shape[-2:]) for rows in self._blocks for r in rows), default=0)
        block = max((sum(row.module.size for row in rows) for rows in self._blocks), default=0)
        decoded = min(budget.held, roles * _FLOAT * block) + 2 * _FLOAT * min(largest, budget.piece)
        one = _FLOAT * self._batch(tokens) * (4 * self._widest + 8 * self._width + self._heads * self._window)
        if self.routed:
            outputs = _FLOAT * tokens * self._width * self._top_k
            waiting = 3 * min(outputs, max(budget.held, 2 * block), budget.work // 3)
            waiting += roles * _FLOAT * tokens * self._width
        else:
            stops = (roles * _FLOAT * tokens * (self._width + n) for n in (0, self._width, self._widest))
            waiting = max((min(budget.held, size) for size in stops if size <= 2 * budget.held), default=0)
        return decoded + one + waiting

    def _states(self, budget: Budget, roles: int) -> tuple[float, float]:
        """Bytes of hidden states in memory, and on disk. Openings add a sixteenth to the tokens."""
        states = roles * _FLOAT * self._width * self.tokens * 17 / 16
        return min(states, budget.states), max(0, states - budget.states)

    def _with_cache(self, budget: Budget, memory: float) -> float:
        return memory + min(budget.cache, memory / 2) * on_cpu()

    def reading(self, budget: Budget) -> Stage:
        """Checking every tensor, plain rounding, and the reload at the end."""
        rows = self.plan.rows
        # A stack of experts is joined from its parts, and a fused tensor is read whole.
        tensor = max(
            (r.module.nbytes(None) * (len(r.module.shape) - 1) + 2 * r.nbytes for r in rows), default=0
        )
        chunk = 12 * min(1 << 22, max((row.module.size for row in rows), default=0))
        block = max((sum(row.nbytes for row in rows) for rows in self._blocks), default=0)
        reload = block + sum(row.nbytes for row in self._outside)
        memory = self._with_cache(budget, max(tensor + chunk, reload))
        size = self.plan.layout.size
        return Stage(
            memory, steps=8 * size, launches=size / 5e4, traffic=2 * self._stored + 3 * self.plan.nbytes
        )

    def scoring(self) -> int:
        """The memory of the closing check of quality, which is left out where that is not there."""
        block = max((self._resident(rows, True) for rows in self._blocks), default=0)
        return block + self._resident(self._outside, True) + 12 * _FLOAT * min(1 << 23, 1024 * self._words)

    def _walking(self, budget: Budget, solving: bool) -> Stage:
        """The source and the quantized model with the solver, or the source alone with a search's trials."""
        roles, tokens = 1 + solving, self.tokens
        forward, (states, parked) = self._forward(budget, tokens, roles), self._states(budget, roles)
        tables = sum(row.module.nbytes(None) for row in self._outside if row.module.role == "embedding")
        peak = flops = steps = launches = 0.0
        for rows in [*self._blocks, self._outside]:
            wanted = (r.module for r in rows if (is_calibrated(r) if solving else _is_walked(r.module)))
            teams = self._teams(wanted)
            weights = self._resident(rows, solving) if teams or rows is not self._outside else 0
            weights += tables * (rows is not self._outside)
            peak = max(peak, weights + forward)
            for team in teams:
                experts = team.experts if solving else min(team.experts, _TRIED_EXPERTS)
                at_once = min(
                    experts,
                    budget.experts_at_once(team.rows, team.width) * budget.solvers(team.rows, team.width),
                )
                narrow = team.alone and team.experts == 1 and 2 * team.rows < team.width
                drift = solving * (_FLOAT * team.rows * team.width if narrow else team.square)
                solved = team.rows if solving else 2 * 5 * 3 * 48
                piece = _FLOAT * min(solved * team.width, budget.piece)
                measuring = at_once * (2 * team.square + 2 * drift)
                solver = at_once * (drift + max(3 * team.square, 2 * team.square + 8 * piece))
                peak = max(peak, weights + max(forward + measuring, forward / 2 + solver))
                rows_seen = tokens * team.fan * experts / team.experts
                flops += rows_seen * (1.25 * team.width**2 + 2 * drift / _FLOAT * (1 + narrow))
                flops += experts * team.width**2 * ((0.7 if solving else 2) * team.width + 9 * solved)
                steps += experts * team.width * (200 * solved + 30 * team.width) + 12 * rows_seen * team.width
                launches += 6 * team.width * -(-experts // at_once) * -(-solved * team.width // budget.piece)
        passes = roles * tokens * (1.1 if forward < budget.held else 2)
        flops += passes * 2 * self._active
        steps += (
            passes
            * len(self._blocks)
            * (8 * self._widest + 20 * self._width + 3 * self._heads * self._window)
        )
        return Stage(self._with_cache(budget, peak + states), parked, flops, steps, launches, self._stored)

    def calibrating(self, budget: Budget) -> Stage:
        return self._walking(budget, solving=True)

    def seeing(self, budget: Budget) -> Stage:
        """Calibration on images, during which the vision tower stays in memory."""
        stage, tower = self.calibrating(budget), [r for r in self.plan.rows if r.module.role == "vision"]
        weights = sum(row.module.nbytes(None) + row.nbytes * bool(row.grid) for row in tower)
        return replace(stage, memory=stage.memory + weights)

    def trying(self, budget: Budget) -> Stage:
        return self._walking(budget, solving=False)

    def gradients(self, budget: Budget, covariances: bool) -> Stage:
        """The backward pass of `tuned`, or that of a search on a quarter as many tokens."""
        tokens = min(self.tokens, GRADIENT_TOKENS) if covariances else max(self._window, self.tokens // 4)
        batch = max(self._window, self._batch(tokens) // 2)
        block = max((self._resident(rows, False) for rows in self._blocks), default=0)
        outside = self._resident(self._outside, False)
        squares = [
            sum(
                _FLOAT * r.module.shape[-2] ** 2
                for r in rows
                if r.module.shape[-2] <= min(8192, 2 * self._width)
            )
            for rows in (self._blocks if covariances else ())
        ]
        backward = _FLOAT * batch * (14 * self._widest + 30 * self._width + 4 * self._heads * self._window)
        logits = 10 * _FLOAT * min(1 << 23, batch * self._words)
        states = _FLOAT * tokens * self._width
        work = max(logits, block + backward + 2 * max(squares, default=0))
        memory = outside + min(states, budget.states) + self._forward(budget, batch, 1) / 2 + work
        disk = states * (len(self._blocks) + 3) + sum(squares)
        flops = tokens * (8 * self._active + 6 * self._words * self._width + sum(squares) / 2)
        steps = tokens * (len(self._blocks) * (40 * self._widest + 80 * self._width) + 40 * self._words)
        launches = 500 * len(self._blocks) * tokens / batch
        return Stage(
            self._with_cache(budget, memory), disk, flops, steps, launches, 2 * (self._stored + disk)
        )

    def writing(self, budget: Budget) -> Stage:
        """Self-written text, for which the whole source is in memory."""
        flops = 2 * self.tokens * (self._active + self._words * self._width)
        turns = self._window * -(-self.tokens // (32 * self._window))
        return Stage(
            self._stored, 0, flops, turns * self._active / 4, 40 * turns * len(self._blocks), self._stored
        )

    def _student(self) -> int:
        return self.plan.nbytes - sum(self.plan.part_bytes.values())

    def student_writing(self, budget: Budget, tokens: int, cache_bytes: int) -> Stage:
        """Text for distillation, from the quantized model. One window's KV cache takes `cache_bytes`."""
        at_once, caches = writing_sizes(cache_bytes, budget)
        windows = min(at_once, -(-tokens // self._window))
        memory = self._student() + windows * (caches / at_once + 6 * _FLOAT * self._words)
        turns, flops = tokens / windows, 2 * tokens * (self._active + self._words * self._width)
        steps = tokens * (cache_bytes / 4 + 20 * self._words) + turns * self._active / 4
        return Stage(self._with_cache(budget, memory), 0, flops, steps, 40 * turns * len(self._blocks))

    def labelling(self, budget: Budget, tokens: int) -> Stage:
        """The source's pass over that text, while the quantized model waits in memory."""
        at_once = min(tokens, PASS_TOKENS)
        states, labels = _FLOAT * self._width * at_once, _FLOAT * self._width * tokens
        block = max((self._resident(rows, False) for rows in self._blocks), default=0)
        weights = self._student() + block + self._resident(self._outside, False)
        memory = weights + min(states, budget.states) + self._forward(budget, self._batch(at_once), 1)
        steps = (
            tokens * len(self._blocks) * (8 * self._widest + 20 * self._width + self._heads * self._window)
        )
        traffic = self._stored * -(-tokens // at_once) + labels
        launches = 100 * len(self._blocks) * tokens / self._batch(at_once)
        return Stage(
            self._with_cache(budget, memory),
            labels + states,
            2 * tokens * self._active,
            steps,
            launches,
            traffic,
        )

    def distilling(self, budget: Budget, tokens: int) -> Stage:
        """Training holds the quantized model, RMSprop's state, the source's head and one block's work."""
        trained = [row for rows in (*self._blocks, self._outside) for row in rows if is_calibrated(row)]
        values = sum(2 * row.module.size // row.grid.group_size for row in trained if row.grid)
        ends = self._resident(self._outside, False) + sum(
            _FLOAT * (row.module.size * (5 if is_calibrated(row) else 1) + min(row.module.size, budget.piece))
            for row in self._outside
            if _is_walked(row.module)
        )
        # A block's weights, their gradients, a product of both, and the next block; then its activations.
        block = max(
            sum(4 * r.module.size + 6 * STEP_TOKENS * self._fan(r.module) * r.module.shape[-2] for r in rows)
            for rows in self._blocks or [self._outside]
        )
        logits, inputs = 8 * min(budget.piece, STEP_TOKENS * self._words), STEP_TOKENS * self._width
        # A trained value is a float32 with a mean square, and during a check also has its stored form.
        memory = (
            self._student() + 10 * values + ends + _FLOAT * (max(block, logits) + inputs * len(self._blocks))
        )
        count, size = tokens / STEP_TOKENS, self.plan.layout.size
        flops = tokens * (8 * self._active + 6 * self._words * self._width)
        steps = tokens * (len(self._blocks) * (25 * self._widest + 50 * self._width) + 15 * self._words)
        # The labels, and the saved and the best state, each beside its successor.
        disk = _FLOAT * self._width * tokens + 18 * values
        launches = 400 * count * len(self._blocks)
        return Stage(self._with_cache(budget, memory), disk, flops, steps + 8 * count * size, launches, disk)

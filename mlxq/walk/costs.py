"""What each phase of a job costs, from shapes alone.

The memory terms follow the arrays that `walk` and `solvers` hold. Their factors were fitted to
`scripts/benchmark_memory.py`, which shows when a change there has outdated them.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from mlxq.device import on_cpu
from mlxq.layout import ModuleInfo, block_prefix
from mlxq.recipe import Plan, Row
from mlxq.solvers.calibrated import MOST_BITS
from mlxq.source.facts import attention_heads, experts_per_token, window_length
from mlxq.walk.budget import Budget, batch_tokens
from mlxq.walk.gradients import GRADIENT_TOKENS

FLOAT = 4
_TRIED_EXPERTS = 8


@dataclass(frozen=True)
class Cost:
    memory: float
    """The most bytes held at once."""
    disk: float = 0
    """Bytes of saved states."""
    flops: float = 0
    """Of matrix products."""
    traffic: float = 0
    """Bytes read from disk or written to it."""


Phase = Callable[[Budget], Cost]


@dataclass(frozen=True)
class _InputGroup:
    """Modules of one block that share their input: [experts, rows, width] together."""

    experts: int
    rows: int
    width: int
    alone: bool
    fan: int
    """How many of its experts a token goes to."""

    @property
    def square(self) -> int:
        return FLOAT * self.width**2


def may_be_calibrated(row: Row) -> bool:
    """Whether calibration would round this module. Only a trace of the model can be sure."""
    module, grid = row.module, row.grid
    if not grid or grid.mode != "affine" or grid.bits > MOST_BITS or row.lossless:
        return False
    return is_walked(module) and not (module.stored and module.stored.bits <= grid.bits)


def is_walked(module: ModuleInfo) -> bool:
    stacked_heads = len(module.shape) > 2 and module.role != "experts"
    return not (module.is_part or stacked_heads or (module.role == "embedding" and not module.tied))


class CostModel:
    """Memory, disk and FLOPs of each phase of the work on a plan, with `tokens` of text."""

    def __init__(self, plan: Plan, config: dict[str, Any], tokens: int) -> None:
        self.plan, self.tokens, self._window = plan, tokens, window_length(config)
        self._top_k = experts_per_token(config)
        self._heads = attention_heads(config) or 1
        blocks = defaultdict(list)
        for row in plan.rows:
            if not row.module.is_part:
                blocks[block_prefix(row.module.path)].append(row)
        self._outside, self._blocks = blocks.pop("", []), list(blocks.values())
        inner = [row.module for rows in self._blocks for row in rows]
        self._width = max((row.module.shape[-1] for row in self._outside if row.module.role), default=1)
        self._words = max((row.module.shape[0] for row in self._outside), default=1)
        self._widest = max((max(m.shape[-2:]) * self._fan(m) for m in inner), default=1)
        self._active = sum(math.prod(m.shape[-2:]) * self._fan(m) for m in inner)
        self._stored = sum(row.module.nbytes(None) for row in plan.rows)

    def _fan(self, module: ModuleInfo) -> int:
        stack = math.prod(module.shape[:-2])
        return min(stack, self._top_k) if module.role == "experts" else stack

    def _input_groups(self, modules: Iterable[ModuleInfo]) -> list[_InputGroup]:
        input_groups = defaultdict(list)
        for module in modules:
            parent, _, name = module.path.rpartition(".")
            input_groups[parent, module.shape[-1], bool(re.match("o_|out|down", name))].append(module)
        return [
            _InputGroup(
                math.prod(m.shape[:-2]),
                sum(o.shape[-2] for o in group),
                m.shape[-1],
                len(group) == 1,
                self._fan(m),
            )
            for group in input_groups.values()
            for m in group[:1]
        ]

    def _batch(self, tokens: int) -> int:
        return min(tokens, max(self._window, batch_tokens(self._widest) // self._window * self._window))

    def _resident(self, rows: Iterable[Row], rounded: bool) -> int:
        """Bytes of a block's weights as stored, and perhaps also as rounded."""
        return sum(row.module.nbytes(None) + rounded * row.nbytes for row in rows)

    def _forward_memory(self, budget: Budget, tokens: int, roles: int) -> float:
        """Bytes of the activations within a block, and of the weights decoded for them."""
        largest = max((math.prod(r.module.shape[-2:]) for rows in self._blocks for r in rows), default=0)
        block = max((sum(row.module.size for row in rows) for rows in self._blocks), default=0)
        decoded = min(budget.held, roles * FLOAT * block) + 2 * FLOAT * min(largest, budget.piece)
        one = FLOAT * self._batch(tokens) * (4 * self._widest + 8 * self._width + self._heads * self._window)
        if self.plan.layout.has_experts:
            outputs = FLOAT * tokens * self._width * self._top_k
            waiting = 3 * min(outputs, max(budget.held, 2 * block), budget.work // 3)
            waiting += roles * FLOAT * tokens * self._width
        else:
            stops = (roles * FLOAT * tokens * (self._width + n) for n in (0, self._width, self._widest))
            waiting = max((min(budget.held, size) for size in stops if size <= 2 * budget.held), default=0)
        return decoded + one + waiting

    def _states(self, budget: Budget, roles: int) -> tuple[float, float]:
        """Bytes of hidden states in memory, and on disk. Openings add a sixteenth to the tokens."""
        states = roles * FLOAT * self._width * self.tokens * 17 / 16
        return min(states, budget.states), max(0, states - budget.states)

    def _with_cache(self, budget: Budget, memory: float) -> float:
        return memory + min(budget.cache, memory / 2) * on_cpu()

    def rtn_cost(self, budget: Budget) -> Cost:
        """The cost of checking every tensor, of plain rounding, and of the reload at the end."""
        rows = self.plan.rows
        # A stack of experts is joined from its parts, and a fused tensor is read whole.
        tensor = max(
            (r.module.nbytes(None) * (len(r.module.shape) - 1) + 2 * r.nbytes for r in rows), default=0
        )
        chunk = 12 * min(1 << 22, max((row.module.size for row in rows), default=0))
        block = max((sum(row.nbytes for row in rows) for rows in self._blocks), default=0)
        reload = block + sum(row.nbytes for row in self._outside)
        memory = self._with_cache(budget, max(tensor + chunk, reload))
        return Cost(memory, traffic=2 * self._stored + 3 * self.plan.nbytes)

    def scoring_memory(self) -> int:
        """Bytes for the closing check of quality, which is skipped if the budget lacks them."""
        block = max((self._resident(rows, True) for rows in self._blocks), default=0)
        return block + self._resident(self._outside, True) + 12 * FLOAT * min(1 << 23, 1024 * self._words)

    def _walk_cost(self, budget: Budget, solving: bool) -> Cost:
        """The cost of one pass over the blocks, either to calibrate or to run a search's trials."""
        roles, tokens = 1 + solving, self.tokens
        forward, (states, parked) = self._forward_memory(budget, tokens, roles), self._states(budget, roles)
        tables = sum(row.module.nbytes(None) for row in self._outside if row.module.role == "embedding")
        peak = flops = 0.0
        for rows in [*self._blocks, self._outside]:
            wanted = (r.module for r in rows if (may_be_calibrated(r) if solving else is_walked(r.module)))
            input_groups = self._input_groups(wanted)
            weights = self._resident(rows, solving) if input_groups or rows is not self._outside else 0
            weights += tables * (rows is not self._outside)
            peak = max(peak, weights + forward)
            for group in input_groups:
                experts = group.experts if solving else min(group.experts, _TRIED_EXPERTS)
                at_once = min(
                    experts,
                    budget.experts_at_once(group.rows, group.width) * budget.solvers(group.rows, group.width),
                )
                narrow = group.alone and group.experts == 1 and 2 * group.rows < group.width
                drift = solving * (FLOAT * group.rows * group.width if narrow else group.square)
                solved = group.rows if solving else 2 * 5 * 3 * 48
                piece = FLOAT * min(solved * group.width, budget.piece)
                measuring = at_once * (2 * group.square + 2 * drift)
                solver = at_once * (drift + max(3 * group.square, 2 * group.square + 8 * piece))
                peak = max(peak, weights + max(forward + measuring, forward / 2 + solver))
                rows_seen = tokens * group.fan * experts / group.experts
                flops += rows_seen * (1.25 * group.width**2 + 2 * drift / FLOAT * (1 + narrow))
                flops += experts * group.width**2 * ((0.7 if solving else 2) * group.width + 9 * solved)
        passes = roles * tokens * (1.1 if forward < budget.held else 2)
        flops += passes * 2 * self._active
        return Cost(self._with_cache(budget, peak + states), parked, flops, self._stored)

    def calibration_cost(self, budget: Budget) -> Cost:
        return self._walk_cost(budget, solving=True)

    def image_cost(self, budget: Budget) -> Cost:
        """Calibration on images, during which the vision tower stays in memory."""
        stage, tower = self.calibration_cost(budget), [r for r in self.plan.rows if r.module.role == "vision"]
        weights = sum(row.module.nbytes(None) + row.nbytes * bool(row.grid) for row in tower)
        return replace(stage, memory=stage.memory + weights)

    def search_cost(self, budget: Budget) -> Cost:
        return self._walk_cost(budget, solving=False)

    def gradient_cost(self, budget: Budget, covariances: bool) -> Cost:
        """The backward pass of `tuned`, or that of a search on a quarter as many tokens."""
        tokens = min(self.tokens, GRADIENT_TOKENS) if covariances else max(self._window, self.tokens // 4)
        batch = max(self._window, self._batch(tokens) // 2)
        block = max((self._resident(rows, False) for rows in self._blocks), default=0)
        outside = self._resident(self._outside, False)
        squares = [
            sum(
                FLOAT * r.module.shape[-2] ** 2
                for r in rows
                if r.module.shape[-2] <= min(8192, 2 * self._width)
            )
            for rows in (self._blocks if covariances else ())
        ]
        backward = FLOAT * batch * (14 * self._widest + 30 * self._width + 4 * self._heads * self._window)
        logits = 10 * FLOAT * min(1 << 23, batch * self._words)
        states = FLOAT * tokens * self._width
        work = max(logits, block + backward + 2 * max(squares, default=0))
        memory = outside + min(states, budget.states) + self._forward_memory(budget, batch, 1) / 2 + work
        disk = states * (len(self._blocks) + 3) + sum(squares)
        flops = tokens * (8 * self._active + 6 * self._words * self._width + sum(squares) / 2)
        return Cost(self._with_cache(budget, memory), disk, flops, 2 * (self._stored + disk))

    def sampling_cost(self, budget: Budget) -> Cost:
        """The cost of having the source write its own text, for which it is whole in memory."""
        flops = 2 * self.tokens * (self._active + self._words * self._width)
        return Cost(self._stored, 0, flops, self._stored)

"""What each phase of distillation costs, from shapes alone."""

from mlxq.methods.distilled.labels import PASS_TOKENS
from mlxq.methods.distilled.sampling import sampling_sizes
from mlxq.methods.distilled.text import STEP_TOKENS
from mlxq.walk.budget import Budget
from mlxq.walk.costs import FLOAT, Cost, CostModel, is_walked, may_be_calibrated


class TrainingCostModel(CostModel):
    """The costs of distillation, where `tokens` is the number that are trained on."""

    @property
    def _student(self) -> int:
        return self.plan.nbytes - sum(self.plan.part_bytes.values())

    def writing_cost(self, budget: Budget, written: int, cache_bytes: int) -> Cost:
        """The quantized model writes some tokens of the text. One window's KV cache takes `cache_bytes`."""
        at_once, caches = sampling_sizes(cache_bytes, budget)
        windows = min(at_once, -(-written // self._window))
        memory = self._student + windows * (caches / at_once + 6 * FLOAT * self._words)
        flops = 2 * written * (self._active + self._words * self._width)
        return Cost(self._with_cache(budget, memory), 0, flops)

    def labelling_cost(self, budget: Budget) -> Cost:
        """The source's pass over that text, while the quantized model waits in memory."""
        at_once = min(self.tokens, PASS_TOKENS)
        states, labels = FLOAT * self._width * at_once, FLOAT * self._width * self.tokens
        block = max((self._resident(rows, False) for rows in self._blocks), default=0)
        weights = self._student + block + self._resident(self._outside, False)
        memory = weights + min(states, budget.states) + self._forward_memory(budget, self._batch(at_once), 1)
        traffic = self._stored * -(-self.tokens // at_once) + labels
        return Cost(
            self._with_cache(budget, memory), labels + states, 2 * self.tokens * self._active, traffic
        )

    def training_cost(self, budget: Budget) -> Cost:
        """Training holds the quantized model, RMSprop's state, the source's head and one block's work."""
        trained = [row for rows in (*self._blocks, self._outside) for row in rows if may_be_calibrated(row)]
        values = sum(2 * row.module.size // row.grid.group_size for row in trained if row.grid)
        ends = self._resident(self._outside, False) + sum(
            FLOAT
            * (row.module.size * (5 if may_be_calibrated(row) else 1) + min(row.module.size, budget.piece))
            for row in self._outside
            if is_walked(row.module)
        )
        # A block's weights, their gradients, a product of both, and the next block; then its activations.
        block = max(
            sum(4 * r.module.size + 6 * STEP_TOKENS * self._fan(r.module) * r.module.shape[-2] for r in rows)
            for rows in self._blocks or [self._outside]
        )
        logits, inputs = 8 * min(budget.piece, STEP_TOKENS * self._words), STEP_TOKENS * self._width
        # A trained value is a float32 with a mean square, and during a check also has its stored form.
        memory = (
            self._student + 10 * values + ends + FLOAT * (max(block, logits) + inputs * len(self._blocks))
        )
        flops = self.tokens * (8 * self._active + 6 * self._words * self._width)
        # The labels, and the saved and the best state, each beside its successor.
        disk = FLOAT * self._width * self.tokens + 18 * values
        return Cost(self._with_cache(budget, memory), disk, flops, disk)

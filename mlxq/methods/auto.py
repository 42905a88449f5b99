"""The `auto` method: calibrated rounding, then a short distillation where it pays and the memory allows."""

from typing import Any

from mlxq.corpus.calibration import CALIBRATION_TOKENS
from mlxq.errors import MlxqError
from mlxq.methods.calibrated import Calibrated
from mlxq.methods.distilled.method import Distilled
from mlxq.output.results import Done, Result, Results
from mlxq.progress import Progress, notice
from mlxq.walk.budget import Budget, Resources
from mlxq.walk.costs import Phase
from mlxq.walk.estimate import estimate
from mlxq.wording import size_text

COARSE_BITS_PER_WEIGHT = 4
"""A plan of this size or more is not distilled, unless an option of distillation is given."""


class Auto(Distilled):
    """The budget decides only whether training follows, so a stopped run goes on under any budget."""

    @property
    def weighs_outputs(self) -> bool:
        return False

    @property
    def default_tokens(self) -> int:
        return self.request.default_tokens

    @property
    def default_training_tokens(self) -> int:
        return min(self.request.likely_tokens(CALIBRATION_TOKENS), CALIBRATION_TOKENS)

    @property
    def _is_worth_training(self) -> bool:
        asked = self.request.distil_tokens or self.request.train_routers or self._recorded
        return bool(asked) or self.plan.bits_per_weight < COARSE_BITS_PER_WEIGHT

    @property
    def wants_training(self) -> bool:
        return self._is_worth_training and bool(self.lossy)

    def _obstacle(self, exact: bool) -> str | None:
        """Why the model cannot be trained here, as a note for the user."""
        limit = self.request.max_memory or Budget.default().limit
        cost = estimate(self.request.source, super().training_costs(exact), limit, "", self.plan)
        if cost.obstacle:
            needed, allowed = size_text(cost.least_memory), size_text(limit)
            return f"Not distilled, since that needs {needed} of memory, and the budget is {allowed}."
        try:
            _ = self.trainable
        except MlxqError:
            return "Not distilled, since MLX cannot take gradients through this model."
        return None

    @property
    def header(self) -> dict[str, Any]:
        settings = {"tokens": self.training_tokens, "routers": self.trains_routers}
        return {"$distillation": settings} if self.wants_training else {}

    def training_costs(self, exact: bool) -> list[Phase]:
        if not self._is_worth_training:
            return []
        if obstacle := self._obstacle(exact):
            notice(obstacle)
            return []
        return super().training_costs(exact)

    def lighter(self) -> str:
        return Calibrated.lighter(self)

    def distil(self, done: Done, resources: Resources, progress: Progress) -> Results:
        if obstacle := self._obstacle(exact=True):
            yield Result(notes=[obstacle])
        else:
            yield from super().distil(done, resources, progress)


METHOD = Auto

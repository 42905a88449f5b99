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
    def _wants_training(self) -> bool:
        asked = self.request.distil_tokens or self.trains_routers or self._recorded.get("tokens")
        return bool(asked) or self.plan.bits_per_weight < COARSE_BITS_PER_WEIGHT

    def _obstacle(self, exact: bool) -> str | None:
        """Why the model cannot be trained here, as a note for the user."""
        limit = self.request.max_memory or Budget.default().limit
        cost = estimate(self.request.source, super().costs(exact), limit, "", self.plan)
        if cost.obstacle:
            needed = size_text(cost.least_memory)
            return (
                f"Not distilled, since that needs {needed} of memory, and the budget is {size_text(limit)}."
            )
        try:
            _ = self.trainable
        except MlxqError:
            return "Not distilled, since MLX cannot take gradients through this model."
        return None

    @property
    def header(self) -> dict[str, Any]:
        if not (self._wants_training and self.lossy):
            return {}
        return {"$distillation": {"tokens": self.training_tokens, "routers": self.trains_routers}}

    def fingerprint(self) -> list[Any] | None:
        return super().fingerprint() if self._wants_training else Calibrated.fingerprint(self)

    def costs(self, exact: bool) -> list[Phase]:
        start = Calibrated.costs(self, exact)
        if not (start and self._wants_training):
            return start
        if obstacle := self._obstacle(exact):
            notice(obstacle)
        return start if obstacle else super().costs(exact)

    def lighter(self) -> str:
        return Calibrated.lighter(self)

    def distil(self, done: Done, resources: Resources, progress: Progress) -> Results:
        if not self._wants_training:
            return
        if obstacle := self._obstacle(exact=True):
            yield Result(notes=[obstacle])
        else:
            yield from super().distil(done, resources, progress)


METHOD = Auto

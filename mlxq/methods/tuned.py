"""Calibration that also knows which errors reach the logits, and feeds them back across rows."""

from functools import cached_property

from mlxq.corpus.calibration import CalibrationText
from mlxq.methods.calibrated import Calibrated
from mlxq.progress import notice
from mlxq.source.facts import WINDOW


class Tuned(Calibrated):
    @property
    def weighs_outputs(self) -> bool:
        return True

    @cached_property
    def text(self) -> CalibrationText:
        """Of AutoRound's settings in a recipe, only the number of windows has a meaning here."""
        recipe, recorded = self.request.recipe, self.request.recorded_calibration
        settings = dict(recipe.tuning) if recipe else {}
        if "nsamples" in settings:
            recorded.setdefault("tokens", settings.pop("nsamples") * WINDOW)
        if settings:
            notice(f"The tuned method takes no gradient steps, so it does not use {', '.join(settings)}.")
        return self.read_text(recorded)


METHOD = Tuned

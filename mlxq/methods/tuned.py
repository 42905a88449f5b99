"""Calibration that also knows which errors reach the logits, and feeds them back across rows."""

from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from mlxq.measure.gradients import measure_sensitivities
from mlxq.measure.sensitivity import load_sensitivities
from mlxq.methods.calibrated import Metrics
from mlxq.progress import Progress
from mlxq.walk.resources import Resources
from mlxq.walk.schedule import Schedule

GRADIENT_TOKENS = 16384
"""The most tokens of the backward pass."""


def output_metrics(
    schedule: Schedule, windows: mx.array, resources: Resources, folder: Path, progress: Progress
) -> Callable[[str], Metrics]:
    """The `metrics` of `calibrate`, measured into `folder`."""
    sample = windows[:: -(-windows.size // GRADIENT_TOKENS)]
    measure_sensitivities(schedule, sample, resources, folder, True, progress)

    def metrics(stage: str) -> Metrics:
        seen = load_sensitivities(folder, stage) if stage in schedule.blocks else {}
        return {path: found.covariance for path, found in seen.items() if found.covariance is not None}

    return metrics

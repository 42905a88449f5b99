"""Distillation: the calibrated model is trained against its source."""

from mlxq.methods.distilled.method import Distilled as METHOD

__all__ = ["METHOD"]

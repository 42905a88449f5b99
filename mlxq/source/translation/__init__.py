"""The one stage that brings a checkpoint into mlx-lm's terms, before anything else sees it.

The truth about a checkpoint is what transformers computes from it. `translate` finds the config and the
tensors with which stock mlx-lm computes the same. Where none do, it corrects the model that mlx-lm builds.
"""

from mlxq.source.translation.fitting import Translation, Translator

__all__ = ["Translation", "Translator"]

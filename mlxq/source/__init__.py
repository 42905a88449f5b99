"""Finds a model, reads its tensors lazily, and translates it for mlx-lm."""

"""Everything that differs between a GPU and MLX's CPU back end."""

import os

# Hessians need true float32 products. MLX reads this once, at its first product.
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import mlx.core as mx


def on_cpu() -> bool:
    return mx.default_device() == mx.cpu

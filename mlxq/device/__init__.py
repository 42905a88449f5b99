"""Everything that differs between a GPU and MLX's CPU back end."""

import os
import shutil

# Hessians need true float32 products. MLX reads this once, at its first product.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
# Experts give graphs of ever new shapes, which MLX's CUDA back end would otherwise take for a fault.
os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")

import mlx.core as mx


def on_cpu() -> bool:
    return mx.default_device() == mx.cpu


def on_cuda() -> bool:
    return mx.cuda.is_available() and not on_cpu()


def idle_gpu() -> bool:
    """Whether there is an NVIDIA GPU that this build of MLX cannot use."""
    return not mx.cuda.is_available() and shutil.which("nvidia-smi") is not None


def stand_ins() -> bool:
    """Whether code that is tuned for the CPU is in use. `MLXQ_KERNELS=stock` makes a CPU run a GPU's code."""
    return on_cpu() and os.environ.get("MLXQ_KERNELS") != "stock"

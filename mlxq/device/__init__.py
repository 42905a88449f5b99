"""Everything that differs between a GPU and MLX's CPU back end."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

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
    """Whether code that is tuned for a Linux CPU is in use. `MLXQ_KERNELS=stock` runs a GPU's code there."""
    return sys.platform == "linux" and on_cpu() and os.environ.get("MLXQ_KERNELS") != "stock"


@contextmanager
def after_reads() -> Iterator[None]:
    """Build lazy operations on tensors that are still on disk within this, so that they run on the CPU.

    macOS ends GPU work that waits a few seconds for a read. Evaluate the result before the GPU uses it.
    """
    # A new module draws its first weights, which would chain the random state through both devices.
    mx.eval(mx.random.state)
    with mx.stream(mx.cpu):
        yield
    mx.eval(mx.random.state)

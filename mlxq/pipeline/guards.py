"""Context managers for slow jobs: staying awake, notices, faults of the device, and ranks."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from mlxq.device import idle_gpu
from mlxq.device.kernels import without_compiler
from mlxq.errors import MlxqError
from mlxq.progress import each_notice_once, notice
from mlxq.walk.cluster import Cluster, launched_cluster
from mlxq.wording import argument, summary

_OUT_OF_MEMORY = r"out ?of ?memory|insufficient memory|malloc|bad_alloc|unable to allocate|resource limit"
_CUDA = 'pip uninstall -y mlx-cpu mlx-cuda-12 mlx-cuda-13 && pip install "mlx[cuda13]"'
_DEVICE_FAULT = r"metal|cuda|cublas|cudnn|command buffer|\bgpu\b"


@contextmanager
def _awake() -> Iterator[None]:
    """Keep a Mac from idle sleep. `caffeinate` watches this process, so it ends with a killed run too."""
    if sys.platform != "darwin" or not shutil.which("caffeinate"):
        yield
        return
    with subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())]) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def long_run() -> Iterator[None]:
    """Keep the machine awake, give each notice once, and turn a fault of the device into one message.

    It also works as a decorator: `@long_run()`.
    """
    try:
        with _awake(), each_notice_once(), without_compiler():
            if idle_gpu():
                notice(f"This machine has NVIDIA's driver, but MLX has its CPU build. For the GPU: {_CUDA}")
            yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or re.search(_OUT_OF_MEMORY, str(error), re.IGNORECASE):
            raise MlxqError(
                f"The machine ran out of memory ({summary(error, 160)}). Finished work is kept: close other "
                f"programs or give a smaller {argument('max_memory')}, and run this again to go on."
            ) from error
        if re.search(_DEVICE_FAULT, str(error), re.IGNORECASE):
            raise MlxqError(
                f"The GPU failed ({summary(error, 160)}). Finished work is kept: run this again to go on."
            ) from error
        raise


@contextmanager
def shared_run(trust_remote_code: bool) -> Iterator[Cluster]:
    """A `long_run` that the ranks of `mlx.launch` share. Only rank 0 has anything to do within it."""
    with long_run(), launched_cluster(trust_remote_code) as cluster:
        yield cluster

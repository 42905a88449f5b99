"""What this process runs with."""

import os
from importlib.metadata import version

from mlxq.version import __version__


def versions() -> dict[str, str]:
    return {"mlxq": __version__, "mlx": version("mlx"), "mlx-lm": version("mlx-lm")}


def launch_rank() -> int | None:
    """This process's rank, if `mlx.launch` started it."""
    rank = os.environ.get("MLX_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK")
    return int(rank) if rank else None

"""A mixed-precision quantizer and runner for MLX.

The names in `__all__` are the public API; everything else may change. They load on first use, so that
importing mlxq does not import MLX.

    import mlxq

    mlxq.quantize("HuggingFaceTB/SmolLM2-135M-Instruct", "4bit", "mlx_model")
"""

import importlib
from typing import TYPE_CHECKING, Any

from mlxq.errors import MlxqError
from mlxq.version import __version__

if TYPE_CHECKING:
    from mlxq.jobs.evaluate import evaluate
    from mlxq.jobs.export import export
    from mlxq.jobs.inspect import inspect
    from mlxq.jobs.ladder import ladder
    from mlxq.jobs.plan import plan
    from mlxq.jobs.publish import publish
    from mlxq.jobs.quantize import quantize
    from mlxq.jobs.quantize_module import quantize_module
    from mlxq.jobs.recipes import recipes
    from mlxq.jobs.run import chat, generate, serve
    from mlxq.jobs.search import search
    from mlxq.jobs.verify import verify

__all__ = [
    "MlxqError",
    "__version__",
    "chat",
    "evaluate",
    "export",
    "generate",
    "inspect",
    "ladder",
    "plan",
    "publish",
    "quantize",
    "quantize_module",
    "recipes",
    "search",
    "serve",
    "verify",
]

_JOBS = {"chat": "run", "generate": "run", "serve": "run"}
"""The functions that live in a job of another name."""


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mlxq' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mlxq.jobs.{_JOBS.get(name, name)}"), name)

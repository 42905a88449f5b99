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
    from mlxq.api.evaluate import evaluate
    from mlxq.api.export import export
    from mlxq.api.ladder import ladder
    from mlxq.api.plan import plan
    from mlxq.api.publish import publish
    from mlxq.api.quantize import quantize
    from mlxq.api.quantize_module import quantize_module
    from mlxq.api.recipes import recipes
    from mlxq.api.run import chat, generate, serve
    from mlxq.api.search import search
    from mlxq.api.verify import verify
    from mlxq.exporting.inspect import inspect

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

_FILES = {"chat": "run", "generate": "run", "serve": "run"}
"""The functions that live in a file of another name."""


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mlxq' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mlxq.api.{_FILES.get(name, name)}"), name)

"""Say what a file or a folder holds."""

from mlxq.exporting.inspect import inspect

__all__ = ["inspect"]

"""What a format's reader is given, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.packing import Packed
from mlxq.source.tensors import Entry

Tensors = Mapping[str, mx.array]
QuantConfig = dict[str, Any]
"""A config's quantization block."""

FLOATS = ("BF16", "F16", "F32")
WORDS = ("I32", "U32")


@dataclass(frozen=True)
class Encoded:
    """How to make one floating-point tensor from stored ones. It holds no arrays."""

    label: str
    """The format and width, for people."""
    shape: tuple[int, ...]
    parts: tuple[str, ...]
    """The stored tensors that it is made from."""
    decode: Callable[[Tensors], mx.array]
    """The lazy values, in any floating-point dtype."""
    grid: Grid | None = None
    """The MLX grid that holds the same codes, if there is one."""
    packed: Callable[[Tensors, mx.Dtype], Packed] | None = None
    """The codes on `grid`, with scales of the given dtype."""
    dtype: str | None = None
    """The dtype of the floats, where it is not simply the model's."""


@dataclass(frozen=True)
class Headers:
    """What is known of a checkpoint before its weights are read."""

    folder: Path
    entries: Mapping[str, Entry]
    peek: Callable[[str], mx.array | None]
    """The values of a small tensor, or None if its shard is not downloaded yet."""
    shapes: Callable[[], Mapping[str, tuple[int, ...]]]
    """The architecture's own parameters, or nothing if it is unknown."""
    config: QuantConfig
    """The whole of config.json."""

    def stems(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.entries if name.endswith(suffix)]

    def need(self, name: str, dtypes: tuple[str, ...], ndim: int | None = None) -> tuple[int, ...]:
        """The shape of a tensor that the format requires."""
        if name not in self.entries:
            raise self.damaged(name, "is missing")
        entry = self.entries[name]
        if entry.dtype not in dtypes or ndim not in (None, len(entry.shape)) or 0 in entry.shape:
            raise self.damaged(name, f"is {entry.dtype} {list(entry.shape)}, which its format does not allow")
        return entry.shape

    def damaged(self, name: str, fault: str) -> MlxqError:
        return MlxqError(
            f"{self.folder}: {name} {fault}. Check that config.json and the weights belong together, "
            "or give the model's 16-bit original."
        )

    def unsupported(self, variant: str) -> MlxqError:
        return MlxqError(f"{self.folder}: mlxq does not read {variant}. Give the model's 16-bit original.")


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def spread(values: mx.array, times: int, size: int, axis: int = -1) -> mx.array:
    """Each value `times` over along an axis, cut to `size`, since the last group may be short."""
    if times > 1:
        values = mx.repeat(values, times, axis)
    return values if values.shape[axis] == size else mx.split(values, [size], axis)[0]

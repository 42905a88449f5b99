"""The shapes of a model, without its weights: all that a recipe is planned against."""

import math
import re
from dataclasses import dataclass

from mlxq.grid import Grid

PART_ROLES = ("vision", "audio", "mtp")
"""The roles of what is not the text model: towers with their projectors, and multi-token prediction heads."""
ROLES = ("embedding", "head", "attention", "mlp", "experts", "shared_experts", "router", *PART_ROLES)


def block_prefix(path: str) -> str:
    """The start of a path as far as its first number, or "" outside the blocks."""
    return match[0] if (match := re.match(r".*?\.\d+\.", path)) else ""


@dataclass(frozen=True)
class ModuleInfo:
    """A module that has `to_quantized`, under its path after `sanitize()`."""

    path: str
    shape: tuple[int, ...]
    """[outputs, inputs], or [experts, outputs, inputs]."""
    itemsize: int = 2
    role: str | None = None
    """One of `ROLES`, or None for a module that only a path or a pattern can name."""
    tied: bool = False
    """An embedding that is also the output head."""
    stored: Grid | None = None
    """The grid that the module has in an already quantized source."""
    obstacle: str | None = None
    """Why mlx-lm could not run this module once quantized, if it could not."""
    alias: str | None = None
    """Another path under which mlx-vlm looks for the module's entry in config.json."""
    mirrored: bool = False
    """Its scales and biases are stored under `alias` too."""

    @property
    def is_part(self) -> bool:
        return self.role in PART_ROLES

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def nbytes(self, grid: Grid | None) -> int:
        """Bytes of the weight on `grid`, or as it is."""
        if not grid:
            return self.size * self.itemsize
        whole = grid.nbytes(self.shape, self.itemsize)
        return 2 * whole - self.size * grid.bits // 8 if self.mirrored else whole


@dataclass(frozen=True)
class TensorInfo:
    """A tensor that is never quantized: a norm, a bias, a convolution, a router that is a bare array."""

    name: str
    size: int
    nbytes: int
    role: str | None = None


@dataclass(frozen=True)
class Layout:
    modules: tuple[ModuleInfo, ...]
    others: tuple[TensorInfo, ...] = ()

    @property
    def has_experts(self) -> bool:
        """Whether a module is a stack of routed experts."""
        return any(module.role == "experts" and len(module.shape) > 2 for module in self.modules)

    @property
    def size(self) -> int:
        """The number of weights in the model."""
        return sum(m.size for m in self.modules) + sum(t.size for t in self.others)

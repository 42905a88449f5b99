"""What a module is stored as. Plain data; `packing` holds the arrays."""

import math
from dataclasses import dataclass
from typing import Any

AFFINE_BITS = (1, 2, 3, 4, 5, 6, 8)
AFFINE_GROUPS = (32, 64, 128)
MLX_BITS = (2, 3, 4, 5, 6, 8)
"""The affine widths that stock MLX runs."""
GPTQ_BITS = (2, 3, 4, 8)
FLOAT_MODES = {"mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}
"""The only (bits, group size) of each floating-point mode."""


@dataclass(frozen=True)
class Grid:
    """An MLX quantization format. In affine mode `w = scale * code + bias`, per group of a row.

    `symmetric` ties the bias to `-2 ** (bits - 1) * scale`. It constrains the solver, not the format.
    `integer_zero` is GPTQ's grid: a float16 scale, and a bias of `-zero * scale` for a whole zero point.
    Such a bias does not fit 16 bits, so both are held in float32.
    """

    bits: int
    group_size: int = 64
    mode: str = "affine"
    symmetric: bool = False
    integer_zero: bool = False

    @property
    def top(self) -> int:
        """The largest code."""
        return 2**self.bits - 1

    def holds(self, stored: "Grid") -> bool:
        """Whether every weight on `stored` lies on this grid too."""
        if "affine" not in (self.mode, stored.mode):
            return self.mode == stored.mode or (stored.mode, self.mode) == ("mxfp4", "mxfp8")
        finer = self.bits >= stored.bits and stored.group_size % self.group_size == 0
        return self.mode == stored.mode and finer and (stored.symmetric or not self.symmetric)

    def entry(self) -> dict[str, Any]:
        """The keyword arguments of `mx.quantize`, which are also the module's entry in config.json."""
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}

    def nbytes(self, shape: tuple[int, ...], itemsize: int) -> int:
        """Bytes of codes, scales and biases for a weight whose floats take `itemsize` bytes."""
        count = math.prod(shape)
        per_group = 2 * itemsize if self.mode == "affine" else 1
        return count * self.bits // 8 + count // self.group_size * per_group

    def __str__(self) -> str:
        if self.mode != "affine":
            return self.mode
        return f"{self.bits}-bit g{self.group_size}" + (" symmetric" if self.symmetric else "")

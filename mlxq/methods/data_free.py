"""A module's codes from its weights alone: the source's own, an exact fit, or plain rounding."""

from dataclasses import dataclass

import mlx.core as mx

from mlxq.checkpoint.proof import is_lossless
from mlxq.checkpoint.source import Source
from mlxq.errors import SourceError
from mlxq.grid import Grid
from mlxq.packing import Packed
from mlxq.solvers.exact import is_exact, recover_grid
from mlxq.solvers.plain import is_finite, overflows, relative_error, round_plain

_RUINED = 0.2
"""Twenty times the relative squared error that nvfp4 has within the range of its scales."""


@dataclass(frozen=True)
class Solved:
    """The codes of one module, and what the report says of them."""

    packed: Packed
    solver: str
    error: float
    """The squared error of the weight over its squared norm."""
    lossless: bool = False
    output_error: float | None = None
    """The error on the calibration inputs, as a share of plain rounding's."""
    gain: float | None = None

    def figures(self) -> dict[str, str | float]:
        numbers = {"error": self.error, "output_error": self.output_error, "gain": self.gain}
        rounded = {name: float(f"{value:.4g}") for name, value in numbers.items() if value is not None}
        return {"solver": self.solver, "lossless": self.lossless, **rounded}


def require_finite(path: str, packed: Packed) -> None:
    mx.eval(packed.arrays())
    if overflows(packed):
        raise SourceError(
            f"{path} has values so far apart that {packed.grid} overflows {packed.scales.dtype}. "
            "Give it 16 bits in the recipe, or use a bfloat16 copy of the model."
        )


def _on_its_grid(path: str, weight: mx.array, grid: Grid, source: Source | None) -> Solved | None:
    if stored := source and source.stored(path, grid):
        mx.eval(stored.arrays())
    if source and stored and is_lossless(source, path, weight, stored):
        return Solved(stored, "carried", 0.0, lossless=True)
    if (exact := recover_grid(weight, grid)) and is_exact(weight, exact):
        return Solved(exact, "exact", 0.0, lossless=True)
    if near := stored or exact:
        return Solved(near, "carried" if stored else "exact", relative_error(weight, near))
    return None


def _rounded(path: str, weight: mx.array, grid: Grid) -> Solved:
    packed, error = round_plain(weight, grid)
    if grid.mode == "nvfp4" and error > _RUINED:
        raise SourceError(
            f"{path} would be lost ({error:.0%} squared error): its weights are too small or too large "
            "for nvfp4's 8-bit scales, which underflow to zero. Give it mxfp4 or 4 bits in the recipe."
        )
    return Solved(packed, "rtn", error)


def solve_data_free(
    path: str, weight: mx.array, grid: Grid, *, calibrated: bool, source: Source | None = None
) -> Solved | None:
    """None for a module that is to be `calibrated` and does not lie on its grid already."""
    solved = _on_its_grid(path, weight, grid, source)
    if not solved and calibrated:
        if weight.dtype == mx.float16 and not is_finite(weight * 2):  # said now, not after the slow work
            require_finite(path, round_plain(weight, grid)[0])
        return None
    solved = solved or _rounded(path, weight, grid)
    require_finite(path, solved.packed)
    return solved

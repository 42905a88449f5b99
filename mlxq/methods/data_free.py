"""A module's codes from its weights alone: the source's own, an exact fit, or plain rounding."""

import math
from collections.abc import Container

import mlx.core as mx

from mlxq.errors import SourceError
from mlxq.grid import Grid
from mlxq.methods.lossless import read_weight
from mlxq.output.results import Done, Result, Results, Solved
from mlxq.packing import Packed
from mlxq.progress import Progress
from mlxq.solvers.exact import is_exact, recover_grid
from mlxq.solvers.plain import is_finite, overflows, relative_error, round_plain
from mlxq.source.checkpoint import Source
from mlxq.source.proof import is_lossless
from mlxq.walk.budget import Budget

_MAX_NVFP4_ERROR = 0.2
"""Twenty times the relative squared error that nvfp4 has within the range of its scales."""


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
    if grid.mode == "nvfp4" and error > _MAX_NVFP4_ERROR:
        raise SourceError(
            f"{path} would be lost ({error:.0%} squared error): its weights are too small or too large "
            "for nvfp4's 8-bit scales, which underflow to zero. Give it mxfp4 or 4 bits in the recipe."
        )
    return Solved(packed, "rtn", error)


def solve_data_free(
    path: str, weight: mx.array, grid: Grid, *, calibrated: bool, source: Source | None = None
) -> Solved | None:
    """Round a module without data. Returns None if it is left for calibration."""
    solved = _on_its_grid(path, weight, grid, source)
    if not solved and calibrated:
        if weight.dtype == mx.float16 and not is_finite(weight * 2):  # said now, not after the slow work
            require_finite(path, round_plain(weight, grid)[0])
        return None
    solved = solved or _rounded(path, weight, grid)
    require_finite(path, solved.packed)
    return solved


def data_free_pass(
    source: Source, done: Done, later: Container[str], budget: Budget, progress: Progress
) -> Results:
    """Check every tensor that is not `done`, and yield all but the modules in `later` that need rounding."""
    total, read = sum(math.prod(o.shape) for name, o in source.origins.items() if name not in done), 0
    for name, weight in source.read_all(skip=done):
        if mx.get_cache_memory() > budget.cache * 0.75:
            mx.clear_cache()  # a full cache would keep its stale buffers, and drop the ones that recur
        weight, path = read_weight(name, weight), name.removesuffix(".weight")
        if path not in done.grids:
            yield Result(tensors={name: weight})
        elif solved := solve_data_free(
            path, weight, done.grids[path], calibrated=path in later, source=source
        ):
            yield Result({path: solved})
        progress("Reading" if later else "Quantizing", min(read := read + weight.size, total), total)
        del weight

"""The proof of every `lossless` rule, made before any slow work."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import mlx.core as mx

from mlxq.errors import MlxqError, SourceError
from mlxq.grid import AFFINE_BITS, AFFINE_GROUPS, GPTQ_BITS, Grid
from mlxq.packing import Packed
from mlxq.progress import Progress
from mlxq.recipe import Plan, Row, name_paths
from mlxq.solvers.exact import fit_exact
from mlxq.solvers.plain import is_finite
from mlxq.source.checkpoint import Source
from mlxq.source.proof import is_lossless


def read_weight(name: str, array: mx.array) -> mx.array:
    """Evaluate a source tensor, and refuse one that is not finite."""
    mx.eval(array)
    mx.eval(array := mx.contiguous(array))  # or each pass over a slice of a fused tensor would copy it
    # A single number may be a bound for clipping, which is rightly infinite.
    if not is_finite(array) and (array.ndim or mx.isnan(array)):
        raise SourceError(
            f"{name} holds NaN or infinite values. The source is damaged: get it again, or fix it."
        )
    return array


def _is_possible(source: Source | None, path: str, weight: mx.array, grid: Grid) -> bool:
    stored: Packed | None = source.stored(path, grid) if source else None
    mx.eval(stored.arrays() if stored else {})
    if source and stored is not None and is_lossless(source, path, weight, stored):
        return True
    return fit_exact(weight, grid) is not None


def _grids(row: Row, any_bits: bool, any_group: bool) -> Iterator[Grid]:
    """The grids that a lossless rule allows, with the fewest bits first, then the largest groups."""
    assert row.grid
    if row.grid.mode != "affine":
        yield row.grid
        return
    groups = [size for size in reversed(AFFINE_GROUPS) if row.module.shape[-1] % size == 0]
    widths = GPTQ_BITS if row.grid.integer_zero else AFFINE_BITS
    for bits in widths if any_bits else [row.grid.bits]:
        for size in groups if any_group else [row.grid.group_size]:
            yield replace(row.grid, bits=bits, group_size=size)


def _refusal(source: Source | None, row: Row, weight: mx.array) -> MlxqError:
    assert row.grid
    path = row.module.path
    plain = Grid(row.grid.bits, 32, integer_zero=row.grid.integer_zero)
    free = replace(row, grid=plain) if row.module.shape[-1] % 32 == 0 else row
    best = next((grid for grid in _grids(free, True, True) if _is_possible(source, path, weight, grid)), None)
    asked = f"{row.grid.bits} bits" if row.open_group else str(row.grid)
    remedy = (
        f"The fewest exact bits are {best.bits}, in groups of {best.group_size}: ask for that"
        if best
        else "Its weights lie on no grid of up to 8 bits, so only 16 bits would be exact: ask for that"
    )
    return MlxqError(f"{path} cannot be lossless at {asked} (rule {row.rule!r}). {remedy}, or drop lossless.")


def prove_lossless(source: Source, plan: Plan, progress: Progress) -> Plan:
    """Prove the lossless rows, and choose the bits and groups that they left open."""
    return prove_lossless_weights(source.weights, plan, progress, source)


def prove_lossless_weights(
    read: Callable[[], dict[str, mx.array]], plan: Plan, progress: Progress, source: Source | None = None
) -> Plan:
    """`prove_lossless` for any weights. A `source` may hold codes of its own."""
    total = sum(row.module.size for row in plan.rows if row.lossless)
    if not total:
        return plan
    weights = {f"{row.module.path}.weight" for row in plan.rows if row.lossless}
    arrays = {name: array for name, array in read().items() if name in weights}
    rows, kept, done = [], [], 0
    for row in plan.rows:
        if row.lossless:
            path = row.module.path
            weight = read_weight(f"{path}.weight", arrays.pop(f"{path}.weight"))
            options = _grids(row, row.open_bits, row.open_group)
            grid = next((grid for grid in options if _is_possible(source, path, weight, grid)), None)
            if grid is None and not row.open_bits:
                raise _refusal(source, row, weight)
            kept += [path] * (grid is None)
            row = Row(row.module, grid, grid is not None, row.rule)
            done += row.module.size
            progress("Proving lossless", done, total)
        rows.append(row)
    among = [row.module.path for row in rows]
    notes = [f"Left unquantized, since no grid is exact: {name_paths(kept, among)}."] if kept else []
    return Plan(plan.layout, tuple(rows), (*plan.notes, *notes))

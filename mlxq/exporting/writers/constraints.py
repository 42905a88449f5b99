"""A plan, changed to what a GPTQ or AutoRound checkpoint can hold."""

from collections import defaultdict
from dataclasses import replace

from mlxq.exporting.writers.container import WRITERS
from mlxq.exporting.writers.integers import MULTIPLE, block_list, joined_name
from mlxq.exporting.writers.loaders import VLLM_BITS, is_float_in_vllm
from mlxq.exporting.writers.placement import Placement, Unit
from mlxq.grid import GPTQ_BITS, Grid
from mlxq.layout import ModuleInfo
from mlxq.recipe import Plan, Row, name_paths


def _obstacle(module: ModuleInfo, unit: Unit | None) -> str | None:
    """Why the loaders of these formats could not take the module quantized."""
    if module.role == "embedding":
        return "its loaders take no quantized embedding" + ", which is this model's head too" * module.tied
    if module.role == "router":
        return "its loaders keep routers in floating point"
    if module.is_part:
        return "mlxq writes only the text model quantized in this format"
    if not unit:
        return "mlx-lm does not keep the rows of the source's layer, so its codes cannot go back there"
    if module.role != "head" and not all(map(block_list, unit.layers)):
        return "its loaders quantize only the blocks and the head"
    if any(size % MULTIPLE for shape in unit.layers.values() for size in shape):
        return f"its loaders need inputs and outputs in multiples of {MULTIPLE}"
    return None


def _held(grid: Grid, widths: tuple[int, ...], symmetric: bool) -> Grid:
    """The nearest grid of the format that has no fewer bits."""
    bits = min(bits for bits in widths if bits >= grid.bits)
    return Grid(bits, max(grid.group_size, 32), symmetric=symmetric or grid.symmetric, integer_zero=True)


def _change(asked: Grid, grid: Grid, name: str) -> str | None:
    if asked.mode != "affine":
        return f"{name} has no {asked.mode}, so {grid.bits}-bit integers stand in for it"
    if asked.bits != grid.bits:
        lower = " (ask for 4 to save space)" if grid.bits == 8 else ""
        return f"{name} has no {asked.bits}-bit format, so {grid.bits} bits stand in{lower}"
    return None


def _joined_by_vllm(units: list[Unit], architecture: str) -> list[tuple[str, ...]]:
    paths: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for unit in units:
        for joined in dict.fromkeys(joined_name(layer, architecture) for layer in unit.layers):
            paths[joined] += unit.paths
    return list(paths.values())


def _shared(rows: list[Row]) -> list[Row]:
    """The rows of modules that are one layer, all with the finest of their grids."""
    grids = [row.grid for row in rows if row.grid]
    if len(grids) < len(rows):
        return [Row(row.module, None, rule=row.rule) for row in rows]
    finest = replace(
        max(grids, key=lambda grid: grid.bits),
        group_size=min(grid.group_size for grid in grids),
        symmetric=all(grid.symmetric for grid in grids),
    )
    return [Row(row.module, finest, row.lossless, row.rule) for row in rows]


def constrain(plan: Plan, placement: Placement, format: str, vllm: bool) -> Plan:
    """`plan` on grids of integer zeros, with a note on each change. With `vllm`, only on those it loads."""
    name = WRITERS[format].NAME
    units = {path: unit for unit in placement.units for path in unit.paths}
    remarks: dict[str, list[str]] = defaultdict(list)
    rows = {row.module.path: row for row in plan.rows}
    for path, row in rows.items():
        if not row.grid:
            continue
        obstacle = _obstacle(row.module, units.get(path))
        if (
            vllm
            and not obstacle
            and any(is_float_in_vllm(n, placement.architecture) for n in units[path].layers)
        ):
            obstacle = "vLLM takes it in floating point only"
        if obstacle:
            remarks[f"Left unquantized in {name}, since {obstacle}"].append(path)
            rows[path] = Row(row.module, None, rule=row.rule)
            continue
        grid = _held(row.grid, VLLM_BITS[format] if vllm else GPTQ_BITS, vllm)
        if change := _change(row.grid, grid, f"vLLM's {name}" if vllm else name):
            remarks[change].append(path)
        rows[path] = replace(row, grid=grid)
    wholes = {"the source": [unit.paths for unit in placement.units]}
    if vllm:
        wholes["vLLM"] = _joined_by_vllm(placement.units, placement.architecture)
    for where, layers in wholes.items():
        remark = f"One layer in {where}, so the finest format of its parts holds for all"
        for paths in (paths for paths in layers if len(paths) > 1):
            for path, row in zip(paths, _shared([rows[path] for path in paths]), strict=True):
                if row.grid != rows[path].grid:
                    remarks[remark].append(path)
                    rows[path] = row
    notes = [f"{remark}: {name_paths(paths, list(rows))}." for remark, paths in remarks.items()]
    return Plan(plan.layout, tuple(rows.values()), (*plan.notes, *notes))

"""The recipe that loses least at a given size."""

import hashlib
import json
import math
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.calibration.gradients import measure_sensitivities
from mlxq.calibration.schedule import Schedule, schedule
from mlxq.calibration.trials import candidates, measure_harms
from mlxq.checkpoint.source import Source
from mlxq.checkpoint.survey import survey
from mlxq.checkpoint.tensors import read_json
from mlxq.checkpoint.workspace import workspace, write_file
from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.jobs.folder import versions
from mlxq.jobs.inputs import (
    CalibrationText,
    Files,
    PathLike,
    RecipeLike,
    calibration_text,
    choose_method,
    open_inputs,
)
from mlxq.jobs.lossless import settle
from mlxq.layout import Layout, ModuleInfo
from mlxq.progress import Progress, notice, silent
from mlxq.recipe import (
    Plan,
    Recipe,
    Row,
    allocate,
    dump_recipe,
    folded_recipe,
    make_plan,
    name_paths,
    parse_size,
    saliency_report,
)

_PROBE_SHARE = 4
"""For this many calibration windows, one more is held out to weigh the errors on."""

_NEIGHBOURS = (0.8, 0.9, 1.0, 1.1, 1.2)
_SALIENCY_BITS = 4

Harms = dict[str, dict[Grid | None, float]]


@dataclass(frozen=True)
class Search:
    plan: Plan
    recipe: dict[str, Any]
    predicted_kl: float
    neighbours: list[tuple[int, float]]
    """Bytes and predicted KL of the best recipes around the target."""
    harms: Harms
    """By module path and grid, the predicted KL in nats a token."""


def _budget(layout: Layout, bits: float | None, size: int | str | None) -> int:
    if (bits is None) == (size is None):
        raise MlxqError("Give one target: --target-bits, such as 3.5, or --target-size, such as 12GB.")
    if size is not None:
        return parse_size(size) if isinstance(size, str) else size
    assert bits is not None
    if not 0 < bits <= 64:
        raise MlxqError(f"--target-bits is {bits}. Give the bits a weight, such as 3.5.")
    return math.floor(bits * layout.size / 8)


def _measure(
    source: Source, walk: Schedule, text: CalibrationText, calibrated: bool, progress: Progress
) -> dict[str, list[float]]:
    """The harms of `trials`, from the cache if they are there."""
    key = hashlib.sha256(
        json.dumps([source.digest, text.fingerprint(), calibrated, versions()]).encode()
    ).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlxq" / f"search-{key[:24]}"
    if (folder / "harms.json").exists():
        notice("Using the sensitivities that an earlier search measured.")
        return read_json(folder / "harms.json")
    with workspace(folder) as space:
        space.claim(key)
        windows = text.windows(source, space.root, progress)
        if len(windows) < 2:
            windows = windows[:, : windows.shape[1] // 2 * 2].reshape(2, -1)
        held = max(1, len(windows) // (_PROBE_SHARE + 1))
        fit, probe = windows[:-held], windows[-held:]
        measure_sensitivities(source, walk, probe, space.root, False, progress)
        found = measure_harms(
            source, walk, fit if calibrated else fit[:1], probe, calibrated, space.root, progress
        )
        if broken := [path for path, harm in found.items() if not mx.isfinite(harm).all()]:
            space.clear()
            raise MlxqError(f"The sensitivity of {broken[0]} is not finite. Check the source for NaN values.")
        (space.staged / "harms.json").write_text(
            json.dumps({path: harm.tolist() for path, harm in found.items()})
        )
        space.install()
    return read_json(folder / "harms.json")


def _twins(layout: Layout, walk: Schedule) -> list[list[ModuleInfo]]:
    """The modules, with gate and up projections together: siblings of one shape that share their input."""
    sets = defaultdict(list)
    for module in layout.modules:
        paired = module.role in ("mlp", "experts", "shared_experts") and module.path in walk.trace.leaders
        key = module.path.rpartition(".")[0], walk.trace.leaders.get(module.path), module.shape
        sets[key if paired else module.path].append(module)
    return list(sets.values())


def _fixed(base: Plan | None, units: list[list[ModuleInfo]]) -> dict[str, Row]:
    """The rows that are not searched."""
    fixed = {row.module.path: row for row in base.rows if row.rule} if base else {}
    for unit in units:
        pinned = next((fixed[module.path] for module in unit if module.path in fixed), None)
        for module in unit:
            if module.role == "router" or module.obstacle or not candidates(module.shape[-1]):
                fixed.setdefault(module.path, Row(module, None))
            elif pinned:
                fixed.setdefault(module.path, Row(module, pinned.grid))
    return fixed


def _nearest_harm(options: dict[Grid | None, float], grid: Grid | None) -> float:
    """A pinned grid that was not tried counts as the affine one nearest to it."""
    if grid is None:
        return 0.0
    return options[
        min(
            filter(None, options),
            key=lambda g: (abs(g.bits - grid.bits), abs(g.group_size - grid.group_size)),
        )
    ]


def find_recipe(
    source: Source,
    base: Recipe | None,
    target_bits: float | None,
    target_size: int | str | None,
    calibration: Files,
    calibration_tokens: int | None,
    method: str,
    split_gate_up: bool,
    progress: Progress,
) -> Search:
    layout, walk = survey(source), schedule(source)
    budget = _budget(layout, target_bits, target_size)
    pins = settle(source, make_plan(base, layout), progress) if base else None
    units = [[module] for module in layout.modules] if split_gate_up else _twins(layout, walk)
    fixed = _fixed(pins, units)
    units = [unit for unit in units if unit[0].path not in fixed]
    if not units:
        raise MlxqError(
            "The base recipe pins every module, so nothing is left to search. Remove its `*` rule."
        )

    def plan_of(grids: list[Grid | None]) -> Plan:
        rows = fixed | {m.path: Row(m, grid) for unit, grid in zip(units, grids, strict=True) for m in unit}
        return Plan(layout, tuple(rows[module.path] for module in layout.modules))

    def require(smallest: Plan) -> None:
        if budget < smallest.nbytes:
            raise MlxqError(
                f"{source.location.name} cannot be made as small as {budget:,} bytes. The smallest size is "
                f"{smallest.nbytes:,} bytes, {math.ceil(smallest.bits_per_weight * 1000) / 1000} "
                "bits a weight: ask for that or more."
            )

    options: list[list[Grid | None]] = [[*candidates(unit[0].shape[-1]), None] for unit in units]
    require(plan_of([min(grids, key=unit[0].nbytes) for unit, grids in zip(units, options, strict=True)]))
    text = calibration_text(source, calibration, calibration_tokens, {}, extra=1 / _PROBE_SHARE)
    measured = _measure(source, walk, text, method != "rtn", progress)
    harms: Harms = {}
    for module in layout.modules:
        if module.path in measured:
            tried = zip(candidates(module.shape[-1]), measured[module.path], strict=True)
            harms[module.path] = {None: 0.0} | {
                grid: 0.0 if module.stored and source.stored(module.path, grid) else harm
                for grid, harm in tried
            }
    if unseen := [m.path for unit in units for m in unit if m.path not in harms]:
        notice(
            f"No gradient reaches {name_paths(unseen, [m.path for m in layout.modules])}, "
            "so 8 bits are used there."
        )
        options = [
            [candidates(unit[0].shape[-1])[-1]] if unit[0].path in unseen else grids
            for unit, grids in zip(units, options, strict=True)
        ]
        require(plan_of([min(grids, key=unit[0].nbytes) for unit, grids in zip(units, options, strict=True)]))
    choices = [
        [
            (sum(m.nbytes(g) for m in unit), sum(harms.get(m.path, {}).get(g, 0.0) for m in unit))
            for g in grids
        ]
        for unit, grids in zip(units, options, strict=True)
    ]
    rest = sum(row.nbytes for row in fixed.values()) + sum(tensor.nbytes for tensor in layout.others)

    def best(total: int) -> tuple[Plan, float]:
        plan = plan_of([grids[i] for grids, i in zip(options, allocate(choices, total - rest), strict=True)])
        rounded = [row for row in plan.rows if row.module.path in harms and not row.lossless]
        return plan, sum(_nearest_harm(harms[row.module.path], row.grid) for row in rounded)

    least = rest + sum(min(nbytes for nbytes, _ in choice) for choice in choices)
    around = {share: best(int(budget * share)) for share in _NEIGHBOURS if int(budget * share) >= least}
    plan, kl = around[1.0]
    if plan.nbytes < 0.99 * budget:
        notice(
            f"The recipe uses {plan.nbytes / budget:.1%} of the target: "
            "no grid that fits in the rest would help."
        )
    header = {"$description": f"Found by mlxq search: {plan.bits_per_weight:.3f} bits a weight"}
    if source.location.repo:
        header |= {"$model": source.location.repo, "$revision": str(source.location.revision)}
    if method != "calibrated":
        header["$method"] = method
    return Search(
        plan,
        header | folded_recipe(plan),
        kl,
        sorted({p.nbytes: k for p, k in around.values()}.items()),
        harms,
    )


def search(
    model: PathLike | None = None,
    output: PathLike | None = None,
    *,
    target_bits: float | None = None,
    target_size: int | str | None = None,
    recipe: RecipeLike | None = None,
    report: PathLike | None = None,
    method: str | None = None,
    split_gate_up: bool = False,
    calibration: Files = (),
    calibration_tokens: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> Search:
    """Find the recipe with the least predicted KL within a target, and write it to `output`.

    `recipe` pins what it names. `method` is the rounding that `quantize` will use. Sensitivities are
    cached, so another target for the same model and text takes seconds.

        mlxq.search("HuggingFaceTB/SmolLM2-135M-Instruct", "smol.json", target_bits=4.5)
    """
    source, base = open_inputs(model, recipe, revision, trust_remote_code)
    method = choose_method(method, base)
    found = find_recipe(
        source,
        base,
        target_bits,
        target_size,
        calibration,
        calibration_tokens,
        method,
        split_gate_up,
        progress,
    )
    if output is not None:
        write_file(Path(output), dump_recipe(found.recipe))
    if report is not None:
        layout = found.plan.layout
        saliency = {
            path: _nearest_harm(options, Grid(_SALIENCY_BITS)) for path, options in found.harms.items()
        }
        bits = target_bits or 8 * _budget(layout, target_bits, target_size) / layout.size
        write_file(
            Path(report),
            json.dumps(saliency_report(found.plan, saliency, bits, source.location.name), indent=1) + "\n",
        )
    return found

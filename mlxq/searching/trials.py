"""The KL that each grid would cost each module.

A sample of a module's rows is really quantized on every grid, with the statistics of the calibration
windows. The errors are then weighed on other windows, by the gradients of `gradients`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxq.grid import AFFINE_GROUPS, MLX_BITS, Grid
from mlxq.progress import Progress
from mlxq.routing import Routing
from mlxq.solvers.calibrated import MOST_BITS, trial_errors
from mlxq.solvers.exact import fit_exact
from mlxq.solvers.plain import round_plain
from mlxq.walk import store
from mlxq.walk.blocks import Walk
from mlxq.walk.budget import Resources
from mlxq.walk.schedule import Schedule
from mlxq.walk.sensitivity import HEAD, LOOKUPS, Sensitivity, load_sensitivities
from mlxq.walk.statistics import LayerStats, RouteLog, map_layer_stats, squared_norms
from mlxq.walk.walkable import Batch, Linears

_ROWS = 48
_EXPERTS, _EXPERT_ROWS = 8, 16
_NORM_WEIGHTS = 1 << 24

TrialKL = dict[str, mx.array]
"""By module path, the KL in nats a token of each of its `candidates`."""


def candidates(width: int) -> list[Grid]:
    return [Grid(bits, size) for size in AFFINE_GROUPS if width % size == 0 for bits in MLX_BITS]


def _draw(importance: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices at even steps through the summed importance, and the weight that makes their sum unbiased."""
    p = importance.astype(float) + 1e-30
    p /= p.sum()
    chosen = np.minimum(np.searchsorted(np.cumsum(p), (np.arange(count) + 0.5) / count), len(p) - 1)
    return chosen, 1 / (count * p[chosen])


def _errors(rows: mx.array, stats: LayerStats | None) -> mx.array:
    """What quantizing rows [E, R, K] adds to them: [E, candidates, R, K]. With no inputs, rounded plainly."""
    grids, widths = candidates(rows.shape[-1]), [bits for bits in MLX_BITS if bits <= MOST_BITS]
    found: dict[Grid, mx.array] = {}
    for size in {grid.group_size for grid in grids}:
        if stats:
            errors = trial_errors(rows, stats.hessian, size, widths, stats.damping)
            found |= zip((Grid(bits, size) for bits in widths), errors, strict=True)
    on_a_grid = fit_exact(rows, Grid(MOST_BITS, 32)) is not None
    for grid in grids:
        if on_a_grid and fit_exact(rows, grid):
            found[grid] = mx.zeros(rows.shape)
        elif grid not in found:
            found[grid] = round_plain(rows, grid)[0].decode() - rows
    return mx.stack([found[grid] for grid in grids], 1)


def _noise_harms(weight: mx.array, slope: mx.array) -> mx.array:
    """The KL of each grid under plain rounding, whose errors are like independent noise."""
    rows = weight.reshape(-1, weight.shape[-1])
    rows = rows[:: max(1, len(rows) // (4 * _ROWS))]
    return slope / 2 * mx.square(_errors(rows[None], None)[0]).mean((1, 2))


def _sample(weight: mx.array, outputs: np.ndarray, count: int) -> tuple[mx.array, np.ndarray]:
    """Rows of a weight [N, K], drawn by the harm that they may do, and what each one's error counts for."""
    step = max(1, _NORM_WEIGHTS // weight.shape[1])
    parts = (weight[start : start + step].astype(mx.float32) for start in range(0, len(weight), step))
    rows, share = _draw(outputs * np.concatenate([np.asarray(squared_norms(p))[:, 0] for p in parts]), count)
    return weight[mx.array(rows)], outputs[rows] * share


def _try(
    linears: Linears,
    seen: Mapping[str, Sensitivity],
    lookups: Mapping[str, Sensitivity],
    calibrated: bool,
    resources: Resources,
) -> TrialKL:
    paths, count = list(linears.weights), _ROWS if linears.counts is None else _EXPERT_ROWS
    outputs = {path: np.asarray(seen[path].outputs) for path in paths}
    importance = np.sum([g.sum(-1) / (g.sum() + 1e-30) for g in outputs.values()], 0)
    shares = np.bincount(*_draw(importance, _EXPERTS))
    energies = mx.stack([seen[path].tokens for path in paths])
    mx.eval(energies, [lookups[path].slope for path in paths if path in lookups])
    if linears.counts is not None:
        linears.rows((), True)  # routes the held-out batches, before any thread needs them

    def harms_of(stats: LayerStats) -> mx.array:
        samples = [
            [_sample(linears.weights[p][e], outputs[p][e] * shares[e], count) for p in paths]
            for e in stats.experts
        ]
        rows = mx.stack([mx.concatenate([rows for rows, _ in sample]) for sample in samples])
        factors = mx.array(np.array([[factor for _, factor in sample] for sample in samples]), mx.float32)
        # [E, modules, candidates, R, K]
        errors = mx.unflatten(_errors(rows, stats if calibrated else None), 2, (len(paths), -1)).swapaxes(
            1, 2
        )
        mx.eval(errors := mx.contiguous(errors))
        spread, total = mx.zeros(errors.shape[:-1]), mx.zeros(errors.shape[:2])
        for piece in linears.rows(stats.experts, True):
            for part in piece:
                e, share = stats.experts.index(part.expert), energies[:, part.tokens]
                share = share if part.weights is None else share * part.weights
                squares = mx.square(errors[e].flatten(1, 2) @ part.x.T)
                spread[e] += (squares @ share[..., None]).reshape(spread.shape[1:])
                total[e] += share.sum(-1)
            mx.eval(spread, total)
        harms = (spread * (factors / (total[..., None] + 1e-30))[:, :, None]).sum((0, 3)) / 2
        if paths[0] in lookups:
            harms += lookups[paths[0]].slope / 2 * mx.square(errors).mean((0, 3, 4))
        return harms

    harms = mx.stack(map_layer_stats(harms_of, linears, np.flatnonzero(shares).tolist(), resources)).sum(0)
    return dict(zip(paths, harms, strict=True))


def measure_harms(
    schedule: Schedule,
    batches: Sequence[Batch],
    calibrated: bool,
    resources: Resources,
    folder: Path,
    progress: Progress,
) -> tuple[TrialKL, dict[str, Routing]]:
    """Walk the source. `folder` holds its sensitivities on the held-out batches, and this walk's progress.

    A module that no gradient reaches is left out. Also returns the routing of the MoE layers.
    """
    head, lookups = (load_sensitivities(folder, name) for name in (HEAD, LOOKUPS))
    harms: TrialKL = {}
    with Walk(schedule, batches, resources, schedule.first_with_input) as walk:
        weights = {p: m for p, m in walk.weights.modules.items() if candidates(m.weight.shape[-1])}

        def plain(block: str | None, seen: Mapping[str, Sensitivity]) -> TrialKL:
            left = (p for p in weights if schedule.owners[p] == block and p in seen and p not in harms)
            return {path: _noise_harms(weights[path].weight, seen[path].slope) for path in left}

        log = RouteLog(walk)
        for number, stage in enumerate(walk, 1):
            file = store.file_of(folder, f"harms-{stage}")
            found = resources.ranks.exchange(store.load_named(file) if file.exists() else {})[0]
            if not found:
                seen = load_sensitivities(folder, stage) if stage in schedule.blocks else head
                input_groups = (
                    [p for p in paths if p in weights and p in seen]
                    for paths in walk.input_groups.get(stage, ())
                )
                walk.input_groups[stage] = [paths for paths in input_groups if paths]
                for linears in walk.linears():
                    harms |= (found := found | _try(linears, seen, lookups, calibrated, resources))
                store.save_named(file, found := found | plain(stage, seen))
            harms |= found
            progress("Trying grids", number, len(walk.stages))
        return harms | plain(None, head | lookups), log.routing()

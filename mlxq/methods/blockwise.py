"""The source and the model quantized so far go through each block side by side, and each module is
rounded for the inputs that it will really get."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import cast

import mlx.core as mx

from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.methods.data_free import require_finite
from mlxq.output.results import MIN_EXPERT_TOKENS, Result, Solved
from mlxq.packing import Packed, take_packed
from mlxq.progress import Progress
from mlxq.solvers.calibrated import output_gain, restore_gain, solve
from mlxq.solvers.plain import nonzero, relative_error
from mlxq.walk.blocks import Walk
from mlxq.walk.budget import Resources
from mlxq.walk.gradients import GRADIENT_TOKENS, measure_sensitivities
from mlxq.walk.ranks import Ranks
from mlxq.walk.schedule import Schedule
from mlxq.walk.sensitivity import load_sensitivities
from mlxq.walk.statistics import LayerStats, RouteLog, map_layer_stats
from mlxq.walk.walkable import Batch, Linears
from mlxq.wording import argument

Metrics = Mapping[str, mx.array]
"""By module path: what an error in its outputs costs, [N, N]."""


def output_metrics(
    schedule: Schedule, windows: mx.array, resources: Resources, progress: Progress
) -> Callable[[str], Metrics]:
    """The `metrics` of `calibrate`, from a backward pass whose results stay in the folder of `resources`."""
    folder, sample = cast(Path, resources.folder), windows[:: -(-windows.size // GRADIENT_TOKENS)]
    measure_sensitivities(schedule, sample, resources, folder, True, progress)

    def metrics(stage: str) -> Metrics:
        seen = load_sensitivities(folder, stage) if stage in schedule.blocks else {}
        return {path: found.covariance for path, found in seen.items() if found.covariance is not None}

    return metrics


def _joint(metrics: list[mx.array | None]) -> mx.array | None:
    """Scale each metric to a mean diagonal of 1, then join them block-diagonally."""
    known = [metric / nonzero(mx.diagonal(metric).mean()) for metric in metrics if metric is not None]
    if len(known) < len(metrics):
        return None
    ends = list(accumulate(map(len, known)))
    return mx.concatenate(
        [mx.pad(m, [(0, 0), (end - len(m), ends[-1] - end)]) for m, end in zip(known, ends, strict=True)]
    )


def solve_linears(
    weights: Mapping[str, mx.array],
    stats: LayerStats,
    grids: Mapping[str, Grid],
    metrics: Metrics,
    piece: int,
) -> dict[str, mx.array]:
    """Solve weights [E, N, K] that share their inputs. Those on one grid go through the solver as one.

    Returns, under each path, its packed arrays and `figures` [E, 4]: the loss, plain rounding's, the gain,
    and whether that could not be restored.
    """
    alike, found = defaultdict(list), dict[str, mx.array]()
    for path, weight in weights.items():
        alike[grids[path], weight.dtype].append(path)
    for (grid, _), paths in alike.items():
        stacked, metric = (
            mx.concatenate([weights[p] for p in paths], 1),
            _joint(list(map(metrics.get, paths))),
        )
        solution = solve(
            stacked, stats.hessian, stats.input_error, grid, metric, stats.damping, piece, stats.repair
        )
        for path, end in zip(paths, accumulate(weights[path].shape[1] for path in paths), strict=True):
            own = solution.take(slice(end - weights[path].shape[1], end))
            packed, unrestored = restore_gain(
                own.packed, output_gain(weights[path], own.packed, stats.hessian)
            )
            figures = (
                own.loss.sum(1),
                own.plain_loss.sum(1),
                output_gain(weights[path], packed, stats.hessian),
            )
            arrays = packed.arrays() | {"figures": mx.stack([*figures, unrestored], 1)}
            found |= {f"{path}.{name}": array for name, array in arrays.items()}
        mx.eval(found)
    return found


def _solve(
    linears: Linears, grids: Mapping[str, Grid], metrics: Metrics, resources: Resources, result: Result
) -> None:
    """Round one group of linears into `result`. Ranks share out experts, but not a dense module."""
    ranks = Ranks() if linears.counts is None else resources.ranks
    mx.eval(dict(metrics))

    def solve_chunk(stats: LayerStats) -> dict[str, mx.array]:
        chunk = slice(stats.experts[0], stats.experts[-1] + 1)
        weights = {path: weight[chunk] for path, weight in linears.weights.items()}
        return solve_linears(weights, stats, grids, metrics, resources.budget.piece)

    parts = map_layer_stats(solve_chunk, linears, ranks.share(range(linears.shape[0])), resources)
    found = ranks.gather(
        {name: mx.concatenate([part[name] for part in parts]) for name in next(iter(parts), ())}
    )
    mx.eval(found)
    for path, weight in linears.weights.items():
        packed = take_packed(found, path, grids[path])
        if linears.counts is None:
            packed, weight = packed.map(lambda array: array[0]), weight[0]
        loss, plain, gain, unrestored = found[f"{path}.figures"].mean(0).tolist()
        require_finite(path, packed)
        alike = (other for other in linears.weights if grids[other] == grids[path])
        result.modules[path] = Solved(
            packed,
            "tuned" if all(other in metrics for other in alike) else "calibrated",
            relative_error(weight, packed),
            output_error=loss / plain if plain else 1.0,
            gain=gain,
        )
        if unrestored:
            result.notes.append(f"The gain of {path} was not restored, since its scales would overflow.")
    if linears.counts is not None and linears.unrouted is not None:
        result.experts += len(linears.counts)
        result.undersampled += sum(count < MIN_EXPERT_TOKENS for count in linears.counts)


def _from_first_rank(
    ranks: Ranks, done: Mapping[str, Packed], grids: Mapping[str, Grid]
) -> dict[str, Packed]:
    shared = {}
    for path, grid in grids.items():
        own = {f"{path}.{name}": array for name, array in done[path].arrays().items()} if path in done else {}
        for array in own.values():
            mx.eval(array)
        shared[path] = take_packed(ranks.exchange(own)[0], path, grid)
    return shared


def calibrate(
    schedule: Schedule,
    batches: Sequence[Batch],
    grids: Mapping[str, Grid],
    done: dict[str, Packed],
    resources: Resources,
    progress: Progress,
    metrics: Callable[[str], Metrics] | None = None,
    logs_routes: bool = False,
) -> Iterator[Result]:
    """Round the modules of `grids` that are not `done`, with one result for each stage that has some.

    The batches go through finished blocks again, which solves nothing. `done` may be lazy, and is emptied
    on the way; only the first rank needs it. `metrics` gives those of a stage's modules. With
    `logs_routes`, the last result has the routing of the MoE layers.
    """
    flags = resources.ranks.exchange({"done": mx.array([path in done for path in grids])})[0]["done"].tolist()
    known = {path: grid for (path, grid), flag in zip(grids.items(), flags, strict=True) if flag}

    def earlier(block: str | None) -> dict[str, Packed]:
        own = {path: grid for path, grid in known.items() if schedule.owners.get(path, "") == block}
        return _from_first_rank(resources.ranks, {path: done.pop(path) for path in own if path in done}, own)

    with Walk(schedule, batches, resources, grids.keys() - known.keys(), compare=True) as walk:
        walk.weights.rounded |= earlier(None)
        stages = max((i + 1 for i, stage in enumerate(walk.stages) if stage in walk.input_groups), default=0)
        # Finished blocks pass quickly, and would spoil the time left.
        finished = min((i for i, stage in enumerate(walk.stages) if stage in walk.input_groups), default=0)
        progress("Calibrating", finished, stages)
        log, steps = RouteLog(walk) if logs_routes and schedule.moe_top_k else None, iter(walk)
        for number, stage in zip(range(1, stages + 1), steps, strict=False):
            walk.weights.rounded |= earlier(stage)
            result, guide = Result(), metrics(stage) if metrics and stage in walk.input_groups else {}
            try:
                for linears in walk.linears():
                    _solve(linears, grids, guide, resources, result)
                    walk.weights.rounded |= {path: result.modules[path].packed for path in linears.weights}
            except FloatingPointError as error:
                remedy = f"Check the source, or use {argument('method', 'rtn')}."
                raise MlxqError(f"{stage} cannot be calibrated: {error}. {remedy}") from None
            result.notes = sorted({*result.notes, *walk.fallbacks})
            if log and number == stages:
                deque(steps, 0)  # the batches have yet to go through this stage and any later one
                result.routing = log.routing()
            if result.modules:
                yield result
            progress("Calibrating", max(number, finished), stages)

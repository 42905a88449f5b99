"""The KL that each grid would cost each module.

A sample of a module's rows is really quantized on every grid, with the statistics of the calibration
windows. The errors are then weighed on other windows, by the gradients of `gradients`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.calibration import experts, store, walk
from mlxq.calibration.gradients import HEAD, LOOKUPS, Sensitivities
from mlxq.calibration.lockstep import Call, Lockstep, Site
from mlxq.calibration.openings import Batches
from mlxq.calibration.schedule import Schedule
from mlxq.calibration.statistics import TIED_DAMPING, moments, rows_of
from mlxq.checkpoint.source import Source
from mlxq.checkpoint.survey import quantizable
from mlxq.device.kernels import batch_kernels
from mlxq.grid import AFFINE_GROUPS, Grid
from mlxq.progress import Progress
from mlxq.solvers.calibrated import MOST_BITS, trial_errors
from mlxq.solvers.exact import fit_exact
from mlxq.solvers.hessian import DAMPING
from mlxq.solvers.plain import round_plain

BITS = (2, 3, 4, 5, 6, 8)

_ROWS = 48
_EXPERTS, _EXPERT_ROWS = 8, 16

Harms = dict[str, mx.array]
"""By module path, the KL in nats a token of each of its `candidates`."""


def candidates(width: int) -> list[Grid]:
    return [Grid(bits, size) for size in AFFINE_GROUPS if width % size == 0 for bits in BITS]


def _draw(importance: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices at even steps through the summed importance, and the weight that makes their sum unbiased."""
    p = importance.astype(float) + 1e-30
    p /= p.sum()
    chosen = np.minimum(np.searchsorted(np.cumsum(p), (np.arange(count) + 0.5) / count), len(p) - 1)
    return chosen, 1 / (count * p[chosen])


def _errors(rows: mx.array, h: mx.array | None, damping: float = DAMPING) -> mx.array:
    """What quantizing rows [E, R, K] adds to them: [E, candidates, R, K]. With no `h`, by plain rounding."""
    grids = candidates(rows.shape[-1])
    found: dict[Grid, mx.array] = {}
    for size in {grid.group_size for grid in grids} if h is not None else ():
        widths = [bits for bits in BITS if bits <= MOST_BITS]
        found |= zip(
            (Grid(bits, size) for bits in widths), trial_errors(rows, h, size, widths, damping), strict=True
        )
    on_a_grid = fit_exact(rows, Grid(MOST_BITS, 32)) is not None
    for grid in grids:
        if on_a_grid and fit_exact(rows, grid):
            found[grid] = mx.zeros(rows.shape)
        elif grid not in found:
            found[grid] = round_plain(rows, grid)[0].decode() - rows
    return mx.stack([found[grid] for grid in grids], 1)


def _noise_harms(weight: mx.array, slope: mx.array) -> mx.array:
    """For plain rounding, whose errors are like independent noise."""
    rows = weight.reshape(-1, weight.shape[-1])
    rows = rows[:: max(1, len(rows) // (4 * _ROWS))]
    return slope / 2 * mx.square(_errors(rows[None], None)[0]).mean((1, 2))


class _Trials:
    def __init__(self, model: nn.Module, schedule: Schedule, calibrated: bool, batches: Batches) -> None:
        self.schedule, self.calibrated, self.batches = schedule, calibrated, batches
        self.fit = len(batches.arrays)
        """The first `fit` passes are calibration windows; the rest are those of the gradients."""
        self.modules, self.banks = dict(model.named_modules()), walk.expert_banks(model)
        self.weights = {p: m.weight for p, m in quantizable(model).items() if candidates(m.weight.shape[-1])}

    def team(
        self,
        weights: Mapping[str, mx.array],
        outputs: Mapping[str, np.ndarray],
        h: mx.array,
        probes: Sequence[mx.array],
        tokens: Mapping[str, Sequence[mx.array]],
        damping: float = DAMPING,
    ) -> tuple[Harms, Harms]:
        """The harms of weights [E, N, K] with one input, and the mean squared error of a weight.

        `probes` and `tokens` hold each expert's held-out rows and their |g|².
        """
        count = _ROWS if len(h) == 1 else _EXPERT_ROWS
        samples, factors = [], {}
        for path, weight in weights.items():
            norms = np.asarray(mx.square(weight.astype(mx.float32)).mean(-1))
            draws = [_draw(g * norm, count) for g, norm in zip(outputs[path], norms, strict=True)]
            samples.append(mx.stack([weight[e][mx.array(rows)] for e, (rows, _) in enumerate(draws)]))
            factors[path] = np.stack(
                [outputs[path][e][rows] * share for e, (rows, share) in enumerate(draws)]
            )
        errors = _errors(mx.concatenate(samples, 1), h if self.calibrated else None, damping)
        harms, variances = {}, {}
        for i, path in enumerate(weights):
            own = errors[:, :, i * count : (i + 1) * count]
            harms[path], variances[path] = mx.zeros(own.shape[1]), mx.square(own).mean((0, 2, 3))
            for e, (x, share) in enumerate(zip(probes, tokens[path], strict=True)):
                spread = (share / (share.sum() + 1e-30)) @ mx.square(x @ own[e].flatten(0, 1).T)
                harms[path] += spread.reshape(-1, count) @ mx.array(factors[path][e], mx.float32) / 2
            mx.eval(harms[path])
        return harms, variances

    def dense(
        self, team: list[str], calls: Sequence[Call], seen: Sensitivities, lookups: Sensitivities
    ) -> Harms:
        h, _ = moments(
            [call.x for call in calls[: self.fit]], None, self.batches.split(self.batches.weights())
        )
        harms, variances = self.team(
            {path: self.weights.pop(path)[None] for path in team},
            {path: np.asarray(seen[f"outputs:{path}"]) for path in team},
            h[None],
            [mx.concatenate([rows_of(call.x) for call in calls[self.fit :]])],
            {path: [seen[f"tokens:{path}"]] for path in team},
            TIED_DAMPING if f"slope:{team[0]}" in lookups else DAMPING,
        )
        return {path: harms[path] + lookups.get(f"slope:{path}", 0) / 2 * variances[path] for path in team}

    def bank(
        self,
        path: str,
        calls: Sequence[Call],
        scores: list[mx.array],
        teams: Mapping[str, list[str]],
        seen: Sensitivities,
    ) -> Harms:
        fit, probe = experts.Routing.of(calls[: self.fit]), experts.Routing.of(calls[self.fit :])
        stacks = experts.stacks_of(path, self.banks[path])
        weights = np.asarray(experts.row_weights(mx.concatenate(scores[: self.fit]), self.batches.weights()))
        held_out = np.asarray(
            experts.row_weights(mx.concatenate(scores[self.fit :]), seen[f"tokens:{path}"], 2)
        )
        outputs = {name: np.asarray(seen[f"outputs:{name}"]) for name in stacks}
        importance = sum(g.sum(-1) / (g.sum() + 1e-30) for g in outputs.values())
        drawn, shares = _draw(np.asarray(importance), _EXPERTS)
        chosen = np.unique(drawn).tolist()
        share = np.bincount(drawn, shares)[chosen]
        pooled = moments([fit.x], None)[0] / len(fit.x)
        harms: Harms = {}
        step = len(next(experts.chunks_of(stacks, fit.experts.size)))
        for start in range(0, len(chosen), step):
            some = chosen[start : start + step]
            slots = [fit.slots(e) for e in some], [probe.slots(e) for e in some]
            inputs = [side.rows(s[0]) for side, each in zip((fit, probe), slots, strict=True) for s in each]
            with Lockstep(
                experts.expert_passes(self.banks[path], inputs), [Site(*item) for item in stacks.items()]
            ) as run:
                for turn, (name, inner) in enumerate(run):
                    if name in teams:
                        hs = [
                            experts.expert_moments(call.x, None, weights[slot], None if turn else pooled)[0]
                            for call, slot in zip(inner, slots[0], strict=False)
                        ]
                        shares_held = [mx.array(held_out[slot]) for slot in slots[1]]
                        found, _ = self.team(
                            {p: stacks[p].weight[mx.array(some)] for p in teams[name]},
                            {p: outputs[p][some] * share[start : start + step, None] for p in teams[name]},
                            mx.stack(hs),
                            [
                                rows_of(c.x)[: len(w)]
                                for c, w in zip(inner[len(some) :], shares_held, strict=True)
                            ],
                            dict.fromkeys(teams[name], shares_held),
                        )
                        harms |= {p: harms.get(p, 0) + harm for p, harm in found.items()}
                    for call, e in zip(inner, some * 2, strict=True):
                        experts.apply_expert(call, stacks[name].weight[e], stacks[name], e)
        for name in harms:
            del self.weights[name]
        return harms

    def teams(self, block: str | None) -> dict[str, list[str]]:
        paths = (
            p for p in self.weights if self.schedule.block_of(p) == block and p not in self.schedule.excluded
        )
        return self.schedule.teams(paths)

    def leftovers(self, block: str | None, seen: Sensitivities) -> Harms:
        """The modules that get plain rounding. One that no gradient reaches is left out."""
        left = {p: self.weights.pop(p) for p in list(self.weights) if self.schedule.block_of(p) == block}
        return {
            p: _noise_harms(weight, seen[f"slope:{p}"]) for p, weight in left.items() if f"slope:{p}" in seen
        }

    def block(self, block: str, calls: Sequence[Call], seen: Sensitivities) -> Harms:
        teams = self.teams(block)
        harms: Harms = {}
        for path, inner, scores in experts.block_stops(block, calls, [self.modules], teams, self.banks):
            harms |= (
                self.bank(path, inner, scores, teams, seen)
                if scores
                else self.dense(teams[path], inner, seen, {})
            )
        return harms | self.leftovers(block, seen)


def measure_harms(
    source: Source,
    schedule: Schedule,
    fit: mx.array,
    probe: mx.array,
    calibrated: bool,
    folder: Path,
    progress: Progress,
) -> Harms:
    """Walk the source. `folder` holds its sensitivities on the `probe` windows, and this walk's progress."""
    model = source.load()
    batches = Batches(source, fit)
    trials = _Trials(model, schedule, calibrated, batches)
    walk.widen(model)
    walk.materialize_ends(model)
    files = [store.file_of(folder, f"harms-{block}") for block in schedule.blocks]
    finished = next((i for i, file in enumerate(files) if not file.exists()), len(files))
    states = walk.SavedStates(folder, finished, model)
    head, lookups = (store.load_named(store.file_of(folder, name)) for name in (HEAD, LOOKUPS))
    tail = trials.teams(None)
    harms: Harms = {}
    sites = [walk.module_site(path, trials.modules[path]) for path in [*schedule.blocks, *tail]]
    with Lockstep(walk.forward_passes(model, batches.arrays + walk.batches_of(probe)), sites) as run:
        for index, (path, calls) in enumerate(run):
            if path in tail:
                with batch_kernels():
                    harms |= trials.dense(tail[path], calls, head, lookups)
                continue
            if not states.answer(index, calls):
                with batch_kernels():
                    walk.materialize(trials.modules[path])
                    found = trials.block(path, calls, store.load_named(store.file_of(folder, path)))
                states.save(index, calls)
                store.save_named(files[index], found | {"": mx.zeros(1)})
                states.drop_before(index)
            harms |= {name: harm for name, harm in store.load_named(files[index]).items() if name}
            walk.release(trials.modules[path])
            progress("Trying grids", index + 1, len(files))
    return harms | trials.leftovers(None, head | lookups)

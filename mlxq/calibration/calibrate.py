"""The calibration walk: the source and the model quantized so far go through each block side by side."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import mlx.core as mx

from mlxq.calibration import store, walk
from mlxq.calibration.experts import block_stops, row_weights, solve_bank, stacks_of
from mlxq.calibration.gradients import Sensitivities
from mlxq.calibration.lockstep import Call, Lockstep, OutOfStep, Site
from mlxq.calibration.openings import Batches
from mlxq.calibration.schedule import Schedule
from mlxq.calibration.statistics import TIED_DAMPING, Solved, moments, solve_team
from mlxq.calibration.tuning import STEP_TOKENS, Target, Tuning, tune_block
from mlxq.checkpoint.source import Source
from mlxq.device.kernels import batch_kernels
from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.packing import Packed
from mlxq.solvers.hessian import DAMPING

FEW_TOKENS = 128
"""An expert that sees fewer is rounded mostly on its prior."""


@dataclass
class Step:
    """The modules of one block, or those after the last block."""

    solved: dict[str, Solved] = field(default_factory=dict)
    starved: int = 0
    """Experts that saw fewer than `FEW_TOKENS`, of `experts`."""
    experts: int = 0
    tuned: bool | None = None
    """Whether gradient tuning was kept, if it was tried."""


class _Pair:
    """The source and the model being quantized, over the same lazily read weights."""

    def __init__(
        self,
        source: Source,
        schedule: Schedule,
        grids: Mapping[str, Grid],
        done: Mapping[str, Packed],
        batches: Batches,
    ) -> None:
        self.batches = batches
        self.schedule, self.grids = schedule, grids
        self.source, self.student = source.load(), source.load(shapes_only=True)
        self.modules = dict(self.source.named_modules()), dict(self.student.named_modules())
        self.unsolved = {path: self.modules[0][path].weight for path in grids if path not in done}
        self.banks = walk.expert_banks(self.source)
        walk.widen(self.source)
        self.student.update(self.source.parameters())
        for path, packed in done.items():
            self.modules[1][path].weight = packed.decode()

    def sites(self, paths: Sequence[str]) -> list[Site]:
        return [walk.module_site(path, modules[path]) for modules in self.modules for path in paths]

    def solve_dense(self, team: list[str], calls: Sequence[Call], step: Step, guide: Sensitivities) -> None:
        half = len(calls) // 2
        tied = hasattr(self.modules[0][team[0]], "as_linear")
        h, drift = moments(
            [call.x for call in calls[half:]],
            None if tied else [call.x for call in calls[:half]],
            self.batches.split(self.batches.weights()),
        )
        weights = {path: self.unsolved.pop(path)[None] for path in team}
        metrics = {path: guide[key] for path in team if (key := f"covariance:{path}") in guide}
        drift = None if drift is None else drift[None]
        damping = TIED_DAMPING if tied else DAMPING
        for path, solved in solve_team(weights, self.grids, h[None], drift, metrics, damping).items():
            step.solved[path] = replace(solved, packed=solved.packed.map(lambda a: a[0]))
            self.modules[1][path].weight = step.solved[path].packed.decode()

    def solve_block(self, block: str, calls: Sequence[Call], guide: Sensitivities) -> Step:
        """Run the block for every call, solving each module as the calls reach it."""
        step, half = Step(), len(calls) // 2
        teams = self.schedule.teams(path for path in self.unsolved if path.startswith(f"{block}."))
        for path, inner, scores in block_stops(block, calls, self.modules, teams, self.banks):
            if not scores:
                self.solve_dense(teams[path], inner, step, guide)
                continue
            current = {name: stack.weight for name, stack in stacks_of(path, self.modules[1][path]).items()}
            importance = row_weights(mx.concatenate(scores), self.batches.weights())
            sides, metric = (inner[:half], inner[half:]), guide.get(f"covariance:{path}")
            solved, counts = solve_bank(
                path, self.banks[path], sides, importance, teams, self.grids, current, metric
            )
            step.solved |= solved
            step.starved += int((counts < FEW_TOKENS).sum())
            step.experts += len(counts)
            for name in solved:
                del self.unsolved[name]
        return step

    def tune_block(self, block: str, calls: Sequence[Call], guide: Sensitivities, settings: Tuning) -> Step:
        """Solve the block, then tune it, and answer the calls with whichever is better."""
        half = len(calls) // 2
        fresh = [call.copy() for call in calls[half:]]
        step = self.solve_block(block, calls, guide)
        if not (step.solved and settings.iters):
            return step
        targets = [Target(c, walk.hidden(s.output)) for c, s in zip(fresh, calls[:half], strict=True)]
        del targets[: self.batches.first_ordinary]
        start = {path: solved.packed for path, solved in step.solved.items()}
        student, step.tuned = self.modules[1], False
        if tuned := tune_block(
            student[block], student, start, targets, guide.get(f"covariance:{block}"), settings
        ):
            step.solved = {path: replace(solved, packed=tuned[path]) for path, solved in step.solved.items()}
            step.tuned = True
            for call, again in zip(calls[half:], fresh, strict=True):
                call.output = again.run()
                mx.eval(walk.arrays_in(call.output))
        return step


def calibrate(
    source: Source,
    schedule: Schedule,
    grids: Mapping[str, Grid],
    done: Mapping[str, Packed],
    windows: mx.array,
    folder: Path,
    finished: int = 0,
    tuning: Tuning | None = None,
) -> Iterator[Step]:
    """Solve the modules of `grids` that are not `done`: one step a block, and one for the head.

    The hidden states after each block are saved in `folder`. With `finished` blocks done in an earlier run,
    those only build a lazy graph, and the saved states take the place of the last one's output.
    With `tuning`, `folder` holds the source's sensitivities, with covariances.
    """
    batches = Batches(source, windows, min(STEP_TOKENS, windows.size // 2) if tuning else walk.BATCH_TOKENS)
    pair = _Pair(source, schedule, grids, done, batches)
    del done
    passes = [
        run for model in (pair.source, pair.student) for run in walk.forward_passes(model, batches.arrays)
    ]
    tail = schedule.teams(path for path in pair.unsolved if schedule.block_of(path) is None)
    states = walk.SavedStates(folder, finished, pair.source)
    last, path = Step(), schedule.blocks[0]
    walk.materialize_ends(pair.source)
    try:
        with Lockstep(passes, pair.sites([*schedule.blocks, *tail])) as run:
            for index, (path, calls) in enumerate(run):
                step = None
                if path in tail:
                    with batch_kernels():
                        pair.solve_dense(tail[path], calls, last, {})
                    continue
                if not states.answer(index, calls):
                    with batch_kernels():
                        for modules in pair.modules:
                            walk.materialize(modules[path])
                        if tuning:
                            step = pair.tune_block(
                                path, calls, store.load_named(store.file_of(folder, path)), tuning
                            )
                        else:
                            step = pair.solve_block(path, calls, {})
                for modules in pair.modules:
                    walk.release(modules[path])
                if step and index >= finished:
                    states.save(index, calls)
                    yield step
                    states.drop_before(index)
    except OutOfStep:
        raise MlxqError(
            f"The calls within {path} depend on the text, so it cannot be walked. Use --method rtn."
        ) from None
    except FloatingPointError as error:
        raise MlxqError(
            f"{path} cannot be calibrated: {error}. Check the source, or use --method rtn."
        ) from None
    yield last

"""The calibration walk: the source and the model quantized so far go through each block side by side."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from mlxq.calibration import experts as X
from mlxq.calibration import walk
from mlxq.calibration.experts import indices_of, router_scores, solve_bank, stacks_of
from mlxq.calibration.lockstep import Call, Lockstep, OutOfStep, Site
from mlxq.calibration.schedule import Schedule
from mlxq.calibration.statistics import Solved, moments, solve_team
from mlxq.checkpoint.source import Source
from mlxq.device.kernels import batch_kernels
from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.packing import Packed
from mlxq.solvers.hessian import DAMPING

FEW_TOKENS = 128
"""An expert that sees fewer is rounded mostly on its prior."""

TIED_DAMPING = 0.1
"""A tied head is also a lookup table, whose every direction matters."""


@dataclass
class Step:
    """The modules of one block, or those after the last block."""

    solved: dict[str, Solved] = field(default_factory=dict)
    starved: int = 0
    """Experts that saw fewer than `FEW_TOKENS`, of `experts`."""
    experts: int = 0


def row_importance(caller: Call | None, bank: nn.Module, call: Call) -> mx.array:
    """A weight [T, k] for each row that a bank is given: its router score, where the caller holds one."""
    shape = indices_of(call).shape
    scores = router_scores(caller, bank, call) if caller else mx.ones(shape)
    scores = scores.reshape(-1, shape[-1]) ** X.SCORE_POWER
    return scores if 0 < float(scores.sum()) < float("inf") else mx.ones_like(scores)


class _Pair:
    """The source and the model being quantized, over the same lazily read weights."""

    def __init__(
        self, source: Source, schedule: Schedule, grids: Mapping[str, Grid], done: Mapping[str, Packed]
    ):
        self.schedule, self.grids = schedule, grids
        self.source, self.student = source.load(), source.load(shapes_only=True)
        self.modules = dict(self.source.named_modules()), dict(self.student.named_modules())
        self.todo = {path: self.modules[0][path].weight for path in grids if path not in done}
        self.banks = walk.expert_banks(self.source)
        walk.widen(self.source)
        self.student.update(self.source.parameters())
        for path, packed in done.items():
            self.modules[1][path].weight = packed.decode()

    def sites(self, paths: Sequence[str]) -> list[Site]:
        return [walk.module_site(path, modules[path]) for modules in self.modules for path in paths]

    def solve_dense(self, team: list[str], calls: Sequence[Call], step: Step) -> None:
        half = len(calls) // 2
        tied = hasattr(self.modules[0][team[0]], "as_linear")
        h, drift = moments([c.x for c in calls[half:]], None if tied else [c.x for c in calls[:half]])
        weights = {path: self.todo.pop(path)[None] for path in team}
        drift = None if drift is None else drift[None]
        for path, solved in solve_team(
            weights, self.grids, h[None], drift, TIED_DAMPING if tied else DAMPING
        ).items():
            step.solved[path] = replace(solved, packed=solved.packed.map(lambda a: a[0]))
            self.modules[1][path].weight = step.solved[path].packed.decode()

    def solve_block(self, block: str, calls: Sequence[Call]) -> Step:
        """Run the block for every call, solving each module as the calls reach it."""
        step, half = Step(), len(calls) // 2
        teams = self.schedule.teams(path for path in self.todo if path.startswith(f"{block}."))
        banks = {parent for path in teams if (parent := path.rpartition(".")[0]) in self.banks}
        callers = {path.rpartition(".")[0] for path in banks} - {block}
        dense = [path for path in teams if path.rpartition(".")[0] not in banks]
        held: dict[str, Sequence[Call]] = {}
        with Lockstep([call.run for call in calls], self.sites([*dense, *banks, *callers])) as run:
            for path, inner in run:
                if path in callers:
                    held[path] = inner[half:]
                elif path in banks:
                    around: Sequence[Call | None] = held.pop(path.rpartition(".")[0], [None] * half)
                    pairs = zip(around, inner[half:], strict=True)
                    importance = mx.concatenate(
                        [row_importance(a, self.modules[1][path], c) for a, c in pairs]
                    )
                    current = {
                        name: stack.weight for name, stack in stacks_of(path, self.modules[1][path]).items()
                    }
                    sides = inner[:half], inner[half:]
                    solved, counts = solve_bank(
                        path, self.banks[path], sides, importance, teams, self.grids, current
                    )
                    step.solved |= solved
                    step.starved += int((counts < FEW_TOKENS).sum())
                    step.experts += len(counts)
                    for name in solved:
                        del self.todo[name]
                else:
                    self.solve_dense(teams[path], inner, step)
        for call, output in zip(calls, run.results, strict=True):
            call.output = output
            mx.eval(walk.arrays_in(output))
        return step


def _state_file(folder: Path, steps: int) -> Path:
    return folder / f"state-{steps}.safetensors"


def _save_state(file: Path, calls: Sequence[Call]) -> None:
    draft = file.with_name("draft.safetensors")
    mx.save_safetensors(
        str(draft), {str(i): a for i, a in enumerate(walk.arrays_in([c.output for c in calls]))}
    )
    draft.replace(file)


def _restore_state(file: Path, calls: Sequence[Call]) -> None:
    saved = dict(mx.load(str(file)))  # type: ignore[arg-type]
    mx.eval(saved)
    arrays = (saved[str(i)] for i in range(len(saved)))
    for call in calls:
        call.output = walk.with_arrays(call.run(), arrays)


def calibrate(
    source: Source,
    schedule: Schedule,
    grids: Mapping[str, Grid],
    done: Mapping[str, Packed],
    windows: mx.array,
    folder: Path,
    finished: int = 0,
) -> Iterator[Step]:
    """Solve the modules of `grids` that are not `done`: one step a block, and one for the head.

    The hidden states after each block are saved in `folder`. With `finished` blocks done in an earlier run,
    those only build a lazy graph, and the saved states take the place of the last one's output.
    """
    pair = _Pair(source, schedule, grids, done)
    del done
    batches = walk.batches_of(windows)
    passes = walk.forward_passes(pair.source, batches) + walk.forward_passes(pair.student, batches)
    tail = schedule.teams(path for path in pair.todo if schedule.block_of(path) is None)
    # Keys and values that later blocks share are not in the saved states, so they are computed again.
    replay = walk.shares_caches(pair.source) or not _state_file(folder, finished).exists()
    last, path = Step(), schedule.blocks[0]
    walk.materialize_ends(pair.source)
    try:
        with Lockstep(passes, pair.sites([*schedule.blocks, *tail])) as run:
            for index, (path, calls) in enumerate(run):
                step = None
                if path in tail:
                    with batch_kernels():
                        pair.solve_dense(tail[path], calls, last)
                    continue
                if index < finished - 1 and not replay:
                    for call in calls:
                        call.output = call.run()
                elif index == finished - 1 and not replay:
                    _restore_state(_state_file(folder, finished), calls)
                else:
                    with batch_kernels():
                        for modules in pair.modules:
                            walk.materialize(modules[path])
                        step = pair.solve_block(path, calls)
                for modules in pair.modules:
                    walk.release(modules[path])
                if step and index >= finished:
                    _save_state(_state_file(folder, index + 1), calls)
                    yield step
                    _state_file(folder, index).unlink(missing_ok=True)
    except OutOfStep:
        raise MlxqError(
            f"The calls within {path} depend on the text, so it cannot be walked. Use --method rtn."
        ) from None
    except FloatingPointError as error:
        raise MlxqError(
            f"{path} cannot be calibrated: {error}. Check the source, or use --method rtn."
        ) from None
    yield last

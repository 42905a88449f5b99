"""Several sizes of one model, each made as if alone, and none stopped by the failure of another."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxq.errors import MlxqError
from mlxq.layout import Layout
from mlxq.output.replacing import check_replaceable
from mlxq.output.workspace import Workspace, disk_faults, require_space, workspace
from mlxq.pipeline.family import Rung
from mlxq.pipeline.guards import long_run
from mlxq.pipeline.job import Job
from mlxq.pipeline.mlx_sink import MlxSink
from mlxq.pipeline.preflight import check_output, looks_made, preflight_search
from mlxq.pipeline.run import finished, make
from mlxq.progress import Progress, notice
from mlxq.searching.searcher import Searcher
from mlxq.searching.target import Target, read_target
from mlxq.source.checkpoint import Source
from mlxq.wording import argument

Several = float | str | Sequence[float | str] | None
"""One value, a list, or a text with commas between the values."""


class LadderError(MlxqError):
    """Some rungs or uploads failed. `rungs` has those that were made and scored."""

    def __init__(self, message: str, rungs: Sequence[Rung] = ()) -> None:
        super().__init__(message)
        self.rungs = list(rungs)


@dataclass(frozen=True)
class WantedRung:
    """One size of a ladder that was asked for, before it is made."""

    name: str
    """Of its folder and its repo."""
    label: str
    """Its target, for tables and progress bars."""
    target: Target


def _each(given: Several) -> list[Any]:
    if isinstance(given, str):
        return [part.strip() for part in given.split(",") if part.strip()]
    if isinstance(given, Iterable):
        return [value for item in given for value in _each(item)]
    return [] if given is None else [given]


def _bits(value: float | str) -> float:
    try:
        return float(value)
    except ValueError:
        raise MlxqError(
            f"{argument('target_bits')} has {value!r}. Give numbers with commas between, such as 3.5,4.5,6."
        ) from None


def wanted_rungs(
    source: Source,
    layout: Layout,
    bits: Several,
    sizes: Several,
    fits: Several,
    context: int | None,
    max_read: int | str | None,
) -> list[WantedRung]:
    """One for each distinct target, smallest first."""
    running: dict[str, Any] = {"context": context, "max_read": max_read}
    wanted: list[tuple[str, str, dict[str, Any]]] = [
        *((f"{b:g}bit", f"{b:g} bits", {"bits": b}) for b in map(_bits, _each(bits))),
        *((f"{size}", f"{size} of weights", {"size": size}) for size in _each(sizes)),
        *((f"fit-{fit}", f"fits {fit}", {"fit": fit} | running) for fit in _each(fits)),
    ]
    if not wanted:
        raise MlxqError(
            f"Give the sizes: {argument('target_bits', '3.5,4.5,6')}, {argument('fit', '16GB,32GB')} "
            f"or {argument('target_size', '8GB,12GB')}, say."
        )
    if not _each(fits):
        read_target(source, layout, **running)  # refuses them, in the words that `quantize` has
    asked = {}
    for suffix, label, given in wanted:
        name = f"{source.location.name.rpartition('/')[2]}-{suffix.replace(' ', '')}"
        name = re.sub(r"[^\w.]+|\.{2,}", "-", name, flags=re.ASCII).strip("-.")  # as the Hub allows
        target = read_target(source, layout, **given)
        assert target
        asked[name] = WantedRung(name, label, target)
    return sorted(asked.values(), key=lambda one: one.target.nbytes)


def repos_of(asked: Iterable[WantedRung], owner: str | None) -> dict[str, str]:
    if owner is None:
        return {}
    if not re.fullmatch(r"[^/\s]+", owner):
        raise MlxqError(
            f"{argument('upload_to')} is {owner!r}. Give just a Hub user or organization: "
            "each repo gets the name of its folder."
        )
    return {one.name: f"{owner}/{one.name}" for one in asked}


@dataclass
class Failures:
    """What went wrong, by rung, while the others went on."""

    causes: dict[str, MlxqError] = field(default_factory=dict)

    @contextmanager
    def of(self, name: str, folder: Path) -> Iterator[None]:
        try:
            with disk_faults(folder), long_run():
                yield
        except MlxqError as error:
            self.causes[name] = error
            notice(f"{name} failed, and any other rungs go on: {error}")

    def check(self, rungs: Sequence[Rung]) -> None:
        if self.causes:
            lines = [f"{name}: {error}" for name, error in self.causes.items()]
            if finished := [rung.folder.name for rung in rungs if rung.folder.name not in self.causes]:
                lines.append(f"Finished, and kept when this is run again: {', '.join(finished)}.")
            message = "\n".join(["Not every rung is finished.", *lines])
            raise LadderError(message, rungs) from next(iter(self.causes.values()))


def _check_first(searcher: Searcher, spaces: dict[WantedRung, Workspace], root: Path, force: bool) -> None:
    """Try the last steps of each rung that has yet to be made, and see that the disk holds them all."""
    growth, scratch = 0, 0
    for one, space in spaces.items():
        if not looks_made(space.output, one.target, searcher.request):
            draft = preflight_search(searcher, one.target, space, force)
            growth += max(0, draft.plan.nbytes - space.used)
            scratch = max(scratch, draft.estimate.disk - draft.plan.nbytes)
    if growth:
        require_space(root, growth + scratch)


def _name_repeats(searcher: Searcher, asked: Iterable[WantedRung]) -> None:
    if len(roomy := [one.name for one in asked if searcher.unsearched(one.target)]) > 1:
        notice(f"{' and '.join(roomy)} will hold the same weights: the first already has room for the best.")


def labelled(progress: Progress, label: str) -> Progress:
    return lambda stage, done, total: progress(f"{stage} ({label})", done, total)


def make_rungs(
    searcher: Searcher,
    asked: Sequence[WantedRung],
    root: Path,
    force: bool,
    failures: Failures,
    locks: ExitStack,
) -> Iterator[WantedRung]:
    """Make the folder of each rung under `root`, and yield those that are finished. `locks` keeps them."""
    request, source, spaces = searcher.request, searcher.request.source, {}
    for one in asked:
        with failures.of(one.name, root / one.name):
            searcher.unsearched(one.target)  # refuses a target out of reach
            folder = check_output(root / one.name, source, force)
            check_replaceable(folder, source.folder, force or looks_made(folder, one.target, request))
            spaces[one] = locks.enter_context(workspace(folder))
    _name_repeats(searcher, spaces)
    _check_first(searcher, spaces, root, force)
    if not all(searcher.unsearched(one.target) for one in spaces):
        _ = searcher.harms  # measured here, or each rung in turn would meet a failure of the search
    for one, space in spaces.items():
        with failures.of(one.name, space.output):
            job = Job(request, searcher.choose(one.target), MlxSink(source), one.target.description)
            if not finished(job, space):
                make(job, space, force, labelled(searcher.progress, one.label))
        if one.name not in failures.causes:
            yield one

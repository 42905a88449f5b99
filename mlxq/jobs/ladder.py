"""Several sizes of one model, from one measurement."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlxq.checkpoint.replacing import check_replaceable
from mlxq.checkpoint.source import Source
from mlxq.checkpoint.survey import survey
from mlxq.checkpoint.workspace import Workspace, disk_faults, require_space, workspace
from mlxq.errors import MlxqError
from mlxq.jobs.family import Family, Member, Rung
from mlxq.jobs.following import shared_run
from mlxq.jobs.inputs import Files, Options, PathLike, RecipeLike, choose_method, open_inputs, parse_memory
from mlxq.jobs.longrun import long_run
from mlxq.jobs.publish import check_destination, is_restricted, publish
from mlxq.jobs.quantize import Run, check_before_search, check_output, looks_made, search_rules
from mlxq.jobs.search import Searcher
from mlxq.jobs.target import Target, read_target
from mlxq.layout import Layout
from mlxq.progress import Progress, notice, silent
from mlxq.recipe import make_plan
from mlxq.wording import argument

Several = float | str | Sequence[float | str] | None
"""One value, a list, or a text with commas between the values."""


class LadderError(MlxqError):
    """Some rungs or uploads failed. `rungs` has those that were made and scored."""

    def __init__(self, message: str, rungs: Sequence[Rung] = ()) -> None:
        super().__init__(message)
        self.rungs = list(rungs)


@dataclass(frozen=True)
class _Order:
    """A rung that was asked for."""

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


def _orders(
    source: Source, layout: Layout, bits: Several, sizes: Several, fits: Several, context: int | None
) -> list[_Order]:
    """One for each distinct target, smallest first."""
    wanted: list[tuple[str, str, dict[str, Any]]] = [
        *((f"{b:g}bit", f"{b:g} bits", {"bits": b}) for b in map(_bits, _each(bits))),
        *((f"{size}", f"{size} of weights", {"size": size}) for size in _each(sizes)),
        *((f"fit-{fit}", f"fits {fit}", {"fit": fit, "context": context}) for fit in _each(fits)),
    ]
    if not wanted:
        raise MlxqError(
            f"Give the sizes: {argument('target_bits', '3.5,4.5,6')}, {argument('fit', '16GB,32GB')} "
            f"or {argument('target_size', '8GB,12GB')}, say."
        )
    if context is not None and not _each(fits):
        read_target(source, layout, context=context)  # refuses it, in the words that `quantize` has
    orders = {}
    for suffix, label, given in wanted:
        name = f"{source.location.name.rpartition('/')[2]}-{suffix.replace(' ', '')}"
        name = re.sub(r"[^\w.]+|\.{2,}", "-", name, flags=re.ASCII).strip("-.")  # as the Hub allows
        target = read_target(source, layout, **given)
        assert target
        orders[name] = _Order(name, label, target)
    return sorted(orders.values(), key=lambda order: order.target.nbytes)


def _repos(orders: Iterable[_Order], owner: str | None) -> dict[str, str]:
    if owner is None:
        return {}
    if not re.fullmatch(r"[^/\s]+", owner):
        raise MlxqError(
            f"{argument('upload_to')} is {owner!r}. Give just a Hub user or organization: "
            "each repo gets the name of its folder."
        )
    return {order.name: f"{owner}/{order.name}" for order in orders}


@dataclass
class _Failures:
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


def _check_first(searcher: Searcher, spaces: dict[_Order, Workspace], root: Path, force: bool) -> None:
    """Try the last steps of each rung that has yet to be made, and see that the disk holds them all."""
    growth, scratch = 0, 0
    for order, space in spaces.items():
        if not looks_made(space.output, order.target, searcher.options):
            draft = check_before_search(searcher, order.target, space, force)
            growth += max(0, draft.plan.nbytes - space.used)
            scratch = max(scratch, draft.disk - draft.plan.nbytes)
    if growth:
        require_space(root, growth + scratch)


def _name_repeats(searcher: Searcher, orders: Iterable[_Order]) -> None:
    if len(roomy := [order.name for order in orders if searcher.unsearched(order.target)]) > 1:
        notice(f"{' and '.join(roomy)} will hold the same weights: the first already has room for the best.")


def _labelled(progress: Progress, label: str) -> Progress:
    return lambda stage, done, total: progress(f"{stage} ({label})", done, total)


def _make(searcher: Searcher, order: _Order, space: Workspace, force: bool) -> None:
    rules = search_rules(searcher, order.target)
    run = Run.prepare(searcher.source, make_plan(rules, searcher.layout), rules, searcher.options)
    if not run.finished(space):
        run.make(space, force, _labelled(searcher.progress, order.label))


@shared_run
def ladder(
    model: PathLike | None = None,
    output: PathLike = "mlx_models",
    *,
    target_bits: Several = None,
    target_size: Several = None,
    fit: Several = None,
    context: int | None = None,
    recipe: RecipeLike | None = None,
    method: str | None = None,
    calibration: Files = (),
    calibration_tokens: int | None = None,
    distil_tokens: int | None = None,
    train_routers: bool = False,
    max_memory: int | str | None = None,
    text_only: bool = False,
    text: Files = (),
    windows: int = 8,
    force: bool = False,
    upload_to: str | None = None,
    private: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> list[Rung]:
    """Make one folder under `output` for each target, score them all, and return them, smallest first.

    Each folder is what `quantize` makes for that target, and its card has the table and plot of its siblings.
    `text` and `windows` are those of `evaluate`. `upload_to` names the Hub user or organization to publish
    under. `force` replaces rungs that were made another way. A rung or an upload that fails stops no other:
    the error comes at the end, and the same call goes on with what is missing.

        mlxq.ladder("HuggingFaceTB/SmolLM2-135M-Instruct", "smol", target_bits=[3.5, 4.5, 6])
    """
    source, base = open_inputs(model, recipe, revision, trust_remote_code, text_only=text_only)
    options = Options(
        choose_method(method, base),
        calibration,
        calibration_tokens,
        parse_memory(max_memory),
        distil_tokens,
        train_routers,
    )
    layout, root = survey(source), Path(output).expanduser()
    orders = _orders(source, layout, target_bits, target_size, fit, context)
    repos = _repos(orders, upload_to)
    for repo in repos.values():
        check_destination(
            repo, source.location.repo, private=private, may_replace=force, restricted=is_restricted(source)
        )
    family = Family.prepare(source, text, windows, options.max_memory)
    searcher, failures = Searcher(source, layout, base, options, progress), _Failures()
    members = []
    with ExitStack() as locks:
        spaces = {}
        for order in orders:
            with failures.of(order.name, root / order.name):
                searcher.unsearched(order.target)  # refuses a target out of reach
                folder = check_output(root / order.name, source, force)
                check_replaceable(folder, source.folder, force or looks_made(folder, order.target, options))
                spaces[order] = locks.enter_context(workspace(folder))
        _name_repeats(searcher, spaces)
        _check_first(searcher, spaces, root, force)
        if not all(searcher.unsearched(order.target) for order in spaces):
            _ = searcher.harms  # measured here, or each rung in turn would meet a failure of the search
        for order, space in spaces.items():
            with failures.of(order.name, space.output):
                _make(searcher, order, space, force)
                members.append(Member(root / order.name, order.label, repos.get(order.name)))
        rungs = family.describe(members, progress)
    for i, rung in enumerate(rungs if repos else ()):
        with failures.of(name := rung.folder.name, rung.folder):
            shown = _labelled(progress, rung.target)
            done = publish(
                rung.folder, repos[name], private=private, trust_remote_code=trust_remote_code, progress=shown
            )
            rungs[i] = replace(rung, url=done.url)
    failures.check(rungs)
    return rungs

"""The main job: a source and a recipe to a folder that stock mlx-lm loads."""

import glob
import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mlxq.checkpoint.replacing import check_replaceable
from mlxq.checkpoint.report import RECIPE, REPORT, Report, read_report, summarized
from mlxq.checkpoint.shards import ShardWriter
from mlxq.checkpoint.source import Source
from mlxq.checkpoint.survey import dropped_notes, stock_notes, survey
from mlxq.checkpoint.tensors import read_json
from mlxq.checkpoint.workspace import Workspace, workspace
from mlxq.errors import MlxqError
from mlxq.jobs import folder
from mlxq.jobs.calibration import Calibration, prepare_calibration
from mlxq.jobs.estimate import Estimate, estimate
from mlxq.jobs.following import shared_run
from mlxq.jobs.inputs import Files, Options, PathLike, RecipeLike, choose_method, open_inputs, parse_memory
from mlxq.jobs.launch import meet
from mlxq.jobs.longrun import discarded_if_spoiled
from mlxq.jobs.lossless import settle
from mlxq.jobs.publish import check_destination, is_restricted, publish
from mlxq.jobs.quality import add_quality
from mlxq.jobs.rehearsal import rehearse
from mlxq.jobs.rounding import Rounder, output_entries
from mlxq.jobs.search import Searcher
from mlxq.jobs.target import Target, read_target, running_memory
from mlxq.jobs.verify import checksum_findings, loading_findings
from mlxq.progress import Progress, notice, silent
from mlxq.recipe import Plan, Recipe, make_plan, resolved_recipe


@dataclass(frozen=True)
class Run:
    """One folder to make. Its methods are the stages of `quantize`, some of which an export replaces."""

    source: Source
    plan: Plan
    header: dict[str, Any]
    """The `$` keys of the resolved recipe."""
    calibration: Calibration | None
    options: Options
    """With the method and the number of tokens that the run really has."""

    @classmethod
    def prepare(cls, source: Source, plan: Plan, rules: Recipe | None, options: Options) -> "Run":
        """Read the calibration text and trace the model. Reads no weights."""
        calibration = prepare_calibration(source, plan, rules, options)
        header = {"$method": options.method} | (calibration.header if calibration else {})
        if rules and rules.description:
            header["$description"] = rules.description
        if calibration:
            images = calibration.pictures.tokens if calibration.pictures else 0
            options = replace(options, calibration_tokens=calibration.text.size + images)
            options = replace(options, calibration="self") if calibration.text.seeds is not None else options
            if calibration.distillation:
                options = replace(options, distil_tokens=calibration.distillation.text.tokens)
        else:
            options = Options("rtn", max_memory=options.max_memory)
        return cls(source, plan, header, calibration, options)

    @cached_property
    def estimate(self) -> Estimate:
        return estimate(self.source, self.plan, None, self.options)

    @cached_property
    def inputs(self) -> str:
        """A hash of everything that decides the folder's bytes."""
        text = self.calibration and self.calibration.fingerprint()
        header = {key: value for key, value in self.header.items() if key != "$description"}
        parts = [self.source.digest, resolved_recipe(self.plan), header, text, folder.versions()]
        parts += sorted(self.source.parts.roles)
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    @property
    def notes(self) -> list[str]:
        """What the user is told before the work."""
        return [*self.plan.notes, *dropped_notes(self.source), *stock_notes(self.source)]

    @property
    def disk(self) -> int:
        """The most bytes that the workspace holds."""
        return self.estimate.disk

    def finished(self, space: Workspace) -> Report | None:
        """The output's report, if these very inputs made it and it is whole."""
        try:
            report = read_report(space.output)
        except MlxqError:
            return None
        if report["inputs"] != self.inputs or any(checksum_findings(space.output, report)):
            return None
        notice(f"{space.output} already holds the result of this command.")
        space.clear()
        return report

    def make(self, space: Workspace, force: bool, progress: Progress) -> Report:
        """Write and check the folder, and move it into place."""
        _tell(self.notes)
        check_replaceable(space.output, self.source.folder, force)
        self.check_first(space)
        self.estimate.announce(f"Making {space.output.name}")
        with self.estimate.budget.enforced():
            with discarded_if_spoiled(self.source, space):
                report = self.write(space, progress)
                self.check_result(report, space, progress)
            folder.write_description(self.source, report, space.staged, space.output)
        _tell(report["notes"])
        check_replaceable(space.output, self.source.folder, force)
        space.install()
        return report

    def check_first(self, space: Workspace) -> None:
        """Try, in seconds, whatever could otherwise fail after the slow work."""
        self.estimate.require()
        if self.calibration:
            meet(self.source)
        if self.plan.settled:
            space.require_space(self.disk)
        rehearse(self.source, self.plan, self.header, space.output)

    def write(self, space: Workspace, progress: Progress) -> Report:
        """Fill the staged folder, going on from what an earlier run of the same inputs left there."""
        source, calibration, header = self.source, self.calibration, self.header
        plan = settle(source, self.plan, progress)
        _tell(plan.notes)
        space.require_space(replace(self, plan=plan).disk)
        space.claim(self.inputs)
        folder.stage_side_files(source, plan, space.staged)
        grids = folder.grids_of(plan)
        entries, sidecars = output_entries(source, grids), source.parts.sidecars(plan.layout, grids)
        writer = ShardWriter(self.shard_folder(space), space.root / "journal", entries, sidecars)
        if writer.steps:
            notice(f"Going on with the unfinished run for {space.output.name}.")
        rounder = Rounder(source, grids, writer, self.estimate.budget, progress)
        rounder.write_data_free(calibration.paths if calibration else set())
        if calibration:
            header = header | calibration.write(rounder, space.root, progress)
        self.finish_weights(plan, writer, space, progress)
        folder.write_recipe(source, folder.as_measured(plan, writer.steps), header, space.staged)
        excluded = calibration.excluded if calibration else {}
        report = folder.make_report(source, plan, writer.steps, header, excluded, self.inputs)
        self.finish_report(report, plan, space.staged)
        return report

    def shard_folder(self, space: Workspace) -> Path:
        return space.staged

    def finish_weights(self, plan: Plan, writer: ShardWriter, space: Workspace, progress: Progress) -> None:
        writer.finish(plan.layout.size)

    def finish_report(self, report: Report, plan: Plan, staged: Path) -> None:
        report["files"] = folder.checksums(staged)
        if memory := running_memory(self.source, plan):
            report["memory"] = memory

    def check_result(self, report: Report, space: Workspace, progress: Progress) -> None:
        """Reload the staged folder, and put its quality into the report."""
        findings = loading_findings(
            space.staged, self.source.trust_remote_code, progress, self.estimate.budget
        )
        if finding := next(findings, None):
            raise MlxqError(
                f"The result fails its checks: {finding}. If the machine was at fault, run this again: "
                f"the work is kept in {space.root}. Otherwise try 16 bits for what is named."
            )
        add_quality(report, self.source, space.staged, self.estimate.budget, progress)


def _tell(notes: Iterable[str]) -> None:
    for note in notes:
        notice(note)


def build(
    source: Source,
    plan: Plan,
    rules: Recipe | None,
    options: Options,
    space: Workspace,
    force: bool,
    progress: Progress,
    adapt: Callable[[Run], Run] = lambda run: run,
) -> Report:
    """Make the folder of `plan`, unless the output already is that folder."""
    run = adapt(Run.prepare(source, plan, rules, options))
    return (None if force else run.finished(space)) or run.make(space, force, progress)


def check_output(output: PathLike, source: Source, force: bool) -> Path:
    """The output's path, if a run may write there or may have written there before."""
    path = Path(output).expanduser()
    check_replaceable(path, source.folder, force or os.path.exists(path / REPORT))
    if glob.escape(str(path.absolute())) != str(path.absolute()):
        notice(
            f"mlx-lm reads a path as a pattern, so [, * or ? in {path.absolute()} can hide the weights from "
            "it, though not from mlxq. Move the folder, or run mlx-lm inside it and give `.` as the model."
        )
    return path


def looks_made(output: Path, target: Target, options: Options) -> bool:
    """Whether `output` was made for this target and method. Only the search can say if it is the same."""
    with suppress(MlxqError):
        recipe = read_json(output / RECIPE)
        return (recipe.get("$description"), recipe.get("$method")) == (target.description, options.method)
    return False


def check_before_search(searcher: Searcher, target: Target, space: Workspace, force: bool) -> Run:
    """Make the first checks of a run on a plan of the target's size, since the search is slow too."""
    draft = searcher.draft(target)
    check_replaceable(space.output, searcher.source.folder, force)
    run = Run.prepare(searcher.source, draft, searcher.base, searcher.options)
    if not (searcher.unsearched(target) or searcher.is_measured()):
        estimate(searcher.source, draft, searcher.base, searcher.options, searching=True).require()
    run.check_first(space)
    return run


def search_rules(searcher: Searcher, target: Target) -> Recipe:
    plan = searcher.plan(target)
    if fit := target.fit(plan):
        notice(str(fit))
    if searcher.unsearched(target):
        notice(f"There is room for {plan.bits_per_weight:.3f} bits a weight, so nothing needs searching.")
    else:
        notice(
            f"Found a recipe of {plan.bits_per_weight:.3f} bits a weight, "
            f"with a predicted KL of {searcher.predicted_kl(plan):.4f}."
        )
    return searcher.rules(plan, target)


@shared_run
def quantize(
    model: PathLike | None = None,
    recipe: RecipeLike | None = None,
    output: PathLike = "mlx_model",
    *,
    bits: int | None = None,
    group_size: int | None = None,
    fit: int | str | None = None,
    context: int | None = None,
    target_bits: float | None = None,
    target_size: int | str | None = None,
    method: str | None = None,
    calibration: Files = (),
    calibration_tokens: int | None = None,
    distil_tokens: int | None = None,
    train_routers: bool = False,
    max_memory: int | str | None = None,
    text_only: bool = False,
    force: bool = False,
    upload_repo: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> Report:
    """Quantize a folder or Hub model by a recipe, and return the report of the folder written.

    `recipe` is a path, a bundled name or a dict; `bits` stands for the bundled recipe of that width. With a
    target the recipe is searched for, and `recipe` pins what it names. A target is `target_bits`,
    `target_size`, or `fit`: a Mac's memory or `"here"`, with room for `context` tokens. `model` and `method`
    default to the recipe's; the method is otherwise `calibrated`. `calibration` names text, or `"self"`.
    Towers and MTP heads are kept unless `text_only`. A run that was stopped goes on where it was.

        mlxq.quantize("HuggingFaceTB/SmolLM2-135M-Instruct", "4bit", "smol-4bit")
    """
    source, rules = open_inputs(
        model, recipe, revision, trust_remote_code, bits=bits, group_size=group_size, text_only=text_only
    )
    options = Options(
        choose_method(method, rules),
        calibration,
        calibration_tokens,
        parse_memory(max_memory),
        distil_tokens,
        train_routers,
    )
    if upload_repo:
        check_destination(upload_repo, source.location.repo, restricted=is_restricted(source))
    output = check_output(output, source, force)
    layout = survey(source)
    target = read_target(source, layout, target_bits, target_size, fit, context)
    with workspace(output) as space:
        if target:
            searcher = Searcher(source, layout, rules, options, progress)
            if force or not looks_made(output, target, options):
                check_before_search(searcher, target, space, force)
            rules = search_rules(searcher, target)
        report = build(source, make_plan(rules, layout), rules, options, space, force, progress)
    if (calibration or calibration_tokens) and not (report["calibration"] or target):
        notice("Nothing in this run is calibrated, so the calibration options are not used.")
    if upload_repo:
        publish(output, upload_repo, trust_remote_code=trust_remote_code, progress=progress)
    return summarized(report)

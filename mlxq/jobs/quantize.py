"""The main job: a source and a recipe to a folder that stock mlx-lm loads."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mlxq.calibration.schedule import Schedule, schedule
from mlxq.calibration.tuning import GRADIENT_TOKENS, Tuning
from mlxq.checkpoint.architecture import load_tokenizer
from mlxq.checkpoint.location import side_files
from mlxq.checkpoint.report import REPORT, Report, read_report
from mlxq.checkpoint.shards import ShardWriter
from mlxq.checkpoint.source import Source
from mlxq.checkpoint.survey import dropped_notes, survey
from mlxq.checkpoint.workspace import Workspace, check_replaceable, workspace
from mlxq.corpus.tokens import WINDOW
from mlxq.errors import MlxqError, SourceError
from mlxq.grid import Grid
from mlxq.jobs.folder import describe, stage_side_files, versions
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
from mlxq.jobs.publish import check_destination, publish
from mlxq.jobs.rounding import Rounder, output_entries
from mlxq.jobs.search import find_recipe
from mlxq.jobs.verify import checksum_findings, loading_findings
from mlxq.progress import Progress, notice, silent
from mlxq.recipe import Plan, make_plan, read_recipe, resolved_recipe
from mlxq.solvers.calibrated import MOST_BITS

_SPARE_BYTES = 16 << 20
"""For headers, the report and the card."""


@dataclass(frozen=True)
class _Calibration:
    schedule: Schedule
    text: CalibrationText
    excluded: dict[str, str]
    """The modules that would be calibrated if they could, and why they cannot."""
    paths: set[str]
    tuning: Tuning | None


def _wants_calibration(plan: Plan, source: Source) -> dict[str, Grid]:
    rounded = {row.module.path: row.grid for row in plan.rows if row.grid and not row.lossless}
    return {p: g for p, g in rounded.items() if g.bits <= MOST_BITS and source.stored(p, g) is None}


def _prepare_calibration(
    source: Source, wanted: dict[str, Grid], text: CalibrationText, tuning: Tuning | None
) -> _Calibration:
    walk = schedule(source)
    excluded = {path: walk.excluded[path] for path in wanted if path in walk.excluded}
    excluded |= {
        path: f"{grid.mode} is a floating-point mode"
        for path, grid in wanted.items()
        if grid.mode != "affine"
    }
    return _Calibration(walk, text, excluded, set(wanted) - set(excluded), tuning)


def _finished(output: Path, inputs: str) -> Report | None:
    """The report of `output`, if these very inputs made it and it is whole."""
    try:
        report = read_report(output)
    except MlxqError:
        return None
    return report if report["inputs"] == inputs and not list(checksum_findings(output, report)) else None


def _write(
    source: Source,
    plan: Plan,
    header: dict[str, Any],
    calibration: _Calibration | None,
    space: Workspace,
    inputs: str,
    progress: Progress,
) -> Report:
    side = sum((source.folder / name).stat().st_size for name in side_files(source.folder))
    width = max(min(module.shape) for module in plan.layout.modules if len(module.shape) == 2)
    # Hidden states of both models, saved after one block while those of the block before still stand.
    states = 16 * calibration.text.size * width if calibration else 0
    if calibration and calibration.tuning:  # every block's inputs, until the backward pass has used them
        states += 4 * min(calibration.text.size, GRADIENT_TOKENS) * width * len(calibration.schedule.blocks)
    space.require_space(plan.nbytes + side + states + _SPARE_BYTES)
    stage_side_files(source, plan, space.staged)
    grids = {row.module.path: row.grid for row in plan.rows if row.grid}
    writer = ShardWriter(space.staged, space.root / "journal", output_entries(source, grids))
    if writer.steps:
        notice(f"Going on with the unfinished run for {space.output.name}.")
    rounder = Rounder(source, grids, writer, progress)
    rounder.write_data_free(calibration.paths if calibration else set())
    if calibration:
        windows = calibration.text.windows(source, space.root, progress)
        header = header | {"$calibration": calibration.text.record(windows)}
        rounder.write_calibrated(calibration.schedule, windows, space.root, calibration.tuning)
    writer.finish(plan.layout.size)
    report = describe(
        source, plan, space.staged, writer.steps, header, calibration.excluded if calibration else {}, inputs
    )
    if finding := next(loading_findings(space.staged, source.trust_remote_code, progress), None):
        raise SourceError(
            f"The result fails its checks, so it was not kept: {finding}. Try 16 bits for what is named."
        )
    return report


def quantize(
    model: PathLike | None = None,
    recipe: RecipeLike | None = None,
    output: PathLike = "mlx_model",
    *,
    method: str | None = None,
    calibration: Files = (),
    calibration_tokens: int | None = None,
    target_bits: float | None = None,
    target_size: int | str | None = None,
    force: bool = False,
    upload_repo: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> Report:
    """Quantize a folder or Hub model by a recipe, and return the report of the folder written.

    `recipe` is a path, a bundled name or a dict. `model` and `method` default to the recipe's; the method
    is otherwise `calibrated`. `calibration` names files of text, or `"self"`. With a target, the recipe
    is searched for first, and `recipe` pins what it names. A run that was stopped goes on where it was.

        mlxq.quantize("HuggingFaceTB/SmolLM2-135M-Instruct", "4bit", "smol-4bit")
    """
    source, rules = open_inputs(model, recipe, revision, trust_remote_code)
    method = choose_method(method, rules)
    if upload_repo:
        check_destination(upload_repo, source.location.repo)
    output = Path(output).expanduser()
    check_replaceable(output, source.folder, force=True)
    if target_bits is not None or target_size is not None:
        if not (output / REPORT).exists():
            check_replaceable(output, source.folder, force)
        found = find_recipe(
            source, rules, target_bits, target_size, calibration, calibration_tokens, method, False, progress
        )
        notice(
            f"Found a recipe of {found.plan.bits_per_weight:.3f} bits a weight, "
            f"with a predicted KL of {found.predicted_kl:.4f}."
        )
        rules = replace(read_recipe(found.recipe), tuning=rules.tuning if rules else {})
    plan = make_plan(rules, survey(source))
    for note in [*plan.notes, *dropped_notes(source)]:
        notice(note)

    header: dict[str, Any] = {"$method": method}
    prepared, tuning = None, None
    if method != "rtn" and (wanted := _wants_calibration(plan, source)):
        recorded = dict(rules.calibration) if rules else {}
        if method == "tuned":
            settings = dict(rules.tuning) if rules else {}
            if "nsamples" in settings:
                recorded.setdefault("tokens", settings.pop("nsamples") * WINDOW)
            tuning = Tuning.of(**settings)
            header["$tuning"] = asdict(tuning)
        text = calibration_text(source, calibration, calibration_tokens, recorded)
        prepared = _prepare_calibration(source, wanted, text, tuning)
    else:
        load_tokenizer(source.folder, trust_remote_code)
        if calibration or calibration_tokens:
            notice("Nothing in this run is calibrated, so the calibration options are not used.")

    with workspace(output) as space:
        parts = [
            source.digest,
            resolved_recipe(plan),
            header,
            prepared and prepared.text.fingerprint(),
            versions(),
        ]
        inputs = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
        if not force and (report := _finished(output, inputs)):
            notice(f"{output} already holds the result of this command.")
            space.clear()
        else:
            check_replaceable(output, source.folder, force)
            settled = settle(source, plan, progress)
            for note in settled.notes[len(plan.notes) :]:
                notice(note)
            space.claim(inputs)
            try:
                report = _write(source, settled, header, prepared, space, inputs, progress)
            except SourceError:
                space.clear()
                raise
            check_replaceable(output, source.folder, force)
            space.install()
    if upload_repo:
        publish(output, upload_repo, trust_remote_code=trust_remote_code, progress=progress)
    return report

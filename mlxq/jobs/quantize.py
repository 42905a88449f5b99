"""The main job: a source and a recipe to a folder that stock mlx-lm loads."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxq.checkpoint.architecture import load_tokenizer
from mlxq.checkpoint.location import side_files
from mlxq.checkpoint.report import REPORT, Report, read_report
from mlxq.checkpoint.shards import ShardWriter
from mlxq.checkpoint.source import Source
from mlxq.checkpoint.survey import dropped_notes, survey
from mlxq.checkpoint.workspace import Workspace, check_replaceable, workspace
from mlxq.errors import MlxqError, SourceError
from mlxq.jobs.calibration import Calibration, prepare_calibration
from mlxq.jobs.folder import describe, stage_side_files, versions
from mlxq.jobs.inputs import (
    Files,
    Options,
    PathLike,
    RecipeLike,
    choose_method,
    open_inputs,
    parse_memory,
)
from mlxq.jobs.lossless import settle
from mlxq.jobs.publish import check_destination, publish
from mlxq.jobs.rounding import Rounder, output_entries
from mlxq.jobs.search import find_recipe
from mlxq.jobs.verify import checksum_findings, loading_findings
from mlxq.progress import Progress, notice, silent
from mlxq.recipe import Plan, make_plan, read_recipe, resolved_recipe

_SPARE_BYTES = 16 << 20
"""For headers, the report and the card."""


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
    calibration: Calibration | None,
    space: Workspace,
    inputs: str,
    progress: Progress,
) -> Report:
    side = sum((source.folder / name).stat().st_size for name in side_files(source.folder))
    space.require_space(plan.nbytes + side + (calibration.disk if calibration else 0) + _SPARE_BYTES)
    stage_side_files(source, plan, space.staged)
    grids = {row.module.path: row.grid for row in plan.rows if row.grid}
    writer = ShardWriter(space.staged, space.root / "journal", output_entries(source, grids))
    if writer.steps:
        notice(f"Going on with the unfinished run for {space.output.name}.")
    rounder = Rounder(source, grids, writer, progress)
    rounder.write_data_free(calibration.paths if calibration else set())
    if calibration:
        header = header | calibration.write(rounder, space.root, progress)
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
    max_memory: int | str | None = None,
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

    options = Options(method, calibration, calibration_tokens, parse_memory(max_memory))
    prepared = prepare_calibration(source, plan, rules, options)
    header = {"$method": method} | (prepared.header if prepared else {})
    if not prepared:
        load_tokenizer(source.folder, trust_remote_code)
        if calibration or calibration_tokens:
            notice("Nothing in this run is calibrated, so the calibration options are not used.")

    with workspace(output) as space:
        parts = [
            source.digest,
            resolved_recipe(plan),
            header,
            prepared and prepared.fingerprint(),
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

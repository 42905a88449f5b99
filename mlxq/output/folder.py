"""Everything in an output folder but its weights."""

import hashlib
import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from mlxq.environment import versions
from mlxq.errors import MlxqError
from mlxq.output.card.file import write_card
from mlxq.output.config import output_config
from mlxq.output.report import FORMAT_VERSION, RECIPE, REPORT, Report, read_report
from mlxq.output.results import MIN_EXPERT_TOKENS, Record, RoundingFigures, latest_figures
from mlxq.progress import notice
from mlxq.recipe import METHODS, Plan, dump_recipe, name_paths, resolved_recipe
from mlxq.source.architecture import config_text
from mlxq.source.chat_format import format_stops, template_settings
from mlxq.source.checkpoint import Source, sha256
from mlxq.source.facts import Config
from mlxq.source.side_files import copy_side_files, side_files
from mlxq.source.tensors import INDEX, MTP_FILE, read_json
from mlxq.source.terms import CARD, GATE_PREFIX, inherited_metadata, licences

_UNDERFLOW_ERROR = 0.05
"""Five times the relative squared error of 4 bits."""

DROPPED = "mlx-lm's sanitize() makes nothing of it"


def stage_side_files(source: Source, plan: Plan, folder: Path) -> None:
    """Copy the tokenizer, template, processor, code and licence files, and write the config."""
    copy_side_files(source.folder, folder)
    known = (
        "config.json",
        "README.md",
        ".safetensors",
        ".index.json",
        ".quant",
        "manifest.json",
        ".bin",
        MTP_FILE,
    )
    others = [
        name
        for name in source.location.files
        if not (name.startswith((".", "mlxq-")) or name.endswith(known))
    ]
    if left := [name for name in others if (source.folder / name).is_file() and not (folder / name).exists()]:
        notice(f"Not copied, since no loader reads them: {', '.join(left[:8])}{', ...' * (len(left) > 8)}.")
    config = output_config(source.config, plan.layout, plan.grids)
    (folder / "config.json").write_text(config_text(config | _state_chat_format(source, folder)))


def _update(file: Path, settings: Config) -> None:
    file.write_text(json.dumps((read_json(file) if file.exists() else {}) | settings, indent=2) + "\n")


def _state_chat_format(source: Source, folder: Path) -> Config:
    """Tell stock mlx-lm what mlxq knows of the chat format. Returns what config.json must say of it."""
    tokenizer, stated = source.tokenizer, source.config.get("eos_token_id")
    if not tokenizer.chat_template and (settings := template_settings(source.folder, source.config)):
        _update(folder / "tokenizer_config.json", settings)
    stops = stated if isinstance(stated, list) else [] if stated is None else [stated]
    if not (unsaid := sorted(format_stops(tokenizer) - set(stops))):
        return {}
    _update(folder / "generation_config.json", settings := {"eos_token_id": [*stops, *unsaid]})
    return settings


def _closing_notes(
    source: Source,
    plan: Plan,
    records: list[Record],
    solved: dict[str, RoundingFigures],
    fallbacks: dict[str, str],
) -> list[str]:
    among = [row.module.path for row in plan.rows]
    notes = [
        f"Plain rounding, since {reason}: "
        f"{name_paths([p for p in fallbacks if fallbacks[p] == reason], among)}."
        for reason in dict.fromkeys(fallbacks.values())
    ]
    notes += dict.fromkeys(line for record in records for line in record["notes"])
    twice = [
        p for p in source.stored_grids if p in solved and solved[p]["solver"] not in ("exact", "carried")
    ]
    if twice:
        notes.append(
            f"Already quantized and now rounded again, so the errors add up: {name_paths(twice, among)}."
        )
    plain = (r for r in plan.rows if r.grid and r.grid.bits >= 4 and solved[r.module.path]["solver"] == "rtn")
    if coarse := [row.module.path for row in plain if solved[row.module.path]["error"] > _UNDERFLOW_ERROR]:
        notes.append(
            "Rounded far worse than their bits allow, as happens to weights too small for their grid's "
            f"scales: {name_paths(coarse, among)}. Give them another mode, or 16 bits."
        )
    if undersampled := sum(record["undersampled"] for record in records):
        experts = sum(record["experts"] for record in records)
        notes.append(
            f"{undersampled} of {experts} experts saw fewer than {MIN_EXPERT_TOKENS} tokens. "
            "More calibration tokens, or text like what the model will read, would serve them better."
        )
    return notes


def as_measured(plan: Plan, records: list[Record]) -> Plan:
    """The plan with `lossless` as the rounding found it."""
    solved = latest_figures(records)
    rows = (replace(r, lossless=solved[r.module.path]["lossless"]) if r.grid else r for r in plan.rows)
    return replace(plan, rows=tuple(rows))


def write_recipe(source: Source, plan: Plan, header: dict[str, Any], folder: Path) -> None:
    """Write the recipe that rebuilds the folder. `header` holds its `$` keys."""
    location = source.location
    origin = {"$model": location.repo, "$revision": location.revision} if location.repo else {}
    (folder / RECIPE).write_text(dump_recipe(origin | header | resolved_recipe(plan)))


def gate_of(source: Source) -> str | None:
    """How access to the source is granted. A local copy of a gated model shows that only in its card."""
    asks = any(key.startswith(GATE_PREFIX) for key in inherited_metadata(source.folder))
    return source.location.gated or ("manual" if asks and not source.location.repo else None)


def _method_used(solved: dict[str, RoundingFigures], records: list[Record]) -> str:
    """The furthest method that shaped any weight, which may fall short of the one asked for."""
    if any(record["distillation"] and record["distillation"]["best_tokens"] for record in records):
        return "distilled"
    solvers = {figures["solver"] for figures in solved.values()}
    return next((method for method in reversed(METHODS) if method in solvers), "rtn")


def make_report(
    source: Source,
    plan: Plan,
    records: list[Record],
    header: dict[str, Any],
    excluded: dict[str, str],
    inputs: str,
) -> Report:
    """The report, with no checksums yet. `excluded` says why a module could not be calibrated."""
    solved, location = latest_figures(records), source.location
    fallbacks = {path: why for path, why in excluded.items() if solved[path]["solver"] == "rtn"}
    facts = {
        r.module.path: {"shape": list(r.module.shape), "role": r.module.role, "bytes": r.nbytes}
        for r in plan.rows
    }
    report = {
        "format_version": FORMAT_VERSION,
        "source": {
            "name": location.name,
            "repo": location.repo,
            "revision": location.revision,
            "digest": source.digest if inputs else "",
            "private": location.private,
            "gated": gate_of(source),
            "licenses": licences(source.folder),
            "card": hashlib.sha256(
                json.dumps(inherited_metadata(source.folder), default=str).encode()
            ).hexdigest(),
        },
        "method": (method := _method_used(solved, records)),
        "calibration": None if method == "rtn" else header.get("$calibration"),
        "versions": versions() | ({"mlx-vlm": tried} if (tried := source.parts.tried_with) else {}),
        "inputs": inputs,
        "parameters": plan.layout.size,
        "bytes": plan.nbytes,
        "bits_per_weight": round(plan.bits_per_weight, 4),
        "modules": {path: grid.entry() | facts[path] | solved[path] for path, grid in plan.grids.items()},
        "kept": {row.module.path: facts[row.module.path] for row in plan.rows if not row.grid},
        "fallbacks": fallbacks,
        "notes": [*source.notes, *plan.notes, *_closing_notes(source, plan, records, solved, fallbacks)],
        "dropped": dict.fromkeys(source.dropped, DROPPED),
        "files": {},
        "parts": plan.part_bytes,
        "text_only": source.text_only,
        "stock_faults": source.stock_faults,
    }
    if distillation := next((record["distillation"] for record in records if record["distillation"]), None):
        report["distillation"] = distillation
    if routing := next((record["routing"] for record in records if record["routing"]), None):
        report["routing"] = routing
    return cast(Report, report)


def checksums(folder: Path) -> dict[str, str]:
    """The SHA-256 of each file of a staged folder that has no report or card yet."""
    shards = [path.name for pattern in ("[!.]*.safetensors", MTP_FILE) for path in folder.glob(pattern)]
    return {
        n: sha256(folder / n) for n in sorted(["config.json", INDEX, RECIPE, *shards, *side_files(folder)])
    }


def write_description(source: Source, report: Report, folder: Path, output: Path) -> None:
    """Write the report and the card. What the user added to the card in `output` carries over."""
    (folder / REPORT).write_text(json.dumps(report, indent=1) + "\n")
    same_terms = False
    with suppress(MlxqError, FileNotFoundError):
        before = read_report(output)["source"]
        same_terms = all(before.get(key) == report["source"].get(key) for key in ("repo", "card"))
        shutil.copyfile(output / CARD, folder / CARD)
    write_card(folder, source.folder, renew=not same_terms)

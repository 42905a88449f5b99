"""Say what a recipe, report, checkpoint or manifest holds, and what in it is inconsistent."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.output.card.exports import format_name
from mlxq.output.report import REPORT, read_report
from mlxq.recipe import describe_recipe
from mlxq.source.location import Location, locate_tensors
from mlxq.source.readers.contents import Contents, stated_config
from mlxq.source.readers.encoded import Encoded
from mlxq.source.readers.exports.folder import EXACT, find_manifest, read_manifest
from mlxq.source.readers.exports.manifest import Manifest, parse
from mlxq.source.tensors import INDEX, Entry, choose_shards, read_header, read_json
from mlxq.wording import Summarized, size_text

_DTYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def _totals(tensors: list[tuple[str, int, int]]) -> dict[str, Any]:
    """The sums over (width, weights, bytes) of each tensor, in all and by width."""
    widths: dict[str, dict[str, int]] = {}
    for label, count, size in tensors:
        sums = widths.setdefault(label, {"tensors": 0, "parameters": 0, "bytes": 0})
        for key, value in zip(sums, (1, count, size), strict=True):
            sums[key] += value
    totals = {key: sum(sums[key] for sums in widths.values()) for key in ("tensors", "parameters", "bytes")}
    return totals | {
        "bits_per_weight": round(8 * totals["bytes"] / max(totals["parameters"], 1), 3),
        "widths": dict(sorted(widths.items(), key=lambda item: -item[1]["bytes"])),
    }


def _row(weight: Encoded, stored: Mapping[str, Entry]) -> tuple[str, int, int]:
    return weight.label, math.prod(weight.shape), sum(stored[part].nbytes for part in weight.parts)


def _manifest(manifest: Manifest, on_disk: bool = True) -> dict[str, Any]:
    stored = {name: piece.entry for name, piece in manifest.pieces.items()}
    totals = _totals([_row(weight, stored) for weight in manifest.tensors.values()])
    findings = [*manifest.findings, *(manifest.file_findings() if on_disk else ())]
    if manifest.format != "int8" and (exact := manifest.path.with_name(EXACT)).exists():
        try:
            totals["bytes_of_exact_copies"] = sum(entry.nbytes for entry in read_header(exact).values())
        except MlxqError as error:
            findings.append(str(error))
    return {"kind": "manifest", "format": manifest.format, **totals, "findings": findings}


def _report(folder: Path) -> dict[str, Any]:
    report = read_report(folder)
    try:
        rows = [
            (
                f"{format_name(report)} {Grid(m['bits'], m['group_size'], m['mode'])}",
                math.prod(m["shape"]),
                m["bytes"],
            )
            for m in report["modules"].values()
        ]
        facts: dict[str, Any] = {"kind": "mlxq report", "source": report["source"]["name"]}
        facts |= {
            "method": report["method"],
            "quantized_modules": len(rows),
            "parameters": report["parameters"],
        }
        facts |= {"bytes": report["bytes"], "bits_per_weight": report["bits_per_weight"]}
        facts["widths"] = _totals(rows)["widths"]
    except (LookupError, TypeError) as error:
        raise MlxqError(
            f"{folder / REPORT} is damaged ({error!r}). Quantize or download it again."
        ) from error
    return facts | {
        "findings": [f"{name} is missing" for name in report["files"] if not (folder / name).exists()]
    }


def _shard_findings(location: Location) -> list[str]:
    """Each damaged or missing shard, where opening the checkpoint would stop at the first."""
    findings = []
    for name in choose_shards(location.folder, location.files)[0]:
        try:
            location.header(name)
        except MlxqError as error:
            findings.append(str(error))
    return findings


def _index_findings(location: Location, contents: Contents) -> list[str]:
    if INDEX not in location.files:
        return []
    index = read_json(location.folder / INDEX)
    findings = [
        f"{INDEX} does not list {name}" for name in contents.stored if name not in index["weight_map"]
    ]
    stated = metadata.get("total_size") if isinstance(metadata := index.get("metadata"), dict) else None
    if stated not in (None, size := sum(entry.nbytes for entry in contents.stored.values())):
        findings.append(f"{INDEX} gives a total_size of {stated}, but the tensors have {size} bytes")
    return findings


def _checkpoint(location: Location) -> dict[str, Any]:
    config = stated_config(location)
    facts: dict[str, Any] = {"kind": "checkpoint", "architecture": config.get("model_type")}
    if not (location.alone or location.repo) and (findings := _shard_findings(location)):
        return facts | {"findings": findings}
    try:
        contents = Contents(location, config)
    except MlxqError as error:
        if location.alone:
            raise
        return facts | {"findings": [str(error)]}
    rows = [
        _row(contents.encoded[name], contents.stored)
        if name in contents.encoded
        else (_DTYPE_NAMES.get(entry.dtype, entry.dtype), math.prod(entry.shape), entry.nbytes)
        for name, entry in contents.entries.items()
    ]
    findings = _index_findings(location, contents)
    if contents.format and not contents.encoded:
        findings.append(f"the config says {contents.format}, but no tensor is quantized")
    return facts | {"format": contents.format or "unquantized", **_totals(rows), "findings": findings}


def _json_file(path: Path) -> dict[str, Any]:
    if path.name == REPORT:
        return _report(path.parent)
    try:
        parse(path)
    except MlxqError:
        # Recipes may have comments and trailing commas, and their reader says best where one is broken.
        if "manifest" in path.name:
            raise
        return describe_recipe(path)
    manifest = read_manifest(path)
    return _manifest(manifest) if manifest else describe_recipe(path)


def _facts(path: str | os.PathLike[str], revision: str | None) -> dict[str, Any]:
    local = Path(path).expanduser()
    if local.suffix in (".json", ".safetensors") and not local.exists():
        raise MlxqError(f"There is no file {path}. Check the path.")
    if local.is_file() and local.suffix != ".safetensors":
        return _json_file(local)
    location = locate_tensors(path, revision)
    if (found := find_manifest(location.folder, location.files)) and (manifest := read_manifest(found)):
        return _manifest(manifest, on_disk=not location.repo)
    return _checkpoint(location)


def inspect(path: str | os.PathLike[str], *, revision: str | None = None) -> dict[str, Any]:
    """Describe a recipe, report, manifest or checkpoint (a file, a folder or a Hub id) from its headers.

    The result always has `kind` and `findings`, a list of inconsistencies. For weights it also has
    `format`, `tensors`, `parameters`, `bytes`, `bits_per_weight` and `widths`.

        mlxq.inspect("mlx_model")["bits_per_weight"]
    """
    facts = _facts(path, revision)
    size = (
        f"{size_text(facts['bytes'])}, {facts['bits_per_weight']} bits a weight, " if "bytes" in facts else ""
    )
    return Summarized(facts, f"Inspected {facts['kind']}: {size}{len(facts['findings'])} findings")

"""Write any safetensors checkpoint in a manifest format."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import mlx.core as mx

from mlxq.errors import MlxqError
from mlxq.exporting.writers import int8, tq
from mlxq.output.replacing import check_replaceable
from mlxq.output.workspace import workspace
from mlxq.progress import Progress, notice
from mlxq.source.adapter import with_base
from mlxq.source.architecture import config_text
from mlxq.source.location import Location, locate_tensors
from mlxq.source.readers.contents import Contents, float_config, stated_config
from mlxq.source.readers.encoded import FLOATS
from mlxq.source.readers.exports.folder import EXACT, NOTES, read_manifest
from mlxq.source.side_files import copy_side_files, without_local_paths
from mlxq.source.tensors import Entry
from mlxq.wording import argument

FORMATS = ("tq4_1s", "tq3_1s", "int8")


def _check_output(output: Path, source: Location, force: bool) -> None:
    """Of the files that look like an export's, only those that a manifest in `output` lists are replaced."""
    listed = set()
    for name in (tq.MANIFEST, int8.MANIFEST):
        with suppress(MlxqError):
            if manifest := read_manifest(output / name):
                listed |= {name, *manifest.file_sizes()}
    check_replaceable(output, source.folder, force, listed.__contains__)


def _kept(entries: Mapping[str, Entry], patterns: Sequence[str]) -> set[str]:
    """The tensors that are not rounded: vectors, integers and those that the user names."""
    kept = {n for n, e in entries.items() if len(e.shape) < 2 or e.dtype not in FLOATS or not e.nbytes}
    for pattern in patterns:
        if not (named := [name for name in entries if fnmatchcase(name, pattern)]):
            raise MlxqError(
                f"{argument('keep', pattern)} matches no tensor. Use `*` for any characters, "
                f"and the checkpoint's own names, such as {next(iter(entries))}."
            )
        kept.update(named)
    return kept


def _check(name: str, array: mx.array, layout: str) -> None:
    if mx.issubdtype(array.dtype, mx.floating):
        if not mx.isfinite(array).all():
            raise MlxqError(
                f"{name} holds NaN or infinite values. Fix the checkpoint, "
                f"or name the tensor with {argument('keep')}."
            )
    elif layout == "int8" and not (array.astype(mx.float32).astype(array.dtype) == array).all():
        raise MlxqError(
            f"{name} holds integers too large for the float32 of an int8 export. Use a TQ format."
        )


def _copy_side_files(location: Location, folder: Path) -> None:
    if location.alone:
        return
    copy_side_files(location.folder, folder)
    if "config.json" in location.files:
        config = stated_config(location)
        if (cleaned := without_local_paths(float_config(config))) == config:
            shutil.copyfile(location.folder / "config.json", folder / "config.json")
        else:
            (folder / "config.json").write_text(config_text(cleaned))


def export_manifest(
    model: str | os.PathLike[str],
    output: Path,
    layout: str,
    keep: Sequence[str],
    revision: str | None,
    force: bool,
    progress: Progress,
) -> None:
    """`layout` is one of `FORMATS`. Tensors whose names match a pattern in `keep` are not rounded."""
    location = with_base(locate_tensors(model, revision))
    contents = Contents(location, stated_config(location))
    entries = contents.entries
    kept = _kept(entries, keep) if entries else set()
    if len(kept) == len(entries):
        raise MlxqError(
            f"{model} has no floating-point matrix left to round. Check the model and {argument('keep')}."
        )
    if contents.encoded:
        notice(f"{location.name} is already quantized ({contents.format}), so the errors add up.")
    total, done = sum(entry.nbytes for entry in entries.values()), 0
    tensors: dict[str, mx.array] = {}

    def take(name: str) -> mx.array:
        nonlocal done
        progress("Exporting", done, total)
        done += entries[name].nbytes
        mx.eval(array := tensors.pop(name))
        if name not in kept or entries[name].dtype not in FLOATS:
            _check(name, array, layout)
        return array

    _check_output(output, location, force)
    with workspace(output) as space:
        # Another run may have finished between the first check and the lock.
        _check_output(output, location, force)
        space.clear()
        try:
            space.staged.mkdir()
            _copy_side_files(location, space.staged)
            notes = {"format_version": 1, "dtypes": {name: entry.dtype for name, entry in entries.items()}}
            (space.staged / NOTES).write_text(json.dumps(notes, indent=2) + "\n")
            if layout == "int8":
                space.require_space(int8.lay_out(entries, kept)[1])
                tensors.update(contents.load())
                int8.write(space.staged, entries, kept, take)
            else:
                floats = {name: entry for name, entry in entries.items() if entry.dtype in FLOATS}
                space.require_space(
                    tq.size(floats, layout.upper()) + sum(entries[name].nbytes for name in kept)
                )
                tensors.update(contents.load())
                tq.write(space.staged, layout.upper(), floats, kept, take)
                if exact := {name: array for name, array in contents.load().items() if name in kept}:
                    mx.eval(exact)
                    with (space.staged / EXACT).open("wb") as file:
                        mx.save_safetensors(file, exact)
        except BaseException:
            # An export is quick and does not resume, so a failed one leaves nothing.
            space.clear()
            raise
        space.install()
    progress("Exporting", total, total)

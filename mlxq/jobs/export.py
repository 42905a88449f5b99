"""Write any safetensors checkpoint in a manifest format."""

import os
import shutil
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import mlx.core as mx

from mlxq.checkpoint.architecture import config_text
from mlxq.checkpoint.location import Location, locate_tensors, side_files
from mlxq.checkpoint.readers import int8, tq
from mlxq.checkpoint.readers.contents import Contents, float_config, stated_config
from mlxq.checkpoint.readers.encoded import FLOATS
from mlxq.checkpoint.readers.exported import EXACT, write_notes
from mlxq.checkpoint.replacing import check_replaceable, is_model_file
from mlxq.checkpoint.tensors import Entry
from mlxq.checkpoint.workspace import workspace
from mlxq.errors import MlxqError
from mlxq.progress import Progress, notice, silent
from mlxq.wording import argument

FORMATS = ("tq4_1s", "tq3_1s", "int8")


def _belongs(name: str) -> bool:
    return is_model_file(name) or name in (tq.MANIFEST, int8.MANIFEST, int8.BLOB) or name.endswith(".quant")


def _kept(entries: Mapping[str, Entry], patterns: Sequence[str]) -> set[str]:
    """The tensors that are not rounded: vectors, integers and those that the user names."""
    kept = {n for n, e in entries.items() if len(e.shape) < 2 or e.dtype not in FLOATS or not e.nbytes}
    for pattern in patterns:
        if not (named := [name for name in entries if fnmatchcase(name, pattern)]):
            raise MlxqError(
                f"{argument('keep', pattern)} matches no tensor. Use `*` for any characters, "
                "and the checkpoint's own "
                f"names, such as {next(iter(entries))}."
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
    for name in side_files(location.folder):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(location.folder / name, folder / name)
    if "config.json" in location.files:
        config = stated_config(location)
        if float_config(config) == config:
            shutil.copyfile(location.folder / "config.json", folder / "config.json")
        else:
            (folder / "config.json").write_text(config_text(float_config(config)))


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    format: str,
    keep: Sequence[str] = (),
    revision: str | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> Path:
    """Write `model` into the folder `output` as `tq4_1s`, `tq3_1s` or `int8`, and return that folder.

    `model` is a folder, a Hub id or one safetensors file, of any architecture. Tensors whose names match
    a pattern in `keep` are not rounded.

        mlxq.export("HuggingFaceTB/SmolLM2-135M-Instruct", "smol-int8", format="int8")
    """
    if (layout := format.lower()) not in FORMATS:
        raise MlxqError(f"There is no export format {format!r}. Choose one of {', '.join(FORMATS)}.")
    output = Path(output).expanduser()
    location = locate_tensors(model, revision)
    contents = Contents(location, stated_config(location))
    entries = contents.entries
    kept = _kept(entries, [keep] if isinstance(keep, str) else keep) if entries else set()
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

    check_replaceable(output, location.folder, force, _belongs)
    with workspace(output) as space:
        # Another run may have finished between the first check and the lock.
        check_replaceable(output, location.folder, force, _belongs)
        space.clear()
        try:
            space.staged.mkdir()
            _copy_side_files(location, space.staged)
            write_notes(space.staged, {name: entry.dtype for name, entry in entries.items()})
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
                    with (space.staged / EXACT).open("wb") as file:
                        mx.save_safetensors(file, exact)
        except BaseException:
            # An export is quick and does not resume, so a failed one leaves nothing.
            space.clear()
            raise
        space.install()
    progress("Exporting", total, total)
    return output

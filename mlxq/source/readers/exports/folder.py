"""A folder that `mlxq export` wrote, read back as a source."""

import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import mlx.core as mx

from mlxq.errors import MlxqError
from mlxq.source.location import Location
from mlxq.source.readers.encoded import Encoded
from mlxq.source.readers.exports import int8, tq
from mlxq.source.readers.exports.manifest import Manifest, Piece, parse
from mlxq.source.tensors import DTYPES, read_json

NOTES = "mlxq-export.json"
"""The true name and dtype of each tensor, for which the manifests have no field."""
EXACT = "mlxq-exact.safetensors"
"""Beside a TQ manifest, unrounded copies of the tensors that its blocks would ruin."""

_COPY_BYTES = 1 << 24


def find_manifest(folder: Path, files: Iterable[str]) -> Path | None:
    """The manifest among a folder's files, unless it has ordinary weights."""
    names = sorted(files)
    if any(name.endswith(".safetensors") and name != EXACT for name in names):
        return None
    found = [name for name in names if name == tq.MANIFEST or name.endswith(int8.SUFFIX)]
    if len(found) > 1:
        raise MlxqError(
            f"{folder} holds several manifests ({', '.join(found)}). Give each a folder of its own."
        )
    return folder / found[0] if found else None


def read_manifest(path: Path) -> Manifest | None:
    """None for a JSON file of another kind."""
    data, repeated = parse(path)
    if not (tq.describes(data) or int8.describes(data)):
        return None
    manifest = tq.read(path, data) if tq.describes(data) else int8.read(path, data)
    manifest.findings += repeated
    return manifest


def _read_notes(location: Location) -> dict[str, str]:
    if NOTES not in location.files:
        return {}
    dtypes = read_json(location.folder / NOTES).get("dtypes")
    if not isinstance(dtypes, dict) or not all(str(dtype) in DTYPES for dtype in dtypes.values()):
        raise MlxqError(f"{location.folder / NOTES} is damaged. Export the model again.")
    return dtypes


def _spool(folder: Path, pieces: Mapping[str, Piece], target: int) -> None:
    """Copy bare bytes behind a safetensors header, the only way to have MLX read them lazily."""
    header, end = {}, 0
    for name, piece in pieces.items():
        entry = piece.entry
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end + entry.nbytes]}
        end += entry.nbytes
    text = json.dumps(header).encode()
    with open(target, "wb") as output:
        output.write(len(text).to_bytes(8, "little") + text)
        for piece in pieces.values():
            with (folder / piece.file).open("rb") as file:
                file.seek(piece.offset)
                for start in range(0, piece.entry.nbytes, _COPY_BYTES):
                    output.write(file.read(min(_COPY_BYTES, piece.entry.nbytes - start)))


class Exported:
    """The stored tensors of a manifest, and how to make the model's own from them."""

    def __init__(
        self, location: Location, path: Path, shapes: Callable[[], Mapping[str, tuple[int, ...]]]
    ) -> None:
        if not (manifest := read_manifest(path)):
            raise MlxqError(f"{path} is no manifest of weights, and {path.parent} has no safetensors either.")
        self._location, self._manifest = location, manifest
        self._refuse(manifest.findings)
        self.format = manifest.format
        self.entries = {name: piece.entry for name, piece in manifest.pieces.items()}
        self.files = [path.name, *manifest.file_sizes(), *(n for n in (NOTES, EXACT) if n in location.files)]
        if not location.repo:
            self._refuse(manifest.file_findings())
        dtypes = _read_notes(location)
        names = self._true_names(dtypes or shapes()) if self.format in tq.BITS else {}
        self.encoded: dict[str, Encoded] = {}
        for listed, weight in manifest.tensors.items():
            name = names.get(listed, listed)
            self.encoded[name] = replace(weight, dtype=dtypes.get(name))
        if EXACT in location.files:
            for name, entry in location.header(EXACT).items():
                if name in self.encoded and self.encoded[name].shape != entry.shape:
                    self._refuse([f"{name} has another shape in {EXACT}"])
                # The copy stands in for the blocks, which are then never read.
                for part in self.encoded.pop(name).parts if name in self.encoded else ():
                    del self.entries[part]
                self.entries[name] = entry

    def _refuse(self, findings: Iterable[str]) -> None:
        for finding in findings:
            raise MlxqError(f"{self._manifest.path}: {finding}. Export or download the model again.")

    def _true_names(self, known: Iterable[str]) -> dict[str, str]:
        """Dots cannot be told from underscores, so a name is looked up and never guessed."""
        names: dict[str, str] = {}
        for name in known:
            if names.setdefault(tq.flat_name(name), name) != name:
                self._refuse([f"{tq.flat_name(name)} stands for two of the model's tensors"])
        if unknown := [name for name in self._manifest.tensors if name not in names]:
            self._refuse([f"the model has no tensor that {unknown[0]} stands for, by {NOTES} or config.json"])
        return names

    @cached_property
    def _copy(self) -> str:
        self._location.fetch(self.files)
        self._refuse(self._manifest.file_findings())
        try:
            descriptor, path = tempfile.mkstemp(prefix="mlxq-", suffix=".safetensors")
            # Arrays keep the file open, so they outlive its name.
            weakref.finalize(self, os.unlink, path)
            _spool(self._location.folder, self._manifest.pieces, descriptor)
        except OSError as error:
            raise MlxqError(
                f"Cannot copy {self._location.folder} into {tempfile.gettempdir()}: {error.strerror}. "
                "Make room there, or set TMPDIR to a larger disk."
            ) from error
        return path

    def load(self) -> dict[str, mx.array]:
        tensors = mx.load(self._copy)
        return tensors | mx.load(str(self._location.folder / EXACT)) if EXACT in self.files else tensors

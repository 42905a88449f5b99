"""What the manifest formats share: tensors as bare bytes, in files that a JSON file describes."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxq.errors import MlxqError
from mlxq.source.readers.encoded import Encoded
from mlxq.source.tensors import Entry

MAX_BYTES = 100_000_000
MAX_DIMENSION = 2**31 - 1


@dataclass(frozen=True)
class Piece:
    """Where the bytes of one stored tensor lie."""

    file: str
    offset: int
    entry: Entry


@dataclass
class Manifest:
    """A manifest as read. Its faults are collected, so that `inspect` can list them all."""

    path: Path
    format: str
    tensors: dict[str, Encoded] = field(default_factory=dict)
    pieces: dict[str, Piece] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)

    def file_sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for piece in self.pieces.values():
            sizes[piece.file] = max(sizes.get(piece.file, 0), piece.offset + piece.entry.nbytes)
        return sizes

    def file_findings(self) -> Iterator[str]:
        """What is wrong with the files on disk."""
        folder, missing = self.path.parent.resolve(), []
        # The Hub's cache holds every file as a link to a blob outside the snapshot.
        cached = folder.parent.name == "snapshots"
        for name, size in self.file_sizes().items():
            path = folder / name
            if not path.is_file():
                missing.append(name)
            elif not cached and path.resolve().parent != folder:
                yield f"{name} is a link to a file outside the manifest's folder"
            elif path.stat().st_size != size:
                yield f"{name} has {path.stat().st_size:,} bytes, where the manifest needs {size:,}"
        if missing:
            yield f"{missing[0]} is missing" + (
                f", and so are {len(missing) - 1} more files" if missing[1:] else ""
            )


def _number(text: str) -> float:
    """JSON has one kind of number, and some writers spell 256 as 256.0."""
    return int(value) if (value := float(text)).is_integer() else value


def parse(path: Path) -> tuple[Any, list[str]]:
    """A JSON file in any Unicode encoding, perhaps under a title line, and the keys that it repeats."""
    repeated = []

    def merge(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged = {}
        for key, value in pairs:
            if key in merged:
                repeated.append(f"the key {key} is repeated")
            merged[key] = value
        return merged

    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
        data = path.read_bytes()
        text = re.sub(r"\A\s*[^\s{\[][^{\r\n]*[\r\n]", "", data.decode(json.detect_encoding(data)))
        return json.loads(text, object_pairs_hook=merge, parse_float=_number), repeated
    except OSError as error:
        raise MlxqError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise MlxqError(f"{path} is not valid JSON ({error}). Fix it or download it again.") from error


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**62


def is_shape(value: Any) -> bool:
    return isinstance(value, list) and all(is_count(size) and size <= MAX_DIMENSION for size in value)


def is_file_name(value: Any) -> bool:
    """Whether a name stays within its folder, on any system."""
    return (
        isinstance(value, str) and bool(re.fullmatch(r"[^/\\:\0]{1,255}", value)) and value not in (".", "..")
    )

"""The int8 manifest: one blob with no header, all float32 data first and then all int8 data."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.solvers import int8
from mlxq.source.readers.encoded import Encoded, Tensors
from mlxq.source.readers.exports.manifest import Manifest, Piece, is_count, is_shape
from mlxq.source.tensors import Entry

SUFFIX = ".manifest.json"
SCALE_AXES = {"col": 1, "grp": 0}


def is_turned(name: str, item: Mapping[str, Any]) -> bool:
    """The format stores matrices [in, out]. PyTorch and MLX keep one that they call `weight` [out, in]."""
    return item.get("quant") == "col" and name.rpartition(".")[2] == "weight"


def describes(data: Any) -> bool:
    return isinstance(data, dict) and any(isinstance(item, dict) and "dims" in item for item in data.values())


def _fault(item: Any) -> str | None:
    """Why an entry cannot be read at all."""
    if not isinstance(item, dict) or not is_shape(item.get("dims")):
        return "has no list of sizes as its dims"
    if item.get("dtype") not in ("f32", "i8"):
        return f"has the dtype {item.get('dtype')!r}, which is neither f32 nor i8"
    kind = item.get("quant"), len(item["dims"])
    if item["dtype"] == "i8" and not (kind == ("col", 2) or (kind[0] == "grp" and kind[1])):
        return f"has the quant {kind[0]!r}, which is neither grp nor a matrix's col"
    for key in ("offset",) if item["dtype"] == "f32" else ("scaleOffset", "i8ByteOffset"):
        if not is_count(item.get(key)):
            return f"has the {key} {item.get(key)!r}, which is no place in the blob"
    return None


def _add(manifest: Manifest, blob: str, name: str, item: dict[str, Any]) -> None:
    dims, counts = tuple(item["dims"]), {"count": math.prod(item["dims"])}
    if item["dtype"] == "f32":
        manifest.pieces[name] = Piece(blob, 4 * item["offset"], Entry("F32", dims))
        manifest.tensors[name] = Encoded("float32", dims, (name,), lambda tensors: tensors[name])
    else:
        axis, scales, turned = SCALE_AXES[item["quant"]], f"the scales of {name}", is_turned(name, item)
        counts["scaleCount"] = dims[axis]

        def decode(tensors: Tensors) -> mx.array:
            values = int8.decode(tensors[name], tensors[scales], axis)
            return mx.contiguous(values.T) if turned else values

        manifest.pieces[name] = Piece(blob, item["i8ByteOffset"], Entry("I8", dims))
        manifest.pieces[scales] = Piece(blob, 4 * item["scaleOffset"], Entry("F32", (dims[axis],)))
        shape = dims[::-1] if turned else dims
        manifest.tensors[name] = Encoded(f"int8 {item['quant']}", shape, (name, scales), decode)
    for key, count in counts.items():
        if item.get(key) != count:
            manifest.findings.append(f"{name} has the {key} {item.get(key)!r}, but its dims give {count}")


def _seams(pieces: Mapping[str, Piece]) -> Iterator[str]:
    end, last = 0, ""
    for name, piece in sorted(pieces.items(), key=lambda item: (item[1].offset, item[1].entry.nbytes)):
        if piece.offset > end:
            yield f"there is a gap of {piece.offset - end:,} bytes before {name}"
        elif piece.offset < end:
            shared = min(end - piece.offset, piece.entry.nbytes)
            yield f"there is an overlap of {shared:,} bytes between {last} and {name}"
        if piece.offset + piece.entry.nbytes > end:
            end, last = piece.offset + piece.entry.nbytes, name


def read(path: Path, data: dict[str, Any]) -> Manifest:
    manifest = Manifest(path, "int8")
    blob = re.sub(r"(?i)(\.manifest)?\.json$", "", path.name) + ".bin"
    for name, item in data.items():
        if fault := _fault(item):
            manifest.findings.append(f"{name} {fault}")
        else:
            _add(manifest, blob, name, item)
    manifest.findings += _seams(manifest.pieces)
    return manifest

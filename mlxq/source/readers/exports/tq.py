"""TQ4_1S and TQ3_1S: `manifest.json`, and the bare blocks of each tensor in a `.quant` file."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.errors import MlxqError
from mlxq.solvers import tq
from mlxq.source.readers.encoded import Encoded, Tensors, ceil_div
from mlxq.source.readers.exports.manifest import MAX_DIMENSION, Manifest, Piece, is_file_name, is_shape
from mlxq.source.tensors import Entry

MANIFEST = "manifest.json"
BITS = {"TQ4_1S": 4, "TQ3_1S": 3}


def flat_name(name: str) -> str:
    return name.replace(".", "_")


def blocks_entry(shape: Iterable[int], bits: int) -> Entry:
    return Entry("U8", (ceil_div(math.prod(shape), tq.BLOCK), tq.block_bytes(bits)))


def _weight(layout: str, name: str, shape: tuple[int, ...]) -> Encoded:
    def decode(tensors: Tensors) -> mx.array:
        values, count = tq.decode(tensors[name], BITS[layout]), math.prod(shape)
        return (values if values.size == count else values.flatten()[:count]).reshape(shape)

    return Encoded(layout, shape, (name,), decode)


def describes(data: Any) -> bool:
    return isinstance(data, dict) and "tensors" in data and isinstance(data.get("format"), str)


def read(path: Path, data: dict[str, Any]) -> Manifest:
    layout = data["format"].upper()
    if layout not in BITS or data.get("version") != 1:
        raise MlxqError(
            f"{path}: mlxq does not read version {data.get('version')!r} of the format {layout}, only "
            f"version 1 of {' and '.join(BITS)}. Give the model's 16-bit original."
        )
    if not isinstance(data["tensors"], list):
        raise MlxqError(f"{path}: `tensors` must be a list. Fix it or download it again.")
    manifest, owners = Manifest(path, layout), dict[str, str]()
    for index, item in enumerate(data["tensors"]):
        name, shape, file = (
            item.get(k) if isinstance(item, dict) else None for k in ("name", "shape", "file")
        )
        if not isinstance(name, str):
            manifest.findings.append(f"tensor {index} has no name")
        elif name in manifest.tensors:
            manifest.findings.append(f"{name} is listed twice")
        elif not (shape is not None and is_shape(shape) and math.prod(shape) // tq.BLOCK < MAX_DIMENSION):
            manifest.findings.append(f"{name} has the shape {shape!r}, which is not a list of sizes")
        elif not (file and is_file_name(file)):
            manifest.findings.append(f"{name} names {file!r}, which is not a file of the manifest's folder")
        else:
            if owners.setdefault(file, name) != name:
                manifest.findings.append(f"{name} and {owners[file]} share the file {file}")
            manifest.tensors[name] = _weight(layout, name, tuple(shape))
            manifest.pieces[name] = Piece(file, 0, blocks_entry(shape, BITS[layout]))
    return manifest

"""TQ4_1S and TQ3_1S: `manifest.json`, and the bare blocks of each tensor in a `.quant` file."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.checkpoint.readers.encoded import Encoded, Tensors, ceil_div
from mlxq.checkpoint.readers.manifest import MAX_DIMENSION, Manifest, Piece, is_file_name, is_shape
from mlxq.checkpoint.shards import raw_bytes
from mlxq.checkpoint.tensors import Entry
from mlxq.errors import MlxqError
from mlxq.solvers import tq
from mlxq.wording import argument

MANIFEST = "manifest.json"
BITS = {"TQ4_1S": 4, "TQ3_1S": 3}
_BLOCKS_AT_ONCE = 1 << 13
_LARGEST = 2.0**14
"""No block of smaller weights overflows its float16 scales."""


def flat_name(name: str) -> str:
    return name.replace(".", "_")


def _blocks(shape: Iterable[int], bits: int) -> Entry:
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
            manifest.pieces[name] = Piece(file, 0, _blocks(shape, BITS[layout]))
    return manifest


def size(entries: Mapping[str, Entry], layout: str) -> int:
    return sum(_blocks(entry.shape, BITS[layout]).nbytes for entry in entries.values())


def _listing(entries: Mapping[str, Entry]) -> dict[str, dict[str, Any]]:
    listing, owners = {}, dict[str, str]()
    for name, entry in entries.items():
        file = re.sub(r"[^\w-]", "_", name) + ".quant"
        # macOS compares file names without their case.
        if (other := owners.setdefault(file.casefold(), name)) != name:
            raise MlxqError(
                f"{name} and {other} would both be stored as {file}. Use {argument('format', 'int8')}."
            )
        listing[name] = {
            "name": flat_name(name),
            "shape": entry.shape,
            "file": file,
            "original_size": entry.nbytes,
        }
    return listing


def write(
    folder: Path,
    layout: str,
    entries: Mapping[str, Entry],
    kept: Collection[str],
    take: Callable[[str], mx.array],
) -> None:
    """`take` gives each tensor once. One whose size 32 does not divide is padded with zeros.

    Those in `kept` have an exact copy elsewhere, so their blocks may saturate rather than fail.
    """
    listing = _listing(entries)
    for name, item in listing.items():
        values = take(name)
        if name in kept:
            values = mx.clip(mx.nan_to_num(values), -_LARGEST, _LARGEST)
        if short := -values.size % tq.BLOCK:
            values = mx.pad(values.flatten(), (0, short))
        values = values.reshape(values.size // tq.BLOCK, tq.BLOCK)
        with (folder / item["file"]).open("wb") as file:
            for start in range(0, values.shape[0], _BLOCKS_AT_ONCE):
                blocks = tq.encode(values[start : start + _BLOCKS_AT_ONCE], BITS[layout])
                if not mx.isfinite(tq.scales_of(blocks)).all():
                    raise MlxqError(
                        f"{name} is too large for the float16 scales of {layout}. "
                        f"Use {argument('format', 'int8')}."
                    )
                file.write(raw_bytes(blocks))
    head = {"format": layout, "version": 1, "model_info": {}, "quantization": {}}
    (folder / MANIFEST).write_text(json.dumps(head | {"tensors": list(listing.values())}, indent=2) + "\n")

"""The int8 manifest and its blob. `readers.int8` describes them."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.output.shards import raw_bytes
from mlxq.solvers import int8
from mlxq.source.readers.exports.int8 import SCALE_AXES, SUFFIX, is_turned
from mlxq.source.tensors import Entry

MANIFEST = f"model-int8{SUFFIX}"
BLOB = "model-int8.bin"


def lay_out(entries: Mapping[str, Entry], kept: Collection[str]) -> tuple[dict[str, dict[str, Any]], int]:
    """The manifest of these tensors, in their order, and the size of the blob."""
    items: dict[str, dict[str, Any]] = {}
    floats = 0
    for name, entry in entries.items():
        dims, count = entry.shape, math.prod(entry.shape)
        if name in kept:
            items[name] = {"dims": dims, "dtype": "f32", "count": count, "offset": floats}
            floats += count
            continue
        item = items[name] = {"dims": dims, "dtype": "i8", "quant": "col" if len(dims) == 2 else "grp"}
        item["dims"] = dims = dims[::-1] if is_turned(name, item) else dims
        item |= {"count": count, "scaleCount": dims[SCALE_AXES[item["quant"]]], "scaleOffset": floats}
        floats += item["scaleCount"]
    end = 4 * floats
    for item in items.values():
        if item["dtype"] == "i8":
            item["i8ByteOffset"] = end
            end += item["count"]
    return items, end


def write(
    folder: Path, entries: Mapping[str, Entry], kept: Collection[str], take: Callable[[str], mx.array]
) -> None:
    """`take` gives each tensor once. Those in `kept` are stored as float32."""
    items, _ = lay_out(entries, kept)
    with (folder / BLOB).open("wb") as blob:
        for name, item in items.items():
            values = take(name)
            if name in kept:
                places = {4 * item["offset"]: values.astype(mx.float32)}
            else:
                turned = is_turned(name, item)
                codes, scales = int8.encode(values, 0 if turned else SCALE_AXES[item["quant"]])
                places = {4 * item["scaleOffset"]: scales, item["i8ByteOffset"]: codes.T if turned else codes}
            mx.eval(*places.values())
            for offset, array in places.items():
                if array.size:
                    blob.seek(offset)
                    blob.write(raw_bytes(array))
    (folder / MANIFEST).write_text(json.dumps(items) + "\n")

"""TQ4_1S and TQ3_1S manifests and their `.quant` files."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.errors import MlxqError
from mlxq.output.shards import raw_bytes
from mlxq.solvers import tq
from mlxq.source.readers.exports.tq import BITS, MANIFEST, blocks_entry, flat_name
from mlxq.source.tensors import Entry
from mlxq.wording import argument

_BLOCKS_AT_ONCE = 1 << 13
_LARGEST = 2.0**14
"""No block of smaller weights overflows its float16 scales."""


def size(entries: Mapping[str, Entry], layout: str) -> int:
    return sum(blocks_entry(entry.shape, BITS[layout]).nbytes for entry in entries.values())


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

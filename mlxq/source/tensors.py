"""Safetensors checkpoints: which files count, what their headers say, and their tensors read lazily."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.errors import MlxqError
from mlxq.progress import notice

INDEX = "model.safetensors.index.json"
SHARD_PATTERN = "model*.safetensors"
TOWERS_FILE = "towers.safetensors"
MTP_FILE = "mtp.weights"
"""A safetensors file. Some loaders take every file of that extension, in any subfolder, as the model."""
MTP_FILES = (MTP_FILE, "mtp.safetensors")
"""The second is the name that publishers use, and mlxq's first release."""
GPTQ_SETTINGS_FILES = {"gptq": "quantize_config.json", "auto-round": "quantization_config.json"}
"""By `quant_method`: the file that repeats the `quantization_config` of such a checkpoint."""
MAX_HEADER_BYTES = 100_000_000
GGUF_REMEDY = (
    "GGUF is llama.cpp's format, which mlxq does not read. "
    "Give the safetensors model that it was made from: its model card names it as base_model."
)
_LFS_POINTER = b"version https://git-lfs"

DTYPES = {
    "BOOL": mx.bool_,
    "U8": mx.uint8,
    "I8": mx.int8,
    "U16": mx.uint16,
    "I16": mx.int16,
    "U32": mx.uint32,
    "I32": mx.int32,
    "U64": mx.uint64,
    "I64": mx.int64,
    "F16": mx.float16,
    "BF16": mx.bfloat16,
    "F32": mx.float32,
    "F8_E4M3": mx.uint8,
    "F8_E8M0": mx.uint8,
}
"""What `mx.load` makes of each safetensors dtype that it reads."""


@dataclass(frozen=True)
class Entry:
    """One tensor of a header."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].size

    def placeholder(self) -> mx.array:
        return mx.zeros(self.shape, DTYPES[self.dtype])


def entry_of(array: mx.array) -> Entry:
    return Entry(next(name for name, dtype in DTYPES.items() if dtype == array.dtype), tuple(array.shape))


def refuse_pointer(path: Path) -> None:
    """Stop at the small text that a clone without Git LFS leaves in place of a large file."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise MlxqError(
                f"{path} is a Git LFS pointer, not the file itself. "
                "Run `git lfs install && git lfs pull` in that folder, or give the model's Hub id."
            )


def read_json(path: Path) -> dict[str, Any]:
    """A checkpoint's JSON file, with or without a byte-order mark."""
    try:
        refuse_pointer(path)
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise MlxqError(f"Cannot read {path}: {error.strerror}. Is this a whole model folder?") from error
    except (ValueError, RecursionError) as error:
        raise MlxqError(f"{path} is not valid JSON ({error}). Fix it or download it again.") from error
    if not isinstance(data, dict):
        raise MlxqError(f"{path} must hold a JSON object. Fix it or download it again.")
    return data


def read_header(path: Path) -> dict[str, Entry]:
    """The tensors of one file, after checking that the file holds all of their bytes."""
    try:
        refuse_pointer(path)
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(size - 8, MAX_HEADER_BYTES):
                raise ValueError("its header is cut short")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        needed = 8 + length + max((t["data_offsets"][1] for t in header.values()), default=0)
        if size < needed:
            raise ValueError(f"it has {size:,} of {needed:,} bytes")
        entries = {name: Entry(t["dtype"], tuple(t["shape"])) for name, t in header.items()}
        for name, entry in entries.items():
            if entry.dtype not in DTYPES:
                raise MlxqError(f"{path}: MLX cannot read {name}, a {entry.dtype} tensor. Use a 16-bit copy.")
            start, end = header[name]["data_offsets"]
            if end - start != entry.nbytes:
                raise ValueError(f"the bytes of {name} do not match its shape")
    except OSError as error:
        raise MlxqError(f"Cannot read the shard {path}: {error.strerror}. Download it again.") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise MlxqError(f"{path} is truncated or damaged ({error}). Download it again.") from error
    return entries


def tensor_offsets(path: Path) -> dict[str, tuple[int, int]]:
    """Where each tensor starts and ends in a file that `read_header` has accepted."""
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(start - 8))
    header.pop("__metadata__", None)
    return {name: (start + t["data_offsets"][0], start + t["data_offsets"][1]) for name, t in header.items()}


def read_index(folder: Path) -> dict[str, str] | None:
    """The file of each tensor, or None for a checkpoint without an index."""
    if not (folder / INDEX).exists():
        return None
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise MlxqError(f"{folder / INDEX} has no weight_map. Download it again.")
    for name in files.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise MlxqError(f"{folder / INDEX} names {name!r}, which is not a file of its folder. Fix it.")
    return files


def _whole_series(names: list[str]) -> list[str]:
    """model.safetensors, or else the one series of numbered shards with none missing, or else nothing."""
    if "model.safetensors" in names:
        return ["model.safetensors"]
    series: dict[int, list[str]] = defaultdict(list)
    for name in names:
        if match := re.fullmatch(r"model.*-\d+-of-(\d+)\.safetensors", name):
            series[int(match[1])].append(name)
    whole = [shards for count, shards in series.items() if len(shards) >= count]
    return whole[0] if len(whole) == 1 else []


def choose_shards(folder: Path, present: Sequence[str]) -> tuple[list[str], list[str]]:
    """The checkpoint's own safetensors files, and the strays among the file names in `present`."""
    found = sorted(name for name in present if name.endswith(".safetensors") and not name.startswith("."))
    indexed = sorted(set((read_index(folder) or {}).values()))
    whole = _whole_series(found)
    # Converters copy their source's index, which then names files that were never there.
    if indexed and (set(indexed) <= set(found) or not whole or set(whole) <= set(indexed)):
        shards = indexed
    else:
        shards = whole or [name for name in found if Path(name).match(SHARD_PATTERN)] or found
    if not shards and any(name.lower().endswith(".gguf") for name in present):
        raise MlxqError(f"{folder} holds GGUF files. {GGUF_REMEDY}")
    if not shards:
        raise MlxqError(
            f"{folder} has no safetensors weights. "
            "If it has PyTorch's, load the model with transformers and save_pretrained() it again."
        )
    if (head := next((name for name in MTP_FILES if name in present), None)) and head not in shards:
        shards = [*shards, head]
    return shards, [name for name in found if name not in shards]


def merge_headers(folder: Path, headers: dict[str, dict[str, Entry]]) -> dict[str, tuple[str, Entry]]:
    """The shard and entry of every tensor. The index settles a name that two shards hold."""
    index = read_index(folder) or {}
    if not set(index.values()) <= headers.keys():
        notice(f"Ignoring {folder / INDEX}: it names files that are not there, beside whole weights.")
        index = {}
    merged: dict[str, tuple[str, Entry]] = {}
    for shard, entries in headers.items():
        for name, entry in entries.items():
            if name in merged and name not in index:
                raise MlxqError(f"{name} is in both {merged[name][0]} and {shard}. Remove the stale file.")
            if index.get(name, shard) == shard:
                merged[name] = shard, entry
    for name, shard in index.items():
        if name not in merged:
            raise MlxqError(f"{folder / shard} lacks {name}, which {INDEX} puts there. Download it again.")
    return merged


def load_tensors(folder: Path, entries: dict[str, tuple[str, Entry]]) -> dict[str, mx.array]:
    """Fresh lazy arrays. Each reads its bytes when evaluated, and frees them when dropped."""
    shards: dict[str, Any] = {
        name: mx.load(str(folder / name), format="safetensors") for name in {s for s, _ in entries.values()}
    }
    return {name: shards[shard][name] for name, (shard, _) in entries.items()}


@dataclass(frozen=True)
class Sidecar:
    """A safetensors file beside the shards, which mlx-lm does not read."""

    name: str
    entries: Mapping[str, Entry]
    indexed: bool = True
    format: str = "mlx"
    copies: Mapping[str, str] = field(default_factory=dict)
    """Tensors of the shards that it holds again, and their names in it."""

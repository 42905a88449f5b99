"""Safetensors shards written tensor by tensor, in any order, across any number of runs.

Every shape is known from the plan, so each tensor has its place before the work begins. A journal lists
the finished steps with a checksum of each tensor; a later run keeps the steps whose bytes still match.
"""

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.source.tensors import DTYPES, INDEX, Entry, Sidecar, entry_of

SHARD_BYTES = 5 << 30


def raw_bytes(array: mx.array) -> memoryview:
    """The array's bytes in row order. NumPy flattens them, since an axis of MLX's holds under 2**31 items."""
    unsigned = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}[array.itemsize]
    return np.asarray(mx.contiguous(array).view(unsigned)).reshape(-1).view(np.uint8).data


def _split(entries: Mapping[str, Entry]) -> dict[str, list[str]]:
    groups: list[list[str]] = []
    size = 0
    for name, entry in entries.items():
        if not groups or size + entry.nbytes > SHARD_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += entry.nbytes
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {f"model-{i:05d}-of-{len(groups):05d}.safetensors": g for i, g in enumerate(groups, 1)}


def _files(entries: Mapping[str, Entry], sidecars: Sequence[Sidecar], format: str = "mlx") -> list[Sidecar]:
    shards = [
        Sidecar(shard, {name: entries[name] for name in names}, format=format)
        for shard, names in _split(entries).items()
    ]
    return [*shards, *sidecars]


def _lay_out(path: Path, entries: Mapping[str, Entry], format: str = "mlx") -> dict[str, int]:
    """Write a shard's header, leave a hole for its data, and return where each tensor starts in the file."""
    header: dict[str, Any] = {"__metadata__": {"format": format}}
    end = 0
    # Widest items first keeps every tensor aligned.
    for name, entry in sorted(entries.items(), key=lambda item: -DTYPES[item[1].dtype].size):
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end + entry.nbytes]}
        end += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.touch()
    with path.open("r+b") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return {name: 8 + len(text) + header[name]["data_offsets"][0] for name in entries}


def write_empty_shards(folder: Path, entries: Mapping[str, Entry], sidecars: Sequence[Sidecar] = ()) -> None:
    """The shards that `ShardWriter` would write, as sparse files: all zeros, and no disk taken."""
    for file in _files(entries, [sidecar for sidecar in sidecars if sidecar.indexed]):
        _lay_out(folder / file.name, file.entries, file.format)


class ShardWriter:
    """Writes `entries` into `folder`, under names that no loader reads until `finish`."""

    def __init__(
        self,
        folder: Path,
        journal: Path,
        entries: Mapping[str, Entry],
        sidecars: Sequence[Sidecar] = (),
        format: str = "mlx",
    ) -> None:
        self._folder, self._journal, self._files = folder, journal, _files(entries, sidecars, format)
        self.entries = {name: entry for file in self._files for name, entry in file.entries.items()}
        self._copies = {name: copy for file in sidecars for name, copy in file.copies.items()}
        self._places: dict[str, tuple[str, int]] = {}
        self._pending: dict[str, int] = {}
        self._written: set[str] = set()
        self.steps: list[Mapping[str, Any]] = []
        """What was given to `commit` for each finished step, in this run or an earlier one."""
        for file in self._files:
            if (folder / file.name).exists():
                (folder / file.name).rename(self._part(file.name))
            offsets = _lay_out(self._part(file.name), file.entries, file.format)
            self._places |= {name: (file.name, offset) for name, offset in offsets.items()}
        self._recover()

    def _part(self, shard: str) -> Path:
        return self._folder / f"{shard}.part"

    def _recover(self) -> None:
        self._journal.touch()
        lines = [
            line for line in self._journal.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")
        ]
        records = []
        with suppress(ValueError):
            for line in lines:
                records.append(json.loads(line))
        # `reopen` excuses a tensor from its checksum only if all that came before is whole.
        while (whole := self._whole(records)) < len(records):
            del records[whole:]
        for record in records:
            self.steps += [record["step"]] if "step" in record else []
            self._written.update(record["checks"])
        os.truncate(self._journal, sum(map(len, lines[: len(records)])))

    def _whole(self, records: list[dict[str, Any]]) -> int:
        """How many of the first `records` match the shards."""
        reopened = {name: i for i, record in enumerate(records) for name in record.get("reopened", ())}
        for i, record in enumerate(records):
            due = ((name, crc) for name, crc in record["checks"].items() if reopened.get(name, -1) < i)
            if any(zlib.crc32(self._bytes(name)) != crc for name, crc in due):
                return i
        return len(records)

    def _bytes(self, name: str) -> bytes:
        shard, offset = self._places[name]
        with self._part(shard).open("rb") as file:
            file.seek(offset)
            return file.read(self.entries[name].nbytes)

    def __contains__(self, name: object) -> bool:
        return name in self._written

    def write(self, name: str, array: mx.array) -> None:
        assert entry_of(array) == self.entries[name], (name, entry_of(array), self.entries[name])
        shard, offset = self._places[name]
        data = raw_bytes(array)
        with self._part(shard).open("r+b") as file:
            file.seek(offset)
            file.write(data)
        self._pending[name] = zlib.crc32(data)
        self._written.add(name)
        if name in self._copies:
            self.write(self._copies[name], array)

    def load(self) -> dict[str, mx.array]:
        """The tensors written so far, lazily."""
        tensors: dict[str, Any] = {}
        for shard in {shard for shard, _ in self._places.values()}:
            tensors.update(mx.load(str(self._part(shard)), format="safetensors"))  # type: ignore[arg-type]
        return {name: tensors[name] for name in self._written}

    def reopen(self, names: Sequence[str]) -> None:
        """Let finished tensors be written again. Until the next commit, a later run must do that too."""
        with self._journal.open("a") as file:
            file.write(json.dumps({"reopened": list(names), "checks": {}}) + "\n")

    def commit(self, step: Mapping[str, Any]) -> None:
        """Mark the tensors written since the last commit as finished."""
        with self._journal.open("a") as file:
            file.write(json.dumps({"step": step, "checks": self._pending}) + "\n")
        self.steps.append(step)
        self._pending = {}

    def finish(self, parameters: int) -> None:
        """Write the index, and give the shards their real names."""
        assert self._written == set(self.entries), set(self.entries) - self._written
        files = dict(
            sorted((name, file.name) for file in self._files if file.indexed for name in file.entries)
        )
        totals = {
            "total_size": sum(self.entries[name].nbytes for name in files),
            "total_parameters": parameters,
        }
        (self._folder / INDEX).write_text(json.dumps({"metadata": totals, "weight_map": files}, indent=4))
        for file in self._files:
            self._part(file.name).rename(self._folder / file.name)

"""The processes that share one walk. Every rank must make the same calls, in the same order."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import mlx.core as mx
import numpy as np

from mlxq.environment import launch_rank
from mlxq.errors import MlxqError
from mlxq.wording import summary

Item = TypeVar("Item")

_ROW = 4096
"""Bytes travel in rows, since no axis may be longer than 2³¹."""


@dataclass(frozen=True)
class Ranks:
    group: mx.distributed.Group | None = None

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    @property
    def size(self) -> int:
        return self.group.size() if self.group else 1

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This rank's stretch of `items`. With fewer items than ranks, some have none."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def sum(self, array: mx.array) -> mx.array:
        if self.group is None:
            return array
        mx.eval(array)  # here and below, so that no GPU work waits on the network
        mx.eval(array := mx.distributed.all_sum(array, group=self.group))
        return array

    def exchange(self, arrays: Mapping[str, mx.array]) -> list[dict[str, mx.array]]:
        """The arrays of each rank, whatever their names and shapes."""
        if self.group is None:
            return [dict(arrays)]
        mx.eval(dict(arrays))
        mx.save_safetensors(file := io.BytesIO(), dict(arrays))
        data = np.frombuffer(file.getbuffer(), np.uint8)
        sizes = mx.distributed.all_gather(mx.array([len(data) // _ROW + 1]), group=self.group)
        rows = int(np.asarray(sizes).max())
        padded = mx.array(np.pad(data, (0, rows * _ROW - len(data))).reshape(1, rows, _ROW))
        found: list[dict[str, mx.array]] = []
        for part in np.asarray(mx.distributed.all_gather(padded, group=self.group)):
            found.append(mx.load(io.BytesIO(part.tobytes()), format="safetensors"))  # type: ignore[arg-type]
            mx.eval(found[-1])
        return found

    def gather(self, arrays: Mapping[str, mx.array]) -> dict[str, mx.array]:
        """By name, the arrays of the ranks that have one, joined along their first axis."""
        parts = self.exchange(arrays)
        names = dict.fromkeys(name for part in parts for name in part)
        return {name: mx.concatenate([part[name] for part in parts if name in part]) for name in names}


def launched_group() -> mx.distributed.Group | None:
    if launch_rank() is None:
        return None
    try:
        group = mx.distributed.init()
    except RuntimeError as error:
        raise MlxqError(f"The ranks cannot connect: {summary(error)} Check mlx.launch's hosts.") from error
    return group if group.size() > 1 else None

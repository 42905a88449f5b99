"""Reads from a model's shards while it runs, in parallel, straight into the memory that MLX computes from."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlxq.errors import MlxqError
from mlxq.source.spans import Span
from mlxq.source.tensors import tensor_offsets

_THREADS = 16
"""An SSD reaches its speed only with many reads under way."""

_SHARE_BYTES = 1 << 20
"""Handing less than this to a thread takes longer than copying it from the page cache."""


class Place(NamedTuple):
    file: str
    offset: int


Read = tuple[Place, np.ndarray]
"""Where to read, and the bytes to fill."""


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _fill(descriptor: int, offset: int, out: np.ndarray) -> None:
    while (count := os.preadv(descriptor, [out.data], offset)) < len(out):
        if not count:
            raise OSError("it is cut short")
        offset, out = offset + count, out[count:]


class ShardReader:
    """Every read fails whose file is no longer the one that `place` first saw."""

    def __init__(self) -> None:
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._files: dict[Path, tuple[str, dict[str, tuple[int, int]]]] = {}
        self._threads: ThreadPoolExecutor | None = None

    def place(self, span: Span) -> Place:
        if span.file not in self._files:
            file = os.path.abspath(span.file)
            self._stamps[file] = _stamp(os.stat(file))
            self._files[span.file] = file, tensor_offsets(span.file)
        file, offsets = self._files[span.file]
        return Place(file, offsets[span.tensor][0] + span.start)

    def _read_share(self, reads: Sequence[Read]) -> None:
        for file, own in groupby(reads, lambda read: read[0].file):
            try:
                with open(file, "rb", buffering=0) as opened:
                    for place, out in own:
                        _fill(opened.fileno(), place.offset, out)
                    if _stamp(os.fstat(opened.fileno())) != self._stamps[file]:
                        raise OSError("it has changed since the model was loaded")
            except OSError as error:
                raise MlxqError(
                    f"Cannot read experts from {file}: {error.strerror or error}. "
                    "Restore the file or its disk, and load the model again."
                ) from error

    def read(self, reads: Sequence[Read]) -> None:
        count = max(1, min(_THREADS, len(reads), sum(len(out) for _, out in reads) // _SHARE_BYTES))
        if count == 1:
            return self._read_share(reads)
        self._threads = self._threads or ThreadPoolExecutor(_THREADS, "mlxq-reads")
        reads, futures = sorted(reads, key=lambda read: -len(read[1])), []
        try:
            for first in range(1, count):
                futures.append(self._threads.submit(self._read_share, reads[first::count]))
            self._read_share(reads[::count])
        finally:
            wait(futures)
        for future in futures:
            future.result()

    def stop(self) -> None:
        """End the threads, once they have finished. A later read starts new ones."""
        if self._threads:
            self._threads.shutdown()
        self._threads = None

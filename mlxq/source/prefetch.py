"""Reads whose only purpose is to fill the system's file cache. No MLX is involved, so any thread may."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from threading import Thread

import psutil

from mlxq.source.tensors import tensor_offsets

_PIECE_BYTES = 1 << 23


def _touch(places: Mapping[Path, Iterable[str]]) -> None:
    # Past half of the free memory, the last bytes would push out the first.
    room, scratch = psutil.virtual_memory().available // 2, memoryview(bytearray(_PIECE_BYTES))
    for path, names in places.items():
        # The real read names a file that is missing or damaged.
        with suppress(OSError, ValueError, LookupError), path.open("rb") as file:
            for start, end in sorted(set(map(tensor_offsets(path).__getitem__, names))):
                if (room := room - (end - start)) < 0:
                    return
                for at in range(start, end, _PIECE_BYTES):
                    os.preadv(file.fileno(), [scratch[: end - at]], at)


def prefetch(places: Mapping[Path, Iterable[str]]) -> Thread:
    """Read the named tensors of each safetensors file in a new thread, which keeps none of their bytes."""
    thread = Thread(target=_touch, args=(places,), name="mlxq-prefetch", daemon=True)
    thread.start()
    return thread

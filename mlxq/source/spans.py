"""Where each expert's bytes lie in a checkpoint's files, so that one can be read without the rest."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.source.architecture import sanitize
from mlxq.source.checkpoint import Source
from mlxq.source.location import Location
from mlxq.source.readers.rows import RowOrigins
from mlxq.source.tensors import DTYPES, Entry, entry_of

_PARTS = ("weight", "scales", "biases")


class Span(NamedTuple):
    file: Path
    tensor: str
    start: int
    """Bytes from the start of the tensor."""


Spans = dict[str, list[Span]]
"""By the name of a stack's weight, scales or biases: one span for each expert."""


def _arrays(stack: nn.Module) -> dict[str, mx.array]:
    return {part: stack[part] for part in _PARTS if part in stack}


def _row_bytes(array: mx.array) -> int:
    return array.shape[-1] * array.itemsize


def _is_stored_as(entry: Entry, array: mx.array) -> bool:
    return (DTYPES[entry.dtype], entry.shape[-1]) == (array.dtype, array.shape[-1])


def _stack_spans(source: Source, path: str, stack: nn.Module, numbers: np.ndarray) -> Spans:
    """`numbers` [E, N] count the rows through the checkpoint's tensors that the stack is made from."""
    contents, arrays = source.contents, _arrays(stack)
    tensors = source.origins[f"{path}.weight"].sources
    bounds = np.cumsum([0, *(math.prod(contents.entries[name].shape[:-1]) for name in tensors)])
    first, last = (np.searchsorted(bounds, numbers[:, row], "right") - 1 for row in (0, -1))
    if (np.diff(numbers) != 1).any() or (first != last).any():
        return {}
    spans: Spans = {f"{path}.{part}": [] for part in arrays}
    for index, row in zip(first, numbers[:, 0] - bounds[first], strict=True):
        files = {name: file for file, names in contents.places([tensors[index]]).items() for name in names}
        is_foreign = tensors[index] in contents.encoded and contents.format != "mlx"
        if is_foreign or len(files) != len(arrays):
            return {}
        for name, (part, array) in zip(contents.parts([tensors[index]]), arrays.items(), strict=True):
            if not _is_stored_as(contents.stored[name], array):
                return {}
            spans[f"{path}.{part}"].append(Span(files[name], name, int(row) * _row_bytes(array)))
    return spans


def source_spans(source: Source, stacks: Mapping[str, nn.Module]) -> Spans:
    """Of those `stacks` in which every expert is one run of stored rows, in the format that it runs in."""
    origins = {name: source.origins[name] for path in stacks if (name := f"{path}.weight") in source.origins}
    rows, spans = RowOrigins(source.contents, origins, source.translate), Spans()
    for path, stack in stacks.items():
        if (name := f"{path}.weight") in rows.names:
            experts, outputs, _ = stack.weight.shape
            numbers = rows.numbers(name)
            numbers = np.arange(experts * outputs).reshape(experts, -1) if numbers is None else numbers
            spans |= _stack_spans(source, path, stack, np.asarray(numbers))
    return spans


def folder_spans(location: Location, model: nn.Module, stacks: Mapping[str, nn.Module]) -> Spans:
    """The same for a folder that only mlx-lm reads, of the stacks that it loads just as they are stored."""
    entries = location.entries()
    stored = {name: entry.placeholder() for name, (_, entry) in entries.items()}
    loaded, spans = sanitize(model, stored), Spans()
    for path, stack in stacks.items():
        for part, array in _arrays(stack).items():
            name = f"{path}.{part}"
            if name in stored and loaded.get(name) is stored[name] and entries[name][1] == entry_of(array):
                starts = range(0, array.nbytes, array.nbytes // len(array))
                spans[name] = [Span(location.folder / entries[name][0], name, start) for start in starts]
    return spans

"""The quantized model writes the text that it will train on. It fits in memory, and its source may not."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import make_prompt_cache

from mlxq.checkpoint.survey import quantize_modules
from mlxq.corpus.selfwritten import BLANK, sample_columns
from mlxq.device import on_cpu, stand_ins
from mlxq.device.inference import make_runnable
from mlxq.device.kernels import batch_kernels
from mlxq.distil.student import Tensors, widened
from mlxq.grid import Grid
from mlxq.progress import Progress
from mlxq.walk import store
from mlxq.walk.budget import Budget
from mlxq.walk.hooks import Call, arrays_in, intercepted
from mlxq.walk.language import block_sites

_MOST_WINDOWS = 256
"""That are written at once. More are no faster, and a kill loses them all."""


def _decoding_anew(_: str, call: Call) -> Any:
    with batch_kernels():
        mx.eval(arrays_in(output := call.run()))
    return output


def writing_sizes(weights: int, cache_bytes: int, budget: Budget) -> tuple[int, int, int]:
    """For a model of so many `weights`, whose KV cache takes `cache_bytes` a window: the windows to write at
    once, the bytes of their caches, and the bytes of the weights that a CPU keeps decoded."""
    each = (5 if on_cpu() else 3) * cache_bytes  # a cache is copied when it grows, and a CPU's is float32
    windows = max(1, min(_MOST_WINDOWS, budget.work // max(each, 1)))
    return windows, windows * each, 4 * weights if stand_ins() and 4 * weights <= budget.limit // 2 else 0


class Writer:
    """Runs `model`, whose own weights are never evaluated, on the `tensors` of a checkpoint."""

    def __init__(
        self, model: nn.Module, tensors: Tensors, grids: Mapping[str, Grid], cache_bytes: int, budget: Budget
    ) -> None:
        weights = sum(array.size for array in arrays_in(model.parameters()))
        self._at_once, _, decoded = writing_sizes(weights, cache_bytes, budget)
        self._forgetting = stand_ins() and not decoded
        quantize_modules(model, grids)
        names = [name for name, _ in tree_flatten(model.parameters())]
        model.update(tree_unflatten([(n, widened(tensors[n]) if on_cpu() else tensors[n]) for n in names]))
        self._model = make_runnable(model)

    def fill(self, windows: np.ndarray, draws: mx.array, file: Path, progress: Progress) -> np.ndarray:
        """`windows` [count, length] with each `BLANK` sampled by its draw. `file` keeps the finished ones."""
        if not file.exists():
            store.save_named(file, {"windows": mx.array(windows)})
        windows, model, done = np.array(store.load_named(file)["windows"]), self._model, 0
        if not len(blank := np.flatnonzero((windows == BLANK).any(1))):
            return windows
        sites = block_sites(model) if self._forgetting else []
        with batch_kernels(), intercepted(sites, _decoding_anew):
            for rows in np.array_split(blank, -(-len(blank) // self._at_once)):
                given, columns = mx.array(windows[rows]), []
                for column in sample_columns(model, make_prompt_cache(model), given, draws[mx.array(rows)]):
                    columns.append(column)
                    progress("Writing text", done := done + len(rows), len(blank) * windows.shape[1])
                windows[rows] = np.asarray(mx.concatenate(columns, 1))
                store.save_named(file, {"windows": mx.array(windows)})
        return windows

"""The quantized model writes the text that it will train on. It fits in memory, and its source may not."""

from collections.abc import Mapping
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import make_prompt_cache

from mlxq.corpus.selfwritten import BLANK, sample_columns
from mlxq.device import on_cpu
from mlxq.device.inference import prepare
from mlxq.device.kernels import generating
from mlxq.grid import Grid
from mlxq.methods.distilled.student import Tensors
from mlxq.progress import Progress
from mlxq.source.survey import quantize_modules
from mlxq.walk import store
from mlxq.walk.budget import Budget

_MOST_WINDOWS = 256
"""That are written at once. More are no faster, and a kill loses them all."""


def sampling_sizes(cache_bytes: int, budget: Budget) -> tuple[int, int]:
    """The windows to write at once and the bytes of their KV caches, if one window's takes `cache_bytes`."""
    each = (5 if on_cpu() else 3) * cache_bytes  # a cache is copied when it grows, and a CPU's is float32
    windows = max(1, min(_MOST_WINDOWS, budget.work // max(each, 1)))
    return windows, windows * each


class Sampler:
    """Runs `model`, whose own weights are never evaluated, on the `tensors` of a checkpoint."""

    def __init__(
        self, model: nn.Module, tensors: Tensors, grids: Mapping[str, Grid], cache_bytes: int, budget: Budget
    ) -> None:
        self._at_once, _ = sampling_sizes(cache_bytes, budget)
        quantize_modules(model, grids)
        names = [name for name, _ in tree_flatten(model.parameters())]
        model.update(tree_unflatten([(name, tensors[name]) for name in names]))
        prepare(model)
        self._model = model

    def fill(self, windows: np.ndarray, draws: mx.array, file: Path, progress: Progress) -> np.ndarray:
        """`windows` [count, length] with each `BLANK` sampled by its draw. `file` keeps the finished ones."""
        if not file.exists():
            store.save_named(file, {"windows": mx.array(windows)})
        windows, model, done = np.array(store.load_named(file)["windows"]), self._model, 0
        if not len(blank := np.flatnonzero((windows == BLANK).any(1))):
            return windows
        with generating():
            for rows in np.array_split(blank, -(-len(blank) // self._at_once)):
                given, columns = mx.array(windows[rows]), []
                for column in sample_columns(model, make_prompt_cache(model), given, draws[mx.array(rows)]):
                    columns.append(column)
                    progress("Writing text", done := done + len(rows), len(blank) * windows.shape[1])
                windows[rows] = np.asarray(mx.concatenate(columns, 1))
                store.save_named(file, {"windows": mx.array(windows)})
        return windows

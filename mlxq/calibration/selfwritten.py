"""Calibration text that the model writes itself."""

import mlx.core as mx
import psutil
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from mlxq.calibration import walk
from mlxq.checkpoint.source import Source
from mlxq.device import on_cpu
from mlxq.device.kernels import batch_kernels, probabilities
from mlxq.errors import MlxqError
from mlxq.progress import Progress
from mlxq.wording import argument

_OPENING = 16
"""Tokens of each seed window that are kept. They spread the model over prose, code and languages."""

_AT_ONCE = 32


def continue_windows(source: Source, seeds: mx.array, progress: Progress) -> mx.array:
    """Windows shaped like `seeds`, sampled at temperature 1 from their first tokens, with fixed draws."""
    model = source.load()
    if on_cpu():
        walk.widen(model)
    needed = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    if needed > psutil.virtual_memory().available:
        raise MlxqError(
            f"{argument('calibration', 'self')} needs the whole model in memory ({needed / 1e9:.1f} GB), "
            "and it does not fit. Use the bundled text or a file."
        )
    walk.materialize(model)
    count, length = seeds.shape
    draws = mx.random.uniform(shape=(count, length), key=mx.random.key(0))
    windows = []
    with batch_kernels():
        for start in range(0, count, _AT_ONCE):
            rows = slice(start, start + _AT_ONCE)
            parts, cache = [seeds[rows, :_OPENING]], make_prompt_cache(model)
            for position in range(_OPENING, length):
                p, _ = probabilities(model(parts[-1], cache=cache)[:, -1].astype(mx.float32))
                running = mx.cumsum(p, -1)
                chosen = (running < draws[rows, position, None] * running[:, -1:]).sum(-1, keepdims=True)
                parts.append(chosen.astype(seeds.dtype))
                mx.eval(parts[-1])
                progress("Writing text", start * length + len(p) * (position + 1), seeds.size)
            windows.append(mx.concatenate(parts, 1))
    return mx.concatenate(windows)

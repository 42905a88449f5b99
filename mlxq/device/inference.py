"""Fast generation on MLX's CPU back end.

There, quantized and 16-bit products never reach BLAS and run at a few GFLOP/s. So `prepare` gives the
model float32 weights, at four bytes each, and products that BLAS is good at. A GPU needs none of this.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import psutil
from mlx.nn.layers import distributed
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models import mla, switch_layers

from mlxq.device import on_cpu, on_cuda, stand_ins
from mlxq.device.blas import use_openblas
from mlxq.grid import Grid
from mlxq.packing import Packed, unpack
from mlxq.progress import Progress, notice, silent

_CHUNK = 2**18
"""Weights that are handled at a time: in float32, what a core's own cache holds."""

_SHARE = 2**18
"""The fewest weights that are worth handing to another core."""

_MEMORY_SHARE = 0.8
"""Of free memory, what the weights may take. The rest is for the KV cache and activations."""


@cache
def _streams() -> list[mx.ThreadLocalStream | None]:
    """The current stream and one for each further core: each stream is a thread."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return [None, *(mx.new_thread_local_stream(mx.cpu) for _ in range(min(cores, 8) - 1))]


@cache
def _block_rows(outputs: int, inputs: int) -> int:
    most = min(outputs, 1024, max(1, _CHUNK // inputs))
    return next((rows for rows in range(most, 15, -1) if outputs % rows == 0), outputs)


def _product(x: mx.array, weight: mx.array) -> mx.array:
    """`x @ weight.T`, for x [..., K] and weight [N, K]."""
    outputs, inputs = weight.shape
    if x.size != inputs:
        return x @ weight.T
    # For one token, sgemm spends most of its time repacking a large matrix. Small ones it reads in place.
    blocks = weight.reshape(-1, _block_rows(outputs, inputs), inputs)
    row, blocks = x.reshape(1, inputs), blocks.swapaxes(1, 2)
    # OpenBLAS gives small products one core, and one core cannot draw all of the memory's bandwidth.
    parts = min(weight.size // _SHARE, len(blocks), len(_streams()))
    if parts < 2:
        return (row @ blocks).reshape(*x.shape[:-1], outputs)
    spans = pairwise(len(blocks) * part // parts for part in range(parts + 1))
    products = [mx.matmul(row, blocks[a:b], stream=s) for (a, b), s in zip(spans, _streams(), strict=False)]
    return mx.concatenate(products).reshape(*x.shape[:-1], outputs)


class _Linear(nn.Linear):
    def __call__(self, x: mx.array) -> mx.array:
        y = _product(x, self["weight"])
        return y + self["bias"] if "bias" in self else y


class _SummedLinear(nn.Linear):
    """This rank's columns of a layer that is split between ranks."""

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.distributed.all_sum(_product(x, self["weight"]), group=self.group)
        return y + self["bias"] if "bias" in self else y


class _Embedding(nn.Embedding):
    def as_linear(self, x: mx.array) -> mx.array:
        return _product(x, self["weight"])


class _Experts(switch_layers.SwitchLinear):
    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        weight = self["weight"]
        if sorted_indices:
            # gather_mm makes one product per token. A prompt's rows come sorted, so make one per expert.
            experts, starts = np.unique(np.array(indices), return_index=True)
            spans = zip(experts.tolist(), pairwise([*starts.tolist(), indices.size]), strict=True)
            y = mx.concatenate([x[start:end, 0] @ weight[e].T for e, (start, end) in spans])[:, None]
        elif weight.dtype == mx.float32:
            y = mx.gather_mm(x, weight.swapaxes(-1, -2), rhs_indices=indices)
        else:  # the CPU's gather_mm takes float32 only, and would cast every expert for each token
            y = x @ weight[indices].swapaxes(-1, -2)
        return y + mx.expand_dims(self["bias"][indices], -2) if "bias" in self else y


_FLOAT_KINDS: dict[type, type] = {
    kind: fast
    for fast, kinds in {
        _Linear: (
            *(nn.Linear, nn.QuantizedLinear),
            *(distributed.AllToShardedLinear, distributed.QuantizedAllToShardedLinear),
        ),
        _SummedLinear: (distributed.ShardedToAllLinear, distributed.QuantizedShardedToAllLinear),
        _Embedding: (nn.Embedding, nn.QuantizedEmbedding),
        _Experts: (switch_layers.SwitchLinear, switch_layers.QuantizedSwitchLinear),
        mla.MultiLinear: (mla.MultiLinear, mla.QuantizedMultiLinear),
    }.items()
    for kind in kinds
}
"""By exact type: a subclass has a forward pass of its own, and stays as it is."""


def _free_memory() -> int:
    """Free bytes, within a container's limit, which psutil does not see."""
    free = psutil.virtual_memory().available
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limit = int(Path("/sys/fs/cgroup", file).read_text())
            free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def _nbytes(module: nn.Module) -> int:
    return sum(array.nbytes for _, array in tree_flatten(module.parameters()))


def _weights(module: nn.Module) -> int:
    return module.scales.size * module.group_size if "scales" in module else module.weight.size


def _affine_decoder(module: nn.Module) -> Callable[[slice, np.ndarray], None]:
    """NumPy, a cache-sized piece at a time, is several times faster than the CPU's mx.dequantize."""
    words = module.weight.reshape(-1, module.group_size * module.bits // 32)
    scales, biases = (np.array(a.astype(mx.float32)).reshape(-1, 1) for a in (module.scales, module.biases))

    def decode(groups: slice, out: np.ndarray) -> None:
        out[:] = np.asarray(unpack(words[groups].reshape(-1), module.bits)).reshape(out.shape)
        out *= scales[groups]
        out += biases[groups]

    return decode


def _float32_weight(module: nn.Module) -> mx.array:
    if "scales" not in module:
        return module.weight.astype(mx.float32)
    if module.mode != "affine":
        grid = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
        return mx.dequantize(module.weight, module.scales, **grid, dtype=mx.float32)
    decode, step = _affine_decoder(module), _CHUNK // module.group_size
    weight = mx.zeros((module.scales.size, module.group_size), mx.float32)
    values = np.asarray(weight)  # a view, so that the weight is never in memory twice
    for start in range(0, len(values), step):
        decode(slice(start, start + step), values[start : start + step])
    return weight.reshape(*module.scales.shape[:-1], -1)


def _become_float(module: nn.Module, weight: mx.array) -> None:
    """Change the module in place, so that whatever else refers to it sees the change."""
    module.weight = weight
    module.pop("scales", None)
    module.pop("biases", None)
    object.__setattr__(module, "__class__", _FLOAT_KINDS[type(module)])


def _speed_up(model: nn.Module, progress: Progress) -> None:
    found = {id(m): m for m in model.modules() if type(m) in _FLOAT_KINDS and "global_scale" not in m}
    # Each token reads all of a dense layer but few experts, so where memory is short dense layers go first.
    modules = sorted(found.values(), key=lambda module: _FLOAT_KINDS[type(module)] is _Experts)
    large = {id(m[name]) for m in modules for name in ("weight", "scales", "biases") if name in m}
    small = [(name, array) for name, array in tree_flatten(model.parameters()) if id(array) not in large]
    floats = [(name, a.astype(mx.float32)) for name, a in small if mx.issubdtype(a.dtype, mx.floating)]
    model.update(tree_unflatten(floats) or {})

    free, total = _free_memory(), sum(map(_weights, modules))
    room = _MEMORY_SHARE * free - _nbytes(model)
    done = left_out = 0
    for module in modules:
        progress("Loading", done, total)
        count = _weights(module)
        growth = 4 * count - _nbytes(module)
        if growth <= max(room, 0):
            room -= growth
            _become_float(module, _float32_weight(module))
        else:
            left_out += count
            if "scales" not in module:
                _become_float(module, module.weight)
        mx.eval(module.parameters())
        done += count
    progress("Loading", total, total)
    if left_out:
        notice(
            f"Fast generation on the CPU needs {4 * total / _MEMORY_SHARE / 1e9:.1f} GB for float32 weights, "
            f"and {free / 1e9:.1f} GB is free. {left_out / total:.0%} of the weights stay as stored, "
            "which is several times slower."
        )


@contextmanager
def generating() -> Iterator[None]:
    """On the CPU, mx.compile spends seconds in a C++ compiler, to fuse what costs next to nothing."""
    if not on_cpu() or "MLX_DISABLE_COMPILE" in os.environ:
        yield
        return
    mx.disable_compile()
    try:
        yield
    finally:
        mx.enable_compile()


def make_runnable(model: nn.Module) -> nn.Module:
    """`model`, with its 1-bit modules lazily repacked at 2 bits if the device cannot multiply by them."""
    for module in model.modules() if on_cuda() else ():
        if "scales" in module and getattr(module, "bits", None) == 1:
            packed = Packed(Grid(1, module.group_size), module.weight, module.scales, module.biases)
            module.weight, module.bits = packed.at_two_bits().weight, 2
    return model


def prepare(model: nn.Module, progress: Progress = silent) -> None:
    """Bring a lazily loaded model into memory, in the form that generates fastest on this device."""
    make_runnable(model)
    if on_cpu():
        use_openblas()
    if stand_ins():
        _speed_up(model, progress)
    # One at a time: GPU work that waits for a whole model to be read would trip Metal's watchdog.
    for _, array in tree_flatten(model.parameters()):
        mx.eval(array)
    mx.clear_cache()

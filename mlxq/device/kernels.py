"""Stand-ins for the MLX operations that are very slow on the CPU, for passes over many tokens.

MLX's CPU back end has a scalar `exp`, one product per token for experts, and no BLAS for quantized
weights. Inside `batch_kernels()` those calls go to NumPy or to float32 products. A GPU keeps MLX's own.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import pairwise
from operator import itemgetter
from typing import Any, TypeVar
from unittest.mock import patch

import mlx.core as mx
import numpy as np

from mlxq.device import numpy_ops, on_cpu, stand_ins
from mlxq.device.blas import use_openblas
from mlxq.grid import Grid
from mlxq.packing import Packed

Item = TypeVar("Item")
Result = TypeVar("Result")

_stock_attention = mx.fast.scaled_dot_product_attention
_stock_gather_mm = mx.gather_mm
_stock_gather_qmm = mx.gather_qmm


def _sigmoid(x: mx.array) -> mx.array:
    return numpy_ops.sigmoid(x.astype(mx.float32)).astype(x.dtype)


def _attention(
    q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, **more: Any
) -> mx.array:
    if {q.dtype, k.dtype, v.dtype} != {mx.float32} or any(value is not None for value in more.values()):
        return _stock_attention(q, k, v, scale=scale, mask=mask, **more)
    queries, keys = q.shape[2], k.shape[2]
    if mask is None and queries == 1:
        return numpy_ops.attention_of_one(q * scale, k, v)
    if mask is None:
        mask = mx.zeros((1, 1))
    elif isinstance(mask, str):
        mask = mx.array(np.triu(np.full((queries, keys), numpy_ops.HIDDEN, np.float32), keys - queries + 1))
    elif mask.dtype == mx.bool_:
        mask = ~mask * numpy_ops.HIDDEN
    return numpy_ops.attention(q * scale, k, v, mx.atleast_2d(mask).astype(mx.float32))


def _pieces(x: mx.array, starts: Sequence[int]) -> list[mx.array]:
    """`x` cut along its first axis. Under `mx.split`, each piece's gradient is padded to the size of `x`."""
    cut = mx.custom_function(lambda whole: [whole[a:b] for a, b in pairwise([*starts, len(x)])])
    cut.vjp(lambda whole, gradients, pieces: mx.concatenate(gradients))
    return cut(x)


def by_expert(x: mx.array, indices: mx.array, product: Callable[[int, mx.array], mx.array]) -> mx.array:
    """`product(expert, rows)` on the rows x [..., M, K] that `indices` [...] send to each expert."""
    leading = np.broadcast_shapes(x.shape[:-2], indices.shape)
    experts = np.broadcast_to(np.asarray(indices), leading).ravel()
    rows = mx.broadcast_to(x, leading + x.shape[-2:]).reshape(-1, *x.shape[-2:])
    order = None if np.all(experts[:-1] <= experts[1:]) else np.argsort(experts, kind="stable")
    if order is not None:
        rows, experts = rows[mx.array(order)], experts[order]
    used, starts = np.unique(experts, return_index=True)
    parts = _pieces(rows, starts.tolist())
    y = mx.concatenate([product(int(e), part.flatten(0, 1)) for e, part in zip(used, parts, strict=True)])
    y = y.reshape(len(experts), x.shape[-2], -1)
    return (y if order is None else y[mx.array(np.argsort(order))]).reshape(*leading, *y.shape[1:])


def _gather_mm(
    x: mx.array, w: mx.array, lhs_indices: Any = None, rhs_indices: Any = None, **more: Any
) -> mx.array:
    if lhs_indices is not None or rhs_indices is None or w.ndim != 3:
        return _stock_gather_mm(x, w, lhs_indices, rhs_indices, **more)
    experts = _pieces(w.swapaxes(-1, -2), range(len(w)))
    return by_expert(x, rhs_indices, lambda e, rows: rows @ experts[e].squeeze(0).T)


_DECODED_WEIGHTS = 1 << 26
"""The most that are kept in float32, or decoded at once."""

_decoded: dict[tuple[int, int | None], tuple[mx.array, mx.array]] = {}
"""Decoded weights, kept until the innermost `batch_kernels()` ends. Holding the words pins their id."""


def _decode(packed: Packed, expert: int | None = None) -> mx.array:
    key = id(packed.weight), expert
    if key in _decoded:
        return _decoded[key][1]
    values = (packed if expert is None else packed.map(lambda a: a[expert])).decode()
    if values.size + sum(kept.size for _, kept in _decoded.values()) <= _DECODED_WEIGHTS:
        _decoded[key] = packed.weight, values
    return values


def _quantized_matmul(
    x: mx.array, w: mx.array, scales: mx.array, biases: Any = None, transpose: bool = True, **grid: Any
) -> mx.array:
    packed, step = Packed(Grid(**grid), w, scales, biases), max(1, _DECODED_WEIGHTS // x.shape[-1])
    if transpose and w.ndim == 2 and len(w) > step:  # a large head
        parts = []
        for start in range(0, len(w), step):
            parts.append(x @ packed.map(itemgetter(slice(start, start + step))).decode().T)
            mx.eval(parts[-1])
        return mx.concatenate(parts, -1).astype(x.dtype)
    weight = _decode(packed)
    return (x @ (weight.swapaxes(-1, -2) if transpose else weight)).astype(x.dtype)


def _gather_qmm(x: mx.array, w: mx.array, scales: mx.array, biases: Any = None, **options: Any) -> mx.array:
    grid: dict[str, Any] = {name: options.get(name) for name in ("group_size", "bits", "mode")}
    unusual = options.get("global_scale") is not None or options.get("lhs_indices") is not None
    if unusual or None in grid.values() or not options.get("transpose", True):
        return _stock_gather_qmm(x, w, scales, biases, **options)
    packed = Packed(Grid(**grid), w, scales, biases)
    return by_expert(x, options["rhs_indices"], lambda e, rows: rows @ _decode(packed, e).T).astype(x.dtype)


@contextmanager
def batch_kernels() -> Iterator[None]:
    """Use the stand-ins, where they help. They evaluate their inputs, so nothing inside stays lazy."""
    with ExitStack() as stack:
        stack.callback(_decoded.clear)
        if on_cpu():
            use_openblas()
        if stand_ins() and mx.sigmoid is not _sigmoid:
            # Compiled functions would hide `sigmoid`, and on the CPU they are no faster.
            if "MLX_DISABLE_COMPILE" not in os.environ:
                mx.disable_compile()
                stack.callback(mx.enable_compile)
            stack.enter_context(patch.object(mx.fast, "scaled_dot_product_attention", _attention))
            kernels = {"sigmoid": _sigmoid, "gather_mm": _gather_mm, "gather_qmm": _gather_qmm}
            for name, function in (kernels | {"quantized_matmul": _quantized_matmul}).items():
                stack.enter_context(patch.object(mx, name, function))
        yield


def probabilities(logits: mx.array) -> tuple[mx.array, mx.array]:
    """The softmax of float32 logits [..., V], and its logarithm."""
    if stand_ins():
        return numpy_ops.softmax_and_log(logits)
    logarithm = logits - mx.logsumexp(logits, -1, keepdims=True)
    return mx.exp(logarithm), logarithm


@cache
def _cpu_streams() -> list[mx.Stream]:
    return [mx.new_stream(mx.Device(mx.cpu)) for _ in range(min(os.cpu_count() or 1, 8))]


def evaluate_each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map a function that returns arrays, a bounded amount at a time. One CPU stream is one core."""
    streams = _cpu_streams() if on_cpu() else [mx.default_stream(mx.default_device())]
    results: list[Result] = []
    for i, item in enumerate(items):
        with mx.stream(streams[i % len(streams)]):
            results.append(function(item))
            mx.async_eval(results[-1])
        if i >= len(streams):
            mx.eval(results[i - len(streams)])
    mx.eval(results)
    return results

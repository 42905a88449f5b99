"""Stand-ins for the MLX operations that are very slow on the CPU, for passes over many tokens.

MLX's CPU back end has a scalar `exp`, one product per token for experts, and no BLAS for quantized
weights. Inside `cpu_kernels()` those calls go to NumPy or to compiled kernels. A GPU keeps MLX's own.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar
from unittest.mock import patch

import mlx.core as mx
import numpy as np

from mlxq.device import numpy_ops, on_cpu, stand_ins
from mlxq.device.threads import in_parallel
from mlxq.grid import Grid
from mlxq.packing import Packed
from mlxq.upstream.blas import use_openblas

if TYPE_CHECKING:
    from mlxq.device.compiled.product import Matrix

Item = TypeVar("Item")
Output = TypeVar("Output")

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
        from mlxq.device.compiled.operations import attention_of_one

        return attention_of_one(q, k, v, scale)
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


def matrix_of(weight: mx.array | Packed) -> "Matrix":
    """A weight as the compiled products read it."""
    from mlxq.device.compiled.product import Matrix

    if isinstance(weight, Packed):
        return Matrix(weight.weight, weight.scales, weight.biases, weight.grid)
    return Matrix(weight)


def decoded(packed: Packed) -> mx.array:
    """`packed.decode()`, which takes MLX's CPU back end a dozen passes."""
    if not stand_ins():
        return packed.decode()
    matrix = matrix_of(packed)
    result, out = numpy_ops.blank((*packed.weight.shape[:-1], matrix.width))
    matrix.decode(0, out.reshape(-1, matrix.width))
    return result


def _quantized_matmul(
    x: mx.array, w: mx.array, scales: mx.array, biases: Any = None, transpose: bool = True, **grid: Any
) -> mx.array:
    packed = Packed(Grid(**grid), w, scales, biases)
    if transpose and w.ndim == 2:
        return matrix_of(packed).product(x).astype(x.dtype)
    return (x @ (decoded(packed).swapaxes(-1, -2) if transpose else decoded(packed))).astype(x.dtype)


def _gather_qmm(x: mx.array, w: mx.array, scales: mx.array, biases: Any = None, **options: Any) -> mx.array:
    grid: dict[str, Any] = {name: options.get(name) for name in ("group_size", "bits", "mode")}
    unusual = options.get("global_scale") is not None or options.get("lhs_indices") is not None
    if unusual or None in grid.values() or not options.get("transpose", True):
        return _stock_gather_qmm(x, w, scales, biases, **options)
    matrix = matrix_of(Packed(Grid(**grid), w, scales, biases))
    return matrix.gathered_product(x, options["rhs_indices"]).astype(x.dtype)


@contextmanager
def without_compiler() -> Iterator[None]:
    """On a CPU, `mx.compile` spends seconds in g++ for no gain, and would hide the stand-ins from a model."""
    with ExitStack() as stack:
        if stand_ins() and "MLX_DISABLE_COMPILE" not in os.environ:
            os.environ["MLX_DISABLE_COMPILE"] = "1"
            stack.callback(os.environ.pop, "MLX_DISABLE_COMPILE")
            mx.disable_compile()
            stack.callback(mx.enable_compile)
        yield


@contextmanager
def cpu_kernels() -> Iterator[None]:
    """Use the stand-ins, where they help. They evaluate their inputs, so nothing inside stays lazy."""
    with ExitStack() as stack:
        if on_cpu():
            use_openblas()
        if stand_ins() and mx.sigmoid is not _sigmoid:
            stack.enter_context(without_compiler())
            stack.enter_context(patch.object(mx.fast, "scaled_dot_product_attention", _attention))
            kernels = {"sigmoid": _sigmoid, "gather_mm": _gather_mm, "gather_qmm": _gather_qmm}
            for name, function in (kernels | {"quantized_matmul": _quantized_matmul}).items():
                stack.enter_context(patch.object(mx, name, function))
        yield


@contextmanager
def generating() -> Iterator[None]:
    """`cpu_kernels`, and stand-ins that have no gradient, for a model that `prepare` has made ready."""
    with cpu_kernels(), ExitStack() as stack:
        if stand_ins():
            from mlxq.device.compiled import operations

            stack.enter_context(patch.multiple(mx.fast, rope=operations.rope, rms_norm=operations.rms_norm))
        yield


def addmm(c: mx.array, a: mx.array, b: mx.array, alpha: float = 1.0) -> mx.array:
    """c + alpha · a @ b. For one output column, Metal's `mx.addmm` reads `c` with the wrong stride."""
    return c + alpha * (a @ b) if b.shape[-1] == 1 else mx.addmm(c, a, b, alpha)


def probabilities(logits: mx.array) -> tuple[mx.array, mx.array]:
    """The softmax of float32 logits [..., V], and its logarithm."""
    if stand_ins():
        return numpy_ops.softmax_and_log(logits)
    logarithm = logits - mx.logsumexp(logits, -1, keepdims=True)
    return mx.exp(logarithm), logarithm


def placed_rows(
    rows_of: Callable[[Item], mx.array], items: Sequence[Item], places: Sequence[np.ndarray], width: int
) -> mx.array:
    """An array whose rows at each of `places` are `rows_of` the item beside it. They cover it once."""
    if not stand_ins():
        return mx.concatenate(evaluate_each(rows_of, items))[mx.array(np.argsort(np.concatenate(places)))]
    result, out = numpy_ops.blank((sum(map(len, places)), width))
    in_parallel(lambda item, own: out.__setitem__(own, rows_of(item)), list(zip(items, places, strict=True)))
    return result


def evaluate_each(
    function: Callable[[Item], Output], items: Sequence[Item], most: int | None = None
) -> list[Output]:
    """Map a function that returns arrays, a bounded amount at a time. On a CPU, `most` cores take items.

    Arrays that the items share must be evaluated: MLX computes a lazy one only in the thread that made it.
    """

    def evaluated(item: Item) -> Output:
        mx.eval(result := function(item))
        return result

    if stand_ins():
        return in_parallel(evaluated, [(item,) for item in items], most)
    results: list[Output] = []
    for item in items:
        results.append(function(item))
        mx.async_eval(results[-1])
        mx.eval(results[-2:-1])
    mx.eval(results)
    return results

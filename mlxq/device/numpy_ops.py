"""Sigmoid, attention and softmax outside MLX, whose `exp` is twenty times slower than NumPy's on a CPU.

They take and give float32 MLX arrays, work on pieces that fit the processor's cache, and write straight
into MLX's memory.
"""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from mlxq.device.threads import in_parallel

_PIECE = 1 << 16
_QUERIES = 128

HIDDEN = -1e30
"""The attention bias of a key that a query must not see."""


def blank(shape: tuple[int, ...], dtype: type = np.float32) -> tuple[mx.array, np.ndarray]:
    """A new array, and a view through which to fill it."""
    array = mx.contiguous(mx.zeros(shape, mx.uint8 if dtype is np.uint8 else mx.float32))
    return array, np.asarray(array)


def readable(array: mx.array | np.ndarray) -> np.ndarray:
    """The values in the one layout that kernels are compiled for, copied only if they lie otherwise."""
    values = np.ascontiguousarray(array)
    return values if values.flags.writeable else values.copy()


@mx.custom_function
def sigmoid(x: mx.array) -> mx.array:
    from mlxq.device.compiled.operations import fill_sigmoid

    flat = readable(x).reshape(-1)
    fill_sigmoid(flat, out := np.empty_like(flat))
    return mx.array(out.reshape(x.shape))


@sigmoid.vjp
def _(x: mx.array, cotangent: mx.array, y: mx.array) -> mx.array:
    return cotangent * y * (1 - y)


def _each_attention_piece(
    q: np.ndarray, k: np.ndarray, bias: np.ndarray, use: Callable[[tuple, tuple, np.ndarray], None]
) -> None:
    """Call `use` with the indices of some queries, those of the keys that they see, and their weights."""
    batch, heads, length, _ = q.shape
    share = heads // k.shape[1]
    full = np.broadcast_to(bias, (batch, heads, length, k.shape[2]))
    seen = np.broadcast_to((bias > HIDDEN).reshape(-1, *bias.shape[-2:]).any(0), full.shape[-2:])
    spans = []
    for start in range(0, length, _QUERIES):
        visible = np.flatnonzero(seen[rows := slice(start, start + _QUERIES)].any(0))
        spans.append((rows, slice(visible[0], visible[-1] + 1) if len(visible) else slice(None)))

    def of_head(b: int, h: int) -> None:
        for rows, keys in spans:
            queries = b, slice(h * share, (h + 1) * share), rows
            p = q[queries] @ k[b, h, keys].T
            p += full[(*queries, keys)]
            p -= p.max(-1, keepdims=True)
            np.exp(p, out=p)
            p *= 1 / p.sum(-1, keepdims=True)
            use(queries, (b, h, keys), p)

    if length < _QUERIES // 2:  # threads would only contend for the GIL
        for head in np.ndindex(batch, k.shape[1]):
            of_head(*head)
    else:
        in_parallel(of_head, list(np.ndindex(batch, k.shape[1])))


@mx.custom_function
def attention(q: mx.array, k: mx.array, v: mx.array, bias: mx.array) -> mx.array:
    """softmax(q kᵀ + bias) v, for q [B, heads, L, D], k and v [B, fewer heads, S, D], bias [..., L, S]."""
    mx.eval(q, k, v, bias)
    result, out = blank((*q.shape[:-1], v.shape[-1]))
    values = np.asarray(v)

    def forward(queries: tuple, keys: tuple, p: np.ndarray) -> None:
        out[queries] = p @ values[keys]

    _each_attention_piece(np.asarray(q), np.asarray(k), np.asarray(bias), forward)
    return result


@attention.vjp
def _(primals: tuple[mx.array, ...], cotangent: mx.array, _: mx.array) -> tuple[mx.array, ...]:
    q, k, v, bias = map(np.asarray, primals)
    g = np.asarray(cotangent)
    results, (dq, dk, dv, dbias) = zip(*(blank(a.shape) for a in primals), strict=True)

    def backward(queries: tuple, keys: tuple, p: np.ndarray) -> None:
        flat = p.reshape(-1, p.shape[-1])
        dv[keys] += flat.T @ g[queries].reshape(len(flat), -1)
        change = g[queries] @ v[keys].T
        change -= np.einsum("hqk,hqk->hq", change, p)[..., None]
        change *= p
        dq[queries] = change @ k[keys]
        dk[keys] += change.reshape(flat.shape).T @ q[queries].reshape(len(flat), -1)
        if bias.shape[:-2] == q.shape[:2]:  # not a mask, but scores of the model's own, as in MLA
            dbias[(*queries, keys[-1])] = change

    _each_attention_piece(q, k, bias, backward)
    return results


def softmax_and_log(logits: mx.array) -> tuple[mx.array, mx.array]:
    rows = np.asarray(logits).reshape(-1, logits.shape[-1])
    (probabilities, p), (logarithms, log) = blank(rows.shape), blank(rows.shape)
    step = max(1, 4 * _PIECE // rows.shape[1])
    for start in range(0, len(rows), step):
        piece = slice(start, start + step)
        np.subtract(rows[piece], rows[piece].max(-1, keepdims=True), out=log[piece])
        total = np.exp(log[piece], out=p[piece]).sum(-1, keepdims=True)
        p[piece] /= total
        log[piece] -= np.log(total)
    return probabilities.reshape(logits.shape), logarithms.reshape(logits.shape)

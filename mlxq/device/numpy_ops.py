"""Sigmoid, attention and softmax in NumPy, whose `exp` is some twenty times faster than MLX's on the CPU.

They take and give float32 MLX arrays, work on pieces that fit the processor's cache, and write straight
into MLX's memory.
"""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np

_PIECE = 1 << 16
_QUERIES = 128

HIDDEN = -1e30
"""The attention bias of a key that a query must not see."""


def _blank(shape: tuple[int, ...]) -> tuple[mx.array, np.ndarray]:
    array = mx.contiguous(mx.zeros(shape))
    return array, np.asarray(array)


@mx.custom_function
def sigmoid(x: mx.array) -> mx.array:
    result, out = _blank(x.shape)
    flat, out = np.asarray(x).reshape(-1), out.reshape(-1)
    with np.errstate(over="ignore"):
        for start in range(0, flat.size, _PIECE):
            y = np.negative(flat[start : start + _PIECE], out=out[start : start + _PIECE])
            np.exp(y, out=y)
            y += 1
            np.reciprocal(y, out=y)
    return result


@sigmoid.vjp
def _(x: mx.array, cotangent: mx.array, y: mx.array) -> mx.array:
    return cotangent * y * (1 - y)


def _attention_pieces(
    q: np.ndarray, k: np.ndarray, bias: np.ndarray
) -> Iterator[tuple[tuple, tuple, np.ndarray]]:
    """Indices of some queries, of the keys that they can see, and their attention weights."""
    batch, heads, length, _ = q.shape
    share = heads // k.shape[1]
    full = np.broadcast_to(bias, (batch, heads, length, k.shape[2]))
    seen = np.broadcast_to((bias > HIDDEN).reshape(-1, *bias.shape[-2:]).any(0), full.shape[-2:])
    for start in range(0, length, _QUERIES):
        rows = slice(start, start + _QUERIES)
        visible = np.flatnonzero(seen[rows].any(0))
        keys = slice(visible[0], visible[-1] + 1) if len(visible) else slice(None)
        for b, h in np.ndindex(batch, k.shape[1]):
            queries = b, slice(h * share, (h + 1) * share), rows
            p = q[queries] @ k[b, h, keys].T
            p += full[(*queries, keys)]
            p -= p.max(-1, keepdims=True)
            np.exp(p, out=p)
            p *= 1 / p.sum(-1, keepdims=True)
            yield queries, (b, h, keys), p


@mx.custom_function
def attention(q: mx.array, k: mx.array, v: mx.array, bias: mx.array) -> mx.array:
    """softmax(q kᵀ + bias) v, for q [B, heads, L, D], k and v [B, fewer heads, S, D], bias [..., L, S]."""
    mx.eval(q, k, v, bias)
    result, out = _blank((*q.shape[:-1], v.shape[-1]))
    values = np.asarray(v)
    for queries, keys, p in _attention_pieces(np.asarray(q), np.asarray(k), np.asarray(bias)):
        out[queries] = p @ values[keys]
    return result


@attention.vjp
def _(primals: tuple[mx.array, ...], cotangent: mx.array, _: mx.array) -> tuple[mx.array, ...]:
    q, k, v, bias = map(np.asarray, primals)
    g = np.asarray(cotangent)
    results, (dq, dk, dv, dbias) = zip(*(_blank(a.shape) for a in primals), strict=True)
    for queries, keys, p in _attention_pieces(q, k, bias):
        flat = p.reshape(-1, p.shape[-1])
        dv[keys] += flat.T @ g[queries].reshape(len(flat), -1)
        change = g[queries] @ v[keys].T
        change -= np.einsum("hqk,hqk->hq", change, p)[..., None]
        change *= p
        dq[queries] = change @ k[keys]
        dk[keys] += change.reshape(flat.shape).T @ q[queries].reshape(len(flat), -1)
        if bias.shape[:-2] == q.shape[:2]:  # not a mask, but scores of the model's own, as in MLA
            dbias[(*queries, keys[-1])] = change
    return results


def attention_of_one(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """`attention` for one query a window and no bias, as in decoding. It has no gradient."""
    mx.eval(q, k, v)
    p = np.asarray(q).reshape(*k.shape[:2], -1, q.shape[-1]) @ np.asarray(k).swapaxes(-1, -2)
    np.exp(p - p.max(-1, keepdims=True), out=p)
    return mx.array(p @ np.asarray(v) / p.sum(-1, keepdims=True)).reshape(*q.shape[:-1], -1)


def softmax_and_log(logits: mx.array) -> tuple[mx.array, mx.array]:
    rows = np.asarray(logits).reshape(-1, logits.shape[-1])
    (probabilities, p), (logarithms, log) = _blank(rows.shape), _blank(rows.shape)
    step = max(1, 4 * _PIECE // rows.shape[1])
    for start in range(0, len(rows), step):
        piece = slice(start, start + step)
        np.subtract(rows[piece], rows[piece].max(-1, keepdims=True), out=log[piece])
        total = np.exp(log[piece], out=p[piece]).sum(-1, keepdims=True)
        p[piece] /= total
        log[piece] -= np.log(total)
    return probabilities.reshape(logits.shape), logarithms.reshape(logits.shape)

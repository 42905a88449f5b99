"""The steps between a model's products that MLX's CPU back end makes slowly, for float32 arrays."""

from functools import cache, lru_cache
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.device.compiled import pool
from mlxq.device.numpy_ops import readable
from mlxq.upstream.jit import FAST_MATH, Scalar, address_of, inline, kernel

_stock_rope, _stock_rms_norm = mx.fast.rope, mx.fast.rms_norm

_TAYLOR = tuple(np.float32(1 / factorial) for factorial in (720, 120, 24, 6, 2, 1, 1))
_LN2_HIGH, _LN2_LOW = np.float32(0.693359375), np.float32(-2.12194440e-4)


@kernel(fastmath={"contract"}, forceinline=True)
def _exp(x: Scalar) -> Scalar:
    """To 3e-7 of the result, in steps that vectorize. It saturates at e^±87."""
    x = np.float32(87) if x > 87 else np.float32(-87) if x < -87 else x
    power = np.rint(x * np.float32(1.442695))
    rest, series = x - power * _LN2_HIGH - power * _LN2_LOW, np.float32(0)
    for coefficient in _TAYLOR:
        series = series * rest + coefficient
    return series * np.int32(np.int32(power) + 127 << 23).view(np.float32)


@kernel
def fill_sigmoid(x: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(x)):
        out[i] = np.float32(1) / (np.float32(1) + _exp(-x[i]))


@kernel
def apply_gate(up: np.ndarray, gate: np.ndarray) -> None:
    """SwiGLU, into `up`."""
    for i in range(len(up)):
        up[i] *= gate[i] / (np.float32(1) + _exp(-gate[i]))


@kernel(fastmath=FAST_MATH)
def _normalized(x: np.ndarray, weight: np.ndarray, eps: Scalar) -> np.ndarray:
    out = np.empty_like(x)
    for r in range(len(x)):
        total = np.float32(0)
        for k in range(len(weight)):
            total += x[r, k] * x[r, k]
        scale = np.float32(1 / np.sqrt(total / len(weight) + eps))
        for k in range(len(weight)):
            out[r, k] = x[r, k] * scale * weight[k]
    return out


def rms_norm(x: mx.array, weight: mx.array | None, eps: Scalar, **more: Any) -> mx.array:
    if more or weight is None or not x.dtype == weight.dtype == mx.float32:
        return _stock_rms_norm(x, weight, eps, **more)
    rows = readable(x).reshape(-1, x.shape[-1])
    return mx.array(_normalized(rows, readable(weight), float(eps)).reshape(x.shape))


@lru_cache(8)
def _rotation(width: int, dims: int, offset: int, periods: bytes | None, **settings: Any) -> mx.array:
    freqs = None if periods is None else mx.array(np.frombuffer(periods, np.float32))
    rotated = _stock_rope(mx.eye(width)[None, :, None], dims, offset=offset, freqs=freqs, **settings)
    return mx.array(np.asarray(rotated)[0, :, 0])


def rope(x: mx.array, dims: int, *, offset: Any, freqs: mx.array | None = None, **settings: Any) -> mx.array:
    """For one token, RoPE is a product with a matrix that all layers share. MLX makes it in 29 steps."""
    if x.shape[-2] > 1 or x.dtype != mx.float32 or not isinstance(offset, int):
        return _stock_rope(x, dims, offset=offset, freqs=freqs, **settings)
    periods = None if freqs is None else np.asarray(freqs, np.float32).tobytes()
    return x @ _rotation(x.shape[-1], dims, offset, periods, **settings)


@inline
def _vector(job: Any, place: int, batch: int, head: int, token: int) -> Any:
    """Of the array whose address and first three strides start at `place`."""
    return pool.floats_at(
        job[place] + batch * job[place + 1] + head * job[place + 2] + token * job[place + 3]
    )


@kernel(fastmath=FAST_MATH, no_cfunc_wrapper=False)
def _attend(job: Any, number: int) -> None:
    heads, share, length, width, value_width = job[16], job[17], job[18], job[19], job[20]
    batch, head = divmod(number, heads)
    query, out = _vector(job, 0, batch, head, 0), _vector(job, 12, batch, head, 0)
    scores, most = np.empty(length, np.float32), np.float32(-np.inf)
    for t in range(length):
        key, score = _vector(job, 4, batch, head // share, t), np.float32(0)
        for i in range(width):
            score += query[i] * key[i]
        scores[t], most = score, max(most, score)
    for t in range(length):
        scores[t] = _exp(scores[t] - most)
    total = scores.sum()
    for t in range(length):
        value, weight = _vector(job, 8, batch, head // share, t), scores[t] / total
        for i in range(value_width):
            out[i] += weight * value[i]


@cache
def _attention_task() -> int:
    return address_of(_attend, pool.TASK)


def attention_of_one(q: mx.array, k: mx.array, v: mx.array, scale: Scalar) -> mx.array:
    """For q [B, heads, 1, D], and k and v [B, fewer heads, S, D] as they lie in the cache. No gradient."""
    mx.eval(q, k, v)
    out = np.zeros((*q.shape[:-1], v.shape[-1]), np.float32)
    given = np.asarray(q) * np.float32(scale), np.asarray(k), np.asarray(v)
    arrays = [*(a if a.strides[-1] == 4 else a.copy() for a in given), out]
    job = [number for a in arrays for number in (a.__array_interface__["data"][0], *a.strides[:3])]
    job += q.shape[1], q.shape[1] // k.shape[1], *k.shape[2:], v.shape[-1]
    pool.wake()
    pool.run(pool.board, _attention_task(), np.array(job), q.shape[0] * q.shape[1])
    return mx.array(out)

"""The solver's steps on one group of columns, compiled. `solvers.groups` defines them, under the same names.

Arrays are [E, G, N], as there. A kernel takes `_TILE` rows of the weight at a time, so that a group stays in
the processor's cache, and its inner loops run along those rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.device.numpy_ops import blank, readable
from mlxq.device.threads import cores, in_parallel
from mlxq.grid import Grid
from mlxq.upstream.jit import FAST_MATH, Scalar, inline, kernel

_TILE = 128
_SHARED_WEIGHTS = 1 << 16
"""The fewest that are worth handing to another core."""

_ZERO, _HALF, _ONE, _TWO = map(np.float32, (0, 0.5, 1, 2))

GridRule = tuple[int, bool, bool, int, int]
"""A grid's bits, `symmetric` and `integer_zero`, and the bits of mantissa of its scales and its biases."""

_MANTISSA = {mx.float32: 23, mx.float16: 10, mx.bfloat16: 7}

_fast = partial(kernel, fastmath=FAST_MATH)


@inline
def _nearest(position: Scalar, top: Scalar) -> Scalar:
    return np.floor(min(max(position + _HALF, _ZERO), top))


@kernel
def _with_mantissa(x: Scalar, mantissa: int) -> Scalar:
    """`x` rounded to float32, float16 or bfloat16."""
    if mantissa == 10 and abs(x) < 2.0**-14:
        return np.float32(np.rint(x * 2.0**24) / 2.0**24)
    if mantissa == 10 and abs(x) >= 65520:
        return np.float32(x * np.inf)
    if mantissa == 23 or np.isnan(x):
        return np.float32(x)
    bits, cut = np.int64(np.float32(x).view(np.uint32)), 23 - mantissa
    return np.uint32((bits + (1 << cut - 1) - 1 + (bits >> cut & 1)) >> cut << cut).view(np.float32)


@inline
def _zero_point(scale: Scalar, bias: Scalar, rule: GridRule) -> Scalar:
    if rule[1]:
        return np.float32(1 << rule[0] - 1)
    return min(max(np.rint(-bias / (scale if scale else _ONE)), _ZERO), np.float32((1 << rule[0]) - 1))


@inline
def _as_stored(scale: Scalar, bias: Scalar, rule: GridRule) -> tuple[Scalar, Scalar]:
    stored = _with_mantissa(scale, rule[3])
    if rule[1] or rule[2]:
        bias = stored * -_zero_point(scale, bias, rule)
    return stored, _with_mantissa(bias, rule[4])


@kernel
def _make_divisible(scale: np.ndarray, bias: np.ndarray, rule: GridRule) -> None:
    least = np.float32(2.0**-24 if rule[3] == 10 else 2.0**-60)
    for t in range(_TILE):
        s, b = _as_stored(scale[t], bias[t], rule)
        scale[t], bias[t] = _as_stored(s if s else least, b, rule)


@kernel
def _least_squares(sums: np.ndarray, total: Scalar, rule: GridRule, fit: np.ndarray) -> None:
    """`sums` holds c, v, cc and cv. `fit` holds a scale and bias, and gets the best ones and their gain."""
    anchored = rule[1] or rule[2]
    for t in range(_TILE):
        c, v, cc, cv = sums[0, t], sums[1, t], sums[2, t], sums[3, t]
        centre = _zero_point(fit[0, t], fit[1, t], rule) if anchored else c / total
        spread = cc - centre * (_TWO * c - centre * total)
        scale = (cv - centre * v) / max(spread, np.float32(1e-6) * cc + np.float32(1e-30))
        mean = _ZERO if anchored else v / total
        fit[0, t], fit[1, t], fit[2, t] = scale, mean - centre * scale, scale * scale * spread + v * mean


@inline
def _start(low: Scalar, high: Scalar, top: Scalar, number: int, rule: GridRule) -> tuple[Scalar, Scalar]:
    slack = min(np.float32(0.9) / top, np.float32(0.25))
    if rule[1]:
        half = np.float32(1 << rule[0] - 1)
        scale = (low if -low > high else high) / -half * (_ONE - np.float32(number - 1) * _HALF * slack)
        return scale, scale * -half
    if rule[2]:
        low, high = min(low, _ZERO), max(high, _ZERO)
    a, b = np.float32(0.8 if number & 2 else 0.2), np.float32(0.8 if number & 1 else 0.2)
    cut = (high - low) * slack
    return (high - low - (a + b) * cut) / top, low + a * cut


@_fast
def _improve(v: np.ndarray, importance: np.ndarray, top: np.ndarray, rule: GridRule, fit: np.ndarray) -> None:
    origin, inverse, sums = fit[1].copy(), np.empty(_TILE, np.float32), np.zeros((4, _TILE), np.float32)
    for t in range(_TILE):
        inverse[t] = _ONE / (fit[0, t] if fit[0, t] else _ONE)
        if rule[1] or rule[2]:
            origin[t] = -_zero_point(fit[0, t], fit[1, t], rule) * fit[0, t]
    for g in range(len(v)):
        weight = importance[g]
        for t in range(_TILE):
            code = _nearest((v[g, t] - origin[t]) * inverse[t], top[t])
            sums[0, t] += weight * code
            sums[1, t] += weight * v[g, t]
            sums[2, t] += weight * code * code
            sums[3, t] += weight * code * v[g, t]
    _least_squares(sums, importance.sum(), rule, fit)


@kernel
def _fit_grid(v: np.ndarray, importance: np.ndarray, top: np.ndarray, rule: GridRule) -> np.ndarray:
    low, high = v[0].copy(), v[0].copy()
    for g in range(len(v)):
        for t in range(_TILE):
            low[t], high[t] = min(low[t], v[g, t]), max(high[t], v[g, t])
    best, fit = np.empty((3, _TILE), np.float32), np.empty((3, _TILE), np.float32)
    for number in range(4):
        for t in range(_TILE):
            fit[0, t], fit[1, t] = _start(low[t], high[t], top[t], number, rule)
        _improve(v, importance, top, rule, fit)
        for t in range(_TILE):
            if number == 0 or fit[2, t] > best[2, t]:
                best[0, t], best[1, t], best[2, t] = fit[0, t], fit[1, t], fit[2, t]
    _improve(v, importance, top, rule, best)
    return best


@inline
def _four(a: np.ndarray, i: int, j: int) -> Any:
    return a[i, j], a[i, j + 1], a[i, j + 2], a[i, j + 3]


@inline
def _dot(a: Any, b: Any) -> Scalar:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@_fast
def _add_rows(out: np.ndarray, i: int, a: np.ndarray, x: np.ndarray, count: int) -> None:
    """out[i : i + 4] += a[i : i + 4, :count] @ x[:count]. Four rows at once share their loads of `x`."""
    sums = out[i : i + 4].reshape(4 * _TILE)
    for j in range(0, count, 4):
        rows, p, q = x[j : j + 4].reshape(4 * _TILE), _four(a, i, j), _four(a, i + 1, j)
        r, s = _four(a, i + 2, j), _four(a, i + 3, j)
        for t in range(_TILE):
            column = rows[t], rows[_TILE + t], rows[2 * _TILE + t], rows[3 * _TILE + t]
            sums[t] += _dot(p, column)
            sums[_TILE + t] += _dot(q, column)
            sums[2 * _TILE + t] += _dot(r, column)
            sums[3 * _TILE + t] += _dot(s, column)


@_fast
def _sweep(position: np.ndarray, feedback: np.ndarray, top: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Moves `position` in place, and returns the changes. `previous` may be `position` itself."""
    change = np.empty_like(position)
    for first in range(0, len(position), 4):
        _add_rows(position, first, feedback, change, first)
        for i in range(first, first + 4):
            for j in range(first, i):
                share = feedback[i, j]
                for t in range(_TILE):
                    position[i, t] += share * change[j, t]
            for t in range(_TILE):
                change[i, t] = _nearest(position[i, t], top[t]) - previous[i, t]
    return change


@inline
def _tile(array: np.ndarray, first: int) -> np.ndarray:
    """`_TILE` columns of [G, N] in float32, padded with ones."""
    tile = np.ones((len(array), _TILE), np.float32)
    for g in range(len(array)):
        row = array[g, first : first + _TILE]
        for t in range(len(row)):
            tile[g, t] = row[t]
    return tile


@inline
def _put(array: np.ndarray, first: int, tile: np.ndarray) -> None:
    for g in range(len(array)):
        row = array[g, first : first + _TILE]
        for t in range(len(row)):
            row[t] = tile[g, t]


@inline
def _neighbour(fit: np.ndarray, top: np.ndarray, change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    growth = fit[0] * change[0] * np.sqrt(np.float32(3) / top)
    return fit[0] + growth, fit[1] - growth * top * _HALF + np.float32(1.5) * change[1] * fit[0]


@_fast
def _round_group(rule: GridRule, start: int, end: int, tops: np.ndarray, arrays: Any) -> None:
    values, inverse, changes, all_codes, scales, biases, rounded, losses = arrays
    size = len(inverse)
    importance, feedback = np.empty(size, np.float32), np.empty_like(inverse)
    for j in range(size):
        importance[j] = _ONE / (inverse[j, j] * inverse[j, j])
        for i in range(size):
            feedback[i, j] = inverse[j, i] / inverse[j, j]
    for first in range(start, end, _TILE):
        v, top = _tile(values, first), _tile(tops, first)[0]
        fit, best = _fit_grid(v, importance, top, rule), np.empty((3, _TILE), np.float32)
        position, codes = np.empty_like(v), np.empty_like(v)
        for number in range(len(changes)):
            (scale, bias), loss = _neighbour(fit, top, changes[number]), np.zeros(_TILE, np.float32)
            _make_divisible(scale, bias, rule)
            steps = _ONE / scale
            for g in range(size):
                for t in range(_TILE):
                    position[g, t] = (v[g, t] - bias[t]) * steps[t]
            change = _sweep(position, feedback, top, position)
            for g in range(size):
                for t in range(_TILE):
                    loss[t] += importance[g] * (change[g, t] * scale[t]) ** 2
            better = (loss < best[2]) | (number == 0)
            for g in range(size):
                for t in range(_TILE):
                    codes[g, t] = _nearest(position[g, t], top[t]) if better[t] else codes[g, t]
            for t in range(_TILE):
                if better[t]:
                    best[0, t], best[1, t], best[2, t] = scale[t], bias[t], loss[t]
        _put(all_codes, first, codes)
        for g in range(size):
            for t in range(_TILE):
                v[g, t] = codes[g, t] * best[0, t] + best[1, t]
        _put(scales, first, best[:1])
        _put(biases, first, best[1:2])
        _put(rounded, first, v)
        _put(losses, first, best[2:])


@_fast
def _refine_group(rule: GridRule, start: int, end: int, tops: np.ndarray, arrays: Any) -> None:
    old_codes, old_scales, old_biases, old_errors, slopes, h = arrays[:6]
    all_codes, scales, biases, errors, savings = arrays[6:]
    size, ones, feedback = len(h), np.zeros(len(h), np.float32), np.empty_like(h)
    for i in range(size):
        for j in range(size):
            ones[j] += h[i, j]
            feedback[i, j] = -h[i, j] / h[i, i]
    for first in range(start, end, _TILE):
        codes, error, slope = _tile(old_codes, first), _tile(old_errors, first), _tile(slopes, first)
        scale, bias, top = _tile(old_scales, first)[0], _tile(old_biases, first)[0], _tile(tops, first)[0]
        weighted, position = np.zeros_like(codes), np.empty_like(codes)
        for g in range(0, size, 4):
            _add_rows(weighted, g, h, codes, size)
        sums, fit = np.zeros((4, _TILE), np.float32), np.empty((3, _TILE), np.float32)
        for g in range(size):
            for t in range(_TILE):
                pull = slope[g, t] + weighted[g, t] * scale[t] + ones[g] * bias[t]
                sums[0, t] += ones[g] * codes[g, t]
                sums[1, t] += pull
                sums[2, t] += weighted[g, t] * codes[g, t]
                sums[3, t] += pull * codes[g, t]
        fit[0], fit[1] = scale, bias
        _least_squares(sums, ones.sum(), rule, fit)
        _make_divisible(fit[0], fit[1], rule)
        growth, shift, steps, saving = fit[0] - scale, fit[1] - bias, _ONE / fit[0], np.zeros_like(scale)
        for g in range(size):
            one, share = ones[g], _ONE / h[g, g]
            for t in range(_TILE):
                new_slope = slope[g, t] - weighted[g, t] * growth[t] - one * shift[t]
                saving[t] += (codes[g, t] * growth[t] + shift[t]) * (slope[g, t] + new_slope)
                position[g, t] = codes[g, t] + new_slope * steps[t] * share
        change = _sweep(position, feedback, top, codes)
        for g in range(size):
            diagonal = h[g, g]
            for t in range(_TILE):
                moved, miss = change[g, t] * fit[0, t], (position[g, t] - codes[g, t]) * fit[0, t]
                saving[t] += diagonal * moved * (_TWO * miss - moved)
        for g in range(size):
            for t in range(_TILE):
                step = codes[g, t] * growth[t] + shift[t] + change[g, t] * fit[0, t]
                error[g, t] -= step if saving[t] > 0 else _ZERO
                codes[g, t] += change[g, t] if saving[t] > 0 else _ZERO
        for t in range(_TILE):
            if not saving[t] > 0:
                fit[0, t], fit[1, t], saving[t] = scale[t], bias[t], _ZERO
        _put(all_codes, first, codes)
        _put(scales, first, fit[:1])
        _put(biases, first, fit[1:2])
        _put(errors, first, error)
        _put(savings, first, saving.reshape(1, _TILE))


def _run(step: Callable[..., None], grid: Grid, dtype: mx.Dtype, top: mx.array, *inputs: mx.array) -> Any:
    """Run a kernel on every tile. Returns the group, an array like the first input, and a number a row."""
    mx.eval(top, inputs)
    experts, size, rows = shape = inputs[0].shape
    scale, bias = (mx.float16, mx.float32) if grid.integer_zero else (dtype, dtype)
    rule = grid.bits, grid.symmetric, grid.integer_zero, _MANTISSA[scale], _MANTISSA[bias]
    line = experts, 1, rows
    results, outputs = zip(blank(shape, np.uint8), *map(blank, (line, line, shape, line)), strict=True)
    arrays, tops = [*map(np.asarray, inputs), *outputs], np.full((1, rows), np.asarray(top), np.float32)
    share = max(_SHARED_WEIGHTS // size, -(-experts * rows // cores()))
    span = min(rows, -(-share // _TILE) * _TILE)

    def solve(some: range, start: int) -> None:
        for e in some:
            step(rule, start, min(start + span, rows), tops, tuple(readable(array[e]) for array in arrays))

    together = max(1, share // rows)
    chunks = [range(e, min(e + together, experts)) for e in range(0, experts, together)]
    in_parallel(solve, [(some, start) for some in chunks for start in range(0, rows, span)])
    return results[:3], *results[3:]


def round_group(
    grid: Grid, dtype: mx.Dtype, changes: mx.array, v: mx.array, inverse: mx.array, top: mx.array
) -> Any:
    return _run(_round_group, grid, dtype, top, v, inverse, mx.tile(changes, (len(v), 1, 1)))


def refine_group(
    grid: Grid, dtype: mx.Dtype, group: Any, error: mx.array, slope: mx.array, h: mx.array, top: mx.array
) -> Any:
    return _run(_refine_group, grid, dtype, top, *group, error, slope, h)


@_fast
def _eliminate(h: np.ndarray, out: np.ndarray) -> None:
    size = h.shape[-1]
    for e in range(len(h)):
        left, right = h[e].copy(), out[e]
        for i in range(size):
            for k in range(size):
                right[i, k] = i == k
        for j in range(size - 1, -1, -1):
            for i in range(j):
                share = left[i, j] / left[j, j]
                for k in range(size):
                    left[i, k] -= share * left[j, k]
                    right[i, k] -= share * right[j, k]
            for k in range(size):
                right[j, k] /= np.sqrt(left[j, j])


def inverse_factor(h: mx.array) -> mx.array:
    """`solvers.hessian`'s: R⁻¹ for small h [E, G, G], or NaN where h is not positive definite."""
    result, out = blank(h.shape)
    _eliminate(readable(h), out)
    return result

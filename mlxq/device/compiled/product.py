"""Products with weights as MLX stores them: packed codes, or floats of 16 or 32 bits."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import mlx.core as mx
import numpy as np
from numba import types
from numba.extending import intrinsic

from mlxq.device.compiled import pool
from mlxq.device.compiled.formats import LANES, Emitter, Format, input_factors
from mlxq.device.numpy_ops import readable
from mlxq.device.threads import in_parallel
from mlxq.grid import Grid
from mlxq.upstream.jit import address_of, inline, kernel

_TASK_WEIGHTS = 1 << 17
_TILE_WEIGHTS = 1 << 18
"""Decoded at once. In float32 they fit a core's own cache."""

_BLAS_ROWS = 12
"""From this many inputs on, decoding a matrix for BLAS is faster than reading its codes for each."""

_MODES = {"mxfp4": ("e2m1", "e8m0"), "nvfp4": ("e2m1", "e4m3"), "mxfp8": ("e4m3", "e8m0")}

# The arguments of a task. The first six describe the matrix, and the others one call.
_WORDS, _SCALES, _BIASES, _OUTPUTS, _WIDTH, _STEP, _X, _X_BYTES, _SHARE, _EXPERTS, _COUNT, _OUT = range(12)


@intrinsic
def _integers_at(_: Any, address: Any) -> Any:
    pointer = types.CPointer(types.uint32)
    return pointer(types.int64), lambda c, b, _, values: b.inttoptr(values[0], c.get_value_type(pointer))


@inline
def _row(job: Any, number: int, bits: int, group_size: int, scale_bytes: int) -> tuple[int, int, int]:
    """The addresses of a row's words, scales and biases."""
    table = number * (job[_WIDTH] // max(group_size, 1) * scale_bytes)
    return job[_WORDS] + number * (job[_WIDTH] * bits // 8), job[_SCALES] + table, job[_BIASES] + table


@intrinsic(prefer_literal=True)
def _dot(_: Any, name: Any, row: Any, width: Any, x: Any) -> Any:
    form, lanes = _parsed(name.literal_value)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        addresses = [builder.extract_value(values[1], i) for i in range(3)]
        return Emitter(builder, form, lanes, form.per_lane).dot(addresses, *values[2:])

    return types.float32(name, row, types.int64, types.int64), build


@intrinsic(prefer_literal=True)
def _decode_block(_: Any, name: Any, row: Any, column: Any, out: Any) -> Any:
    form, lanes = _parsed(name.literal_value)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        addresses = [builder.extract_value(values[1], i) for i in range(3)]
        Emitter(builder, form, lanes, 1).decode(addresses, *values[2:])

    return types.void(name, row, types.int64, types.int64), build


def _name(form: Format, lanes: int) -> str:
    """numba hands an intrinsic a constant string, and names a cache by it."""
    return "_".join(map(str, (*form, lanes)))


def _parsed(name: str) -> tuple[Format, int]:
    bits, code, group_size, scale, lanes = name.split("_")
    return Format(int(bits), code, int(group_size), scale), int(lanes)


@cache
def _product_task(form: Format, lanes: int) -> tuple[int, Any]:
    """The address of a task that multiplies some rows by one input, and the kernel that owns its code."""
    name, bits, group_size, scale_bytes = _name(form, lanes), form.bits, form.group_size, form.scale_bytes

    def task(job: Any, number: int) -> None:
        tile, pair = divmod(number, job[_COUNT])
        first = _integers_at(job[_EXPERTS])[pair] * job[_OUTPUTS]
        x, out = job[_X] + pair // job[_SHARE] * job[_X_BYTES], pool.floats_at(job[_OUT])
        for n in range(tile * job[_STEP], min((tile + 1) * job[_STEP], job[_OUTPUTS])):
            row = _row(job, first + n, bits, group_size, scale_bytes)
            out[pair * job[_OUTPUTS] + n] = _dot(name, row, job[_WIDTH], x)

    task.__qualname__ = f"product_{name}"
    compiled = kernel(task, no_cfunc_wrapper=False)
    return address_of(compiled, pool.TASK), compiled


@cache
def _decoder(form: Format) -> Callable[[np.ndarray, int, np.ndarray], None]:
    name, bits, group_size, scale_bytes = _name(form, LANES), form.bits, form.group_size, form.scale_bytes

    def decode(matrix: np.ndarray, first: int, out: np.ndarray) -> None:
        count, width = out.shape
        for n in range(count):
            row, address = _row(matrix, first + n, bits, group_size, scale_bytes), out[n].ctypes.data
            for column in range(0, width, LANES):
                _decode_block(name, row, min(column, width - LANES), address)

    decode.__qualname__ = f"decode_{name}"
    return kernel(decode)


@inline
def lay_out(x: np.ndarray, factors: np.ndarray, lanes: int) -> np.ndarray:
    """Inputs [R, K] by block, position in a lane, and lane. After the positions come their sums.

    A last block that would reach past the row starts earlier, with zeros for what is counted already.
    """
    (count, width), per_lane = x.shape, len(factors)
    span = lanes * per_lane
    shape = count, -(-width // span), per_lane + 1, lanes
    size = shape[0] * shape[1] * shape[2] * shape[3]
    room = np.zeros(size + LANES, np.float32)
    skip = -np.int64(room.ctypes.data) % (4 * LANES) // 4  # a vector that straddles cache lines is slow
    laid = room[skip : skip + size].reshape(shape)
    for r in range(count):
        for block in range(shape[1]):
            start = min(block * span, width - span)
            for lane in range(lanes):
                total = np.float32(0)
                for position in range(per_lane):
                    column = start + lane * per_lane + position
                    value = x[r, column] if column >= block * span else np.float32(0)
                    laid[r, block, position, lane] = value * factors[position]
                    total += value
                laid[r, block, per_lane, lane] = total
    return laid


@kernel(nogil=False)
def _multiply(
    board: np.ndarray,
    task: int,
    job: np.ndarray,
    factors: np.ndarray,
    lanes: int,
    x: np.ndarray,
    experts: np.ndarray,
    out: np.ndarray,
) -> np.ndarray:
    laid = lay_out(x, factors, lanes)
    job[_X], job[_X_BYTES], job[_SHARE] = laid.ctypes.data, laid.strides[0], len(experts) // len(x)
    job[_EXPERTS], job[_COUNT], job[_OUT] = experts.ctypes.data, len(experts), out.ctypes.data
    pool.run(board, task, job, len(experts) * -(-job[_OUTPUTS] // job[_STEP]))
    return laid  # which would otherwise be freed before the tasks read it


def float_rows(x: mx.array) -> np.ndarray:
    return readable(x if x.dtype == mx.float32 else x.astype(mx.float32)).reshape(-1, x.shape[-1])


def _type_name(array: mx.array) -> str:
    return str(array.dtype).rpartition(".")[2]


class Matrix:
    """A weight [N, K], or a stack [E, N, K], read in place. K is `LANES` or more."""

    def __init__(
        self,
        weight: mx.array,
        scales: mx.array | None = None,
        biases: mx.array | None = None,
        grid: Grid | None = None,
    ) -> None:
        if grid is None or scales is None:
            form = Format(8 * weight.itemsize, _type_name(weight))
        else:
            code, scale = _MODES.get(grid.mode) or ("integer", _type_name(scales))
            form = Format(grid.bits, code, grid.group_size, scale)
        self.outputs, self.width = weight.shape[-2], weight.shape[-1] * 8 * weight.itemsize // form.bits
        self._form, self._factors = form, np.array(input_factors(form), np.float32)
        self._lanes = min(LANES, 1 << (self.width // form.per_lane).bit_length() - 1)
        stored = (weight if array is None else array for array in (weight, scales, biases))
        mx.eval(views := [mx.contiguous(array).view(mx.uint8) for array in stored])
        self._bytes = list(map(np.ascontiguousarray, views))
        self._job = np.zeros(_OUT + 1, np.int64)
        step = -(-_TASK_WEIGHTS // self.width)
        self._job[:_X] = *(array.ctypes.data for array in self._bytes), self.outputs, self.width, step

    def decode(self, first: int, out: np.ndarray) -> np.ndarray:
        """Fill `out` [R, K] with the rows from `first` on, counted through all experts."""
        _decoder(self._form)(self._job, first, out)
        return out

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """The float32 rows [R, K] of a lookup table."""
        if not -self.outputs <= numbers.min(initial=0) <= numbers.max(initial=0) < self.outputs:
            raise IndexError(f"a token is outside the model's vocabulary of {self.outputs}")
        out = np.empty((len(numbers), self.width), np.float32)
        for i, number in enumerate(numbers.tolist()):
            self.decode(number % self.outputs, out[i : i + 1])
        return out

    def _read_codes(self, x: np.ndarray, experts: np.ndarray) -> np.ndarray:
        out, (task, _) = (
            np.empty((len(experts), self.outputs), np.float32),
            _product_task(self._form, self._lanes),
        )
        pool.wake()
        _multiply(pool.board, task, self._job, self._factors, self._lanes, x, experts, out)
        return out

    def times(self, x: np.ndarray, experts: np.ndarray | None = None) -> np.ndarray:
        """float32 x [R, K] times the transposed weight: [R, N].

        With uint32 `experts` [R * k], each input goes to its k experts: [R * k, N]. Many inputs should come
        sorted by expert.
        """
        experts = np.zeros(len(x), np.uint32) if experts is None else experts
        if not len(x):
            return np.empty((0, self.outputs), np.float32)
        if len(x) < _BLAS_ROWS or len(x) != len(experts):
            return self._read_codes(x, experts)
        bounds = np.flatnonzero(np.diff(experts, prepend=-1, append=-1))
        few = np.repeat(np.diff(bounds) < _BLAS_ROWS, np.diff(bounds))
        out = np.empty((len(x), self.outputs), np.float32)
        # BLAS repacks the inputs for each tile, so many inputs want large tiles.
        step = max(_TILE_WEIGHTS // self.width, min(1024, int(np.diff(bounds).max())))
        if few.any():
            out[few] = self._read_codes(x[few], experts[few])

        def multiply_tile(a: int, b: int, first: int) -> None:
            tile = np.empty((min(step, self.outputs - first), self.width), np.float32)
            self.decode(int(experts[a]) * self.outputs + first, tile)
            np.matmul(x[a:b], tile.T, out=out[a:b, first : first + step])

        spans = [(a, b) for a, b in pairwise(bounds.tolist()) if not few[a]]
        in_parallel(multiply_tile, [(*span, n) for span in spans for n in range(0, self.outputs, step)])
        return out

    def product(self, x: mx.array) -> mx.array:
        """x [..., K] times the transposed weight, in float32."""
        return mx.array(self.times(float_rows(x)).reshape(*x.shape[:-1], self.outputs))

    def gathered_product(self, x: mx.array, indices: mx.array | np.ndarray) -> mx.array:
        """The same for x [..., M, K] and the experts that `indices` [...] choose, as in `mx.gather_mm`."""
        rows, chosen = float_rows(x), np.asarray(indices, np.uint32)
        shape = (*np.broadcast_shapes(x.shape[:-2], chosen.shape), x.shape[-2])
        if x.shape[-2] > 1 or shape[:-1] != chosen.shape or x.shape[:-3] != shape[:-2]:
            rows = np.broadcast_to(rows.reshape(x.shape), (*shape, self.width)).reshape(-1, self.width)
            chosen = np.broadcast_to(chosen[..., None], shape)
        return mx.array(self.times(readable(rows), readable(chosen.ravel())).reshape(*shape, self.outputs))

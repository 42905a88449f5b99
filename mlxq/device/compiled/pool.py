"""Threads for work that takes microseconds, such as one token's product.

Waking a thread takes as long as such work, so between jobs the helpers poll for a while before they sleep.
Tasks are claimed one by one, so a helper that gets no core delays nothing.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mlxq.device.threads import cores
from mlxq.upstream.jit import kernel

TASK = types.void(types.CPointer(types.int64), types.int64)
"""`task(arguments, number)`. Arrays are among the arguments by their addresses."""

_UNCLAIMED, _FINISHED, _TASK, _ARGUMENTS, _COUNT = 0, 16, 32, 33, 34
"""Places on the board. The counters have cache lines of their own."""

_IDLE_POLLS = 4000
"""About two milliseconds."""

_MOST_THREADS = 16
"""More gain nothing, since memory is then the limit."""

board = np.zeros(48, np.int64)
"""The current job. A kernel that calls `run` must hold the GIL, so that there is one at a time."""

_sched_yield = types.ExternalFunction("sched_yield", types.intc())
_executor = ThreadPoolExecutor(_MOST_THREADS, "mlxq-kernels")
_helpers: list[Future[None]] = []


def _slot(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


@intrinsic
def _load(_: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, *call: Any) -> ir.Value:
        return builder.load_atomic(_slot(context, builder, *call), "acquire", 8)

    return types.int64(array, types.int64), build


def _atomic(operation: str) -> Any:
    @intrinsic
    def change(_: Any, array: Any, index: Any, value: Any) -> Any:
        def build(context: Any, builder: ir.IRBuilder, *call: Any) -> ir.Value:
            return builder.atomic_rmw(operation, _slot(context, builder, *call), call[1][2], "acq_rel")

        return types.int64(array, types.int64, types.int64), build

    return change


_add, _exchange = _atomic("add"), _atomic("xchg")


@intrinsic
def _call(_: Any, task: Any, arguments: Any, number: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values[1:]])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.void(types.int64, types.int64, types.int64), build


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    """A pointer to the float32 values at an address."""
    pointer = types.CPointer(types.float32)
    return pointer(types.int64), lambda c, b, _, values: b.inttoptr(values[0], c.get_value_type(pointer))


@kernel
def _work(board: np.ndarray) -> bool:
    """Do tasks until none is left to claim. Returns whether there was any."""
    worked = False
    while _load(board, _UNCLAIMED) > 0:
        left = _add(board, _UNCLAIMED, -1)
        if left <= 0:
            break
        _call(board[_TASK], board[_ARGUMENTS], board[_COUNT] - left)
        _add(board, _FINISHED, 1)
        worked = True
    return worked


@kernel
def _help(board: np.ndarray) -> None:
    idle = 0
    while idle < _IDLE_POLLS:
        idle = 0 if _work(board) else idle + 1
        _sched_yield()


@kernel(nogil=False)
def run(board: np.ndarray, task: int, arguments: np.ndarray, count: int) -> None:
    """Call the `TASK` at the address `task` with each number below `count`, and wait for all."""
    board[_TASK], board[_ARGUMENTS], board[_COUNT] = task, arguments.ctypes.data, count
    board[_FINISHED] = 0
    _exchange(board, _UNCLAIMED, count)
    _work(board)
    while _load(board, _FINISHED) < count:
        _sched_yield()


def wake() -> None:
    """Have the helpers poll for work."""
    if not _helpers or _helpers[0].done():
        _helpers[:] = [_executor.submit(_help, board) for _ in range(min(cores(), _MOST_THREADS) - 1)]

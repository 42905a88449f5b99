"""Work on every core of a CPU."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from threading import Lock, Semaphore, local
from typing import Any, TypeVar

import mlx.core as mx
import numpy  # noqa: F401  (loads its BLAS, for the controller to find)
from threadpoolctl import ThreadpoolController

from mlxq.upstream.blas import use_openblas

Output = TypeVar("Output")

_busy = Lock()


_local = local()


class _Cleanup:
    def __del__(self) -> None:
        mx.clear_streams()


def free_streams_at_exit() -> None:
    """Free MLX's state of this thread before `join` returns. MLX would do it a moment later, and abort the
    process if Python were exiting by then."""
    _local.cleanup = _Cleanup()


@cache
def _blas() -> Any:
    use_openblas()
    return ThreadpoolController().select(user_api="blas")


@cache
def cores() -> int:
    """As many as BLAS uses, so that `taskset` and `OMP_NUM_THREADS` count."""
    return max((library["num_threads"] for library in _blas().info()), default=1)


@cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), "mlxq", free_streams_at_exit)


def in_parallel(
    function: Callable[..., Output], calls: Sequence[tuple[Any, ...]], most: int | None = None
) -> list[Output]:
    """`function(*arguments)` for each of `calls`, on one core each, and on `most` at a time.

    It should release the GIL.
    """
    at_once = min(len(calls), most or cores(), cores())
    if at_once < 2 or not _busy.acquire(blocking=False):
        return [function(*arguments) for arguments in calls]
    futures, room = [], Semaphore(at_once)

    def call(arguments: tuple[Any, ...]) -> Output:
        with room:
            return function(*arguments)

    try:
        with _blas().limit(limits=1):
            futures = [_executor().submit(call, arguments) for arguments in calls]
            return [future.result() for future in futures]
    finally:
        for future in futures:  # after an interrupt, nothing may go on writing to the caller's arrays
            future.cancel()
        wait(futures)
        _busy.release()

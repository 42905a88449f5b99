"""Compilation with numba, cached on disk where that is possible."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache

Scalar = Any
"""A float inside a kernel, where numba infers whether it has 32 or 64 bits."""

FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}
"""Lets sums be vectorized. NaN and infinity keep their meaning."""


class _Cache(FunctionCache):
    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk only costs the next run a compilation
            super().save_overload(signature, compiled)


def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`numba.njit`, without the GIL and with a cache. Give each kernel one signature and a name of its own,
    since two processes that add different signatures to one cache can mix them up."""
    if function is None:
        return lambda function: kernel(function, **options)
    compiled = numba.njit(**{"nogil": True, "error_model": "numpy"} | options)(function)
    with suppress(RuntimeError):  # no folder can be written
        compiled._cache = _Cache(function)
    return compiled


def address_of(compiled: Any, signature: Any) -> int:
    """Where the machine code of a kernel is, for `pool.run` to call."""
    compiled.compile(signature)
    result = compiled.overloads[signature.args]
    return result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)


inline = numba.njit(inline="always", error_model="numpy")
"""For a part of other kernels."""

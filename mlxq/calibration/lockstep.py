"""Several forward passes held in step, so that a module's inputs are seen for all of them at once.

Each pass runs in a greenlet and pauses when it calls a module of interest. The model's own code makes
every call, with its own masks and arguments, so nothing here knows an architecture.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from greenlet import getcurrent, greenlet


@dataclass
class Call:
    """A call of a module that has not run yet. Setting `output` answers it."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None

    @property
    def x(self) -> mx.array:
        """The first argument."""
        return self.args[0] if self.args else next(iter(self.kwargs.values()))

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def copy(self, x: mx.array | None = None) -> "Call":
        """The same call, perhaps on another `x`. A module may change its cache or its input in place."""
        args, kwargs = deepcopy((self.args, self.kwargs))
        if x is not None and args:
            args = (mx.contiguous(x), *args[1:])
        elif x is not None:
            kwargs[next(iter(kwargs))] = mx.contiguous(x)
        return Call(self.function, args, kwargs)


@dataclass(frozen=True)
class Site:
    """A method of a module, under the name that it goes by in a walk."""

    path: str
    module: nn.Module
    method: str = "__call__"


@contextmanager
def intercepted(sites: Iterable[Site], handle: Callable[[str, Call], Any]) -> Iterator[None]:
    """Send every call of the sites to `handle`, by a temporary subclass: a wrapper would hide attributes."""

    def hook(site: Site) -> type:
        base = type(site.module)

        def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return handle(site.path, Call(partial(getattr(base, site.method), self), args, kwargs))

        return type(base.__name__, (base,), {site.method: method})

    with ExitStack() as stack:
        for site in sites:
            stack.callback(object.__setattr__, site.module, "__class__", type(site.module))
            object.__setattr__(site.module, "__class__", hook(site))
            # Only the cycle collector frees a class, so it must not hold on to `handle` and its arrays.
            stack.callback(delattr, type(site.module), site.method)
        yield


class OutOfStep(Exception):
    """The passes did not call the same modules in the same order."""


class Lockstep:
    """Iterate to get `(path, calls)`, one call a pass, each time that the passes reach a site.

    A call left without an output is made as usual when the passes go on. Sites that are called from
    anywhere but these passes run as usual too. Use it as a context manager.
    """

    def __init__(self, passes: Sequence[Callable[[], Any]], sites: Iterable[Site]) -> None:
        self._passes = [greenlet(function) for function in passes]
        self._hooks = intercepted(sites, self._pause)
        self.results: list[Any] = []
        """What the passes returned, once the iteration has ended."""

    def _pause(self, path: str, call: Call) -> Any:
        current = getcurrent()
        if current in self._passes:
            assert current.parent is not None
            current.parent.switch((path, call))
        return call.run() if call.output is None else call.output

    def __enter__(self) -> "Lockstep":
        self._hooks.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        for unfinished in filter(None, self._passes):
            unfinished.throw()
        self._hooks.__exit__(None, None, None)

    def __iter__(self) -> Iterator[tuple[str, list[Call]]]:
        while True:
            stops = [run.switch() for run in self._passes]
            if all(run.dead for run in self._passes):
                self.results = stops
                return
            if any(run.dead for run in self._passes) or len({path for path, _ in stops}) > 1:
                raise OutOfStep
            yield stops[0][0], [call for _, call in stops]

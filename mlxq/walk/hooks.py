"""Intercepted calls of modules, and forward passes that pause at them.

The model's own code makes every call, with its own masks and arguments, so nothing here knows an
architecture.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from greenlet import getcurrent, greenlet
from mlx.utils import tree_flatten, tree_map


def arrays_in(tree: Any) -> list[mx.array]:
    return [leaf for _, leaf in tree_flatten([tree]) if isinstance(leaf, mx.array)]


def map_arrays(change: Callable[[mx.array], mx.array], tree: Any) -> Any:
    return tree_map(lambda leaf: change(leaf) if isinstance(leaf, mx.array) else leaf, tree)


def shapes_only(tree: Any) -> Any:
    """The same shapes, in no memory."""
    return map_arrays(lambda array: mx.zeros(array.shape, array.dtype), tree)


def hidden(output: Any) -> mx.array:
    """The hidden states among what a block returns."""
    return arrays_in(output)[0]


@dataclass
class Call:
    """A call of a module that has not run yet. If `output` is set, the call returns that."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None

    @property
    def x(self) -> mx.array:
        """The first array among the arguments."""
        return hidden((self.args, self.kwargs))

    @property
    def indices(self) -> mx.array:
        """The expert indices in a call of a MoE layer, or of one of its projections."""
        return arrays_in((self.args, self.kwargs))[1]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def copy(self) -> "Call":
        """The same call on its own arguments, since a module may change its cache or its input in place."""
        return Call(self.function, *deepcopy((self.args, self.kwargs)))


@dataclass(frozen=True)
class Site:
    """A method of a module, under the name that it goes by in a walk."""

    path: str
    module: nn.Module
    method: str = "__call__"


def product_site(path: str, module: nn.Module) -> Site:
    """The method in which a module multiplies by its weight."""
    return Site(path, module, "as_linear" if hasattr(module, "as_linear") else "__call__")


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


class Precision(Enum):
    """Whether a forward pass uses the source's weights or the quantized ones."""

    SOURCE = "source"
    QUANTIZED = "quantized"


class Forward(greenlet):
    """A function that pauses when it calls a module of interest. `pause` must intercept those modules."""

    def __init__(
        self, function: Callable[[], Any], precision: Precision, experts: dict[int, slice] | None = None
    ) -> None:
        super().__init__(function)
        self.precision = precision
        self.experts = experts
        """For a run of a MoE layer's code on rows that are sorted already: the rows of each expert."""
        self.path: str | None = None
        self.calls: dict[str, Call] = {}
        """The calls that are under way, by path."""
        self.stops: Container[str] = ()
        self.result: Any = None

    @property
    def call(self) -> Call:
        """The call at which the run waits."""
        return self.calls[self.path or ""]

    def reach(self, stops: Container[str]) -> str | None:
        """Run to the next call of one of `stops` that has no output, and return its path, or None."""
        if not (self.dead or (self.path in stops and self.call.output is None)):
            self.stops, self.path, self.parent = stops, None, getcurrent()
            self.result = self.switch()
        return self.path

    def close(self) -> None:
        """Free what an unfinished run holds."""
        if self:
            self.parent = getcurrent()
            self.throw()


def pause(path: str, call: Call) -> Any:
    """The handler for `intercepted` that pauses a `Forward`. Other callers pass through."""
    if not isinstance(run := getcurrent(), Forward):
        return call.run()
    run.calls[path] = call
    try:
        if path in run.stops:
            assert run.parent is not None
            run.path = path
            run.parent.switch()
        return call.run() if call.output is None else call.output
    finally:
        run.calls.pop(path, None)

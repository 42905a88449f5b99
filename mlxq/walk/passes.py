"""One batch on its way through the model, with hidden states that may wait on disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.walk import store
from mlxq.walk.hooks import (
    Run,
)


class Pass:
    """One batch in one role."""

    def __init__(self, run: Run) -> None:
        self.outer, self.role = run, run.role
        self.inner: Run | None = None
        """The run of the block at whose door `outer` waits."""
        self.state = mx.zeros(0)
        self.file: Path | None = None
        """Where `state` is, if not in memory."""

    @contextmanager
    def present(self) -> Iterator[None]:
        state = self.state
        if self.file:
            store.unpark(state, self.file)
        yield
        if self.file and state is self.state:
            state[:] = mx.zeros((), state.dtype)

    def enter(self, final: bool = False) -> Run:
        """A run that is not `final` may be dropped, so it must leave the call's caches as they are."""
        call = self.outer.call
        leaves = (leaf for _, leaf in tree_flatten([call.args, call.kwargs]))
        if final and not all(isinstance(leaf, mx.array | str | float | int | None) for leaf in leaves):
            self.leave()
        if self.inner is None:
            self.inner = Run((call if final else call.copy()).run, self.role)
        return self.inner

    def leave(self) -> None:
        if self.inner is not None:
            self.inner.close()
        self.inner = None

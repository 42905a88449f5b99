"""How the library speaks without printing: notices go to a logger, progress to a callback."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Progress = Callable[[str, float, float], None]
"""Called with the name of a stage, the work done in it and its total."""

log = logging.getLogger("mlxq")

_given: ContextVar[set[str] | None] = ContextVar("notices", default=None)


def notice(message: str) -> None:
    """Tell the user of something that was dropped, assumed or done another way."""
    if (given := _given.get()) is not None:
        if message in given:
            return
        given.add(message)
    log.warning("%s", message)


@contextmanager
def each_notice_once() -> Iterator[None]:
    """Within this, a repeated notice is left out. A job that checks a step first meets its notices twice."""
    outer = _given.get()
    token = _given.set(set() if outer is None else outer)
    try:
        yield
    finally:
        _given.reset(token)


def silent(stage: str, done: float, total: float) -> None:
    """The default `Progress`."""

"""A job under `mlx.launch`. Rank 0 runs it, and has the other ranks join each walk through the model.

So only rank 0 reads text, recipes and saved work, and only it writes. The others need just the model.
"""

import json
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.checkpoint.source import Source
from mlxq.errors import MlxqError
from mlxq.jobs.folder import versions
from mlxq.walk.budget import Budget
from mlxq.walk.ranks import Ranks
from mlxq.walk.resources import Resources

Order = dict[str, Any]
"""JSON, whose `task` says what the ranks do next."""


class _Terminated(BaseException):
    """`mlx.launch` ends every rank with SIGTERM when one has failed."""


def exchange_json(ranks: Ranks, value: Any = None) -> list[Any]:
    """The value of each rank."""
    data = mx.array(np.frombuffer(json.dumps(value).encode(), np.uint8))
    return [json.loads(bytes(part["json"])) for part in ranks.exchange({"json": data})]


def identity(source: Source) -> dict[str, Any]:
    """What must be the same on every rank."""
    return {"model": source.digest, **versions()}


@dataclass
class _Leader:
    ranks: Ranks
    met: bool = False
    walking: bool = False
    """If so, the other ranks are not waiting for an order."""


_leader: ContextVar[_Leader | None] = ContextVar("leader", default=None)


def is_shared() -> bool:
    return _leader.get() is not None


def meet(source: Source) -> None:
    """Have the other ranks open the model, and stop if one cannot, or has another model or version."""
    if (leader := _leader.get()) is None or leader.met:
        return
    model = {"model": source.given, "revision": source.location.revision}
    exchange_json(leader.ranks, {"task": "open", **model, "text_only": source.text_only})
    leader.walking = True
    own, *others = exchange_json(leader.ranks, identity(source))
    leader.walking = False
    for rank, theirs in enumerate(others, 1):
        if isinstance(theirs, str):
            raise MlxqError(f"Rank {rank} cannot take part: {theirs}")
        if odd := [key for key in own if theirs.get(key) != own[key]]:
            raise MlxqError(f"Rank {rank} has another {odd[0]} than rank 0. Give every machine the same.")
    leader.met = True


@contextmanager
def together(source: Source, order: Mapping[str, Any], budget: Budget, folder: Path) -> Iterator[Resources]:
    """The resources for one walk, in which any other ranks carry out `order`."""
    if (leader := _leader.get()) is None:
        yield Resources(budget, folder)
        return
    if leader.walking:
        raise MlxqError("The ranks are out of step, since an earlier walk failed. Run this again to go on.")
    meet(source)
    exchange_json(leader.ranks, {**order, "budget": budget.limit})
    leader.walking = True
    yield Resources(budget, folder, leader.ranks)
    leader.walking = False


@contextmanager
def leading(ranks: Ranks) -> Iterator[None]:
    """On rank 0: within this, walks are shared. At its end the other ranks learn how the job went."""
    token, failed = _leader.set(leader := _Leader(ranks)), False
    try:
        yield
    except Exception:
        failed = True
        raise
    except BaseException:
        leader.walking = True  # an order that was cut short leaves the ranks out of step
        raise
    finally:
        _leader.reset(token)
        if not leader.walking:
            with suppress(RuntimeError):  # a rank that is lost by now has done its share
                exchange_json(ranks, {"task": "fail" if failed else "end"})


def _terminate(*_: Any) -> None:
    raise _Terminated


@contextmanager
def rank_faults(ranks: Ranks) -> Iterator[None]:
    """Turn the loss of another rank into one message."""
    on_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, _terminate) if on_main else None
    try:
        try:
            yield
        finally:
            if on_main:
                signal.signal(signal.SIGTERM, before)
    except (_Terminated, RuntimeError) as error:
        words = ("[ring]", "[jaccl]", "nccl", "mpi")
        if isinstance(error, RuntimeError) and not any(word in str(error).lower() for word in words):
            raise
        raise MlxqError(
            f"Rank {ranks.rank} of {ranks.size} stops, since another rank has ended or cannot be reached. "
            "Finished blocks are kept: run this again, on any number of ranks, to go on."
        ) from None

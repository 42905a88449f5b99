"""A job under `mlx.launch`. Rank 0 runs it, and has the other ranks join each walk through the model.

So only rank 0 reads text, recipes and saved work, and only it writes. The others need just the model, and
follow its orders: JSON objects whose `task` says what to do next.
"""

import json
import pkgutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.disk import scratch_folder
from mlxq.environment import versions
from mlxq.errors import MlxqError
from mlxq.progress import log
from mlxq.source.checkpoint import Source
from mlxq.walk.budget import Budget, Resources
from mlxq.walk.ranks import Ranks, launched_group


class _Terminated(BaseException):
    """`mlx.launch` ends every rank with SIGTERM when one has failed."""


def exchange_json(ranks: Ranks, value: Any = None) -> list[Any]:
    """The value of each rank."""
    data = mx.array(np.frombuffer(json.dumps(value).encode(), np.uint8))
    return [json.loads(bytes(part["json"])) for part in ranks.exchange({"json": data})]


def identity(source: Source) -> dict[str, Any]:
    """The model and library versions, which must be the same on every rank."""
    return {"model": source.digest, **versions()}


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


@dataclass
class Cluster:
    """The ranks of a job. With the default there is one."""

    ranks: Ranks = field(default_factory=Ranks)
    _met: bool = False
    _busy: bool = False
    """Whether the other ranks are at work, and so not waiting for an order."""

    def meet(self, source: Source) -> None:
        """Have the other ranks open the model, and stop if one cannot, or has another model or version."""
        if self.ranks.size == 1 or self._met:
            return
        model = {"model": source.given, "revision": source.location.revision, "text_only": source.text_only}
        exchange_json(self.ranks, {"task": "open", **model})
        self._busy = True
        own, *others = exchange_json(self.ranks, identity(source))
        self._busy = False
        for rank, theirs in enumerate(others, 1):
            if isinstance(theirs, str):
                raise MlxqError(f"Rank {rank} cannot take part: {theirs}")
            if odd := [key for key in own if theirs.get(key) != own[key]]:
                raise MlxqError(f"Rank {rank} has another {odd[0]} than rank 0. Give every machine the same.")
        self._met = True

    @contextmanager
    def share(
        self, source: Source, resources: Resources, follow: Callable[..., None], **arguments: Any
    ) -> Iterator[Resources]:
        """The resources for one walk, while other ranks call `follow(source, resources, **arguments)`."""
        if self.ranks.size > 1:
            if self._busy:
                raise MlxqError(
                    "The ranks are out of step, since an earlier walk failed. Run this again to go on."
                )
            self.meet(source)
            order = {"task": f"{follow.__module__}:{follow.__name__}", "budget": resources.budget.limit}
            exchange_json(self.ranks, order | {"arguments": arguments})
        self._busy = True
        yield replace(resources, ranks=self.ranks)
        self._busy = False

    @contextmanager
    def _leading(self) -> Iterator[None]:
        """Rank 0's part of a job. On exit it tells the other ranks whether the job succeeded."""
        outcome = "end"
        try:
            yield
        except Exception:
            outcome = "fail"
            raise
        except BaseException:
            self._busy = True  # an order that was cut short leaves the ranks out of step
            raise
        finally:
            if not self._busy:
                with suppress(RuntimeError):  # a rank that is lost by now has done its share
                    exchange_json(self.ranks, {"task": outcome})


def _open(ranks: Ranks, order: dict[str, Any], trust_remote_code: bool) -> Source | None:
    try:
        source = Source(order["model"], order["revision"], trust_remote_code, order["text_only"])
        found = identity(source)
    except MlxqError as error:
        exchange_json(ranks, str(error))
        return None
    exchange_json(ranks, found)
    source.load()  # downloads the weights, while rank 0 is busy with its own
    return source


def _follow(ranks: Ranks, trust_remote_code: bool) -> None:
    source = None
    while (order := exchange_json(ranks)[0])["task"] != "end":
        if order["task"] == "fail":
            raise MlxqError(f"Rank {ranks.rank} stops, since the job has failed on rank 0, which says why.")
        if order["task"] == "open":
            source = _open(ranks, order, trust_remote_code)
            continue
        follow = pkgutil.resolve_name(f"mlxq.{order['task'].removeprefix('mlxq.')}")
        with scratch_folder() as folder:
            budget = Budget(min(order["budget"], Budget.default().limit))
            follow(source, Resources(budget, folder, ranks), **order["arguments"])


@contextmanager
def launched_cluster(trust_remote_code: bool) -> Iterator[Cluster]:
    """The ranks of `mlx.launch`, if any. All but rank 0 do their share first, and then have nothing to do."""
    cluster = Cluster(ranks := Ranks(launched_group()))
    with ExitStack() as stack:
        if ranks.size > 1:
            stack.enter_context(rank_faults(ranks))
        if ranks.rank:
            log.addFilter(mute := lambda _: False)  # rank 0 gives the same notices
            stack.callback(log.removeFilter, mute)
            _follow(ranks, trust_remote_code)
        elif ranks.size > 1:
            stack.enter_context(cluster._leading())
        yield cluster

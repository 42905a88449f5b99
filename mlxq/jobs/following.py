"""What the ranks after the first do under `mlx.launch`."""

import logging
from collections import deque
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar, cast

import mlx.core as mx

from mlxq.checkpoint.scratch import scratch_folder
from mlxq.checkpoint.source import Source
from mlxq.distil.stages import Setup, distil
from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.jobs.launch import Order, exchange_json, identity, leading, rank_faults
from mlxq.jobs.longrun import long_run
from mlxq.jobs.rounding import calibration_steps
from mlxq.jobs.sensitivity import harms_on
from mlxq.progress import log, silent
from mlxq.runtime.sharding import launched_group
from mlxq.walk.budget import Budget
from mlxq.walk.language import subject_of
from mlxq.walk.ranks import Ranks
from mlxq.walk.resources import Resources
from mlxq.walk.schedule import schedule

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _open(ranks: Ranks, order: Order, trust_remote_code: bool) -> Source | None:
    try:
        source = Source(order["model"], order["revision"], trust_remote_code, order["text_only"])
        found = identity(source)
    except MlxqError as error:
        exchange_json(ranks, str(error))
        return None
    exchange_json(ranks, found)
    source.load()  # downloads the weights, while rank 0 is busy with its own
    return source


def _join(ranks: Ranks, order: Order, source: Source) -> None:
    walk, windows = schedule(subject_of(source)), mx.array(order.get("windows", []))
    with scratch_folder() as folder:
        resources = Resources(Budget(min(order["budget"], Budget.default().limit)), folder, ranks)
        if order["task"] == "search":
            harms_on(source, walk, windows, order["calibrated"], resources, silent)
        elif order["task"] == "distil":
            distil(walk, Setup.from_json(order["setup"]), {}, resources, silent)
        else:
            grids = {path: Grid(**grid) for path, grid in order["grids"].items()}
            deque(calibration_steps(source, walk, windows, grids, {}, order["tuned"], resources, silent), 0)


def _follow(ranks: Ranks, trust_remote_code: bool) -> None:
    source = None

    def mute(_: logging.LogRecord) -> bool:  # rank 0 gives the same notices
        return False

    log.addFilter(mute)
    try:
        while (order := exchange_json(ranks)[0])["task"] != "end":
            if order["task"] == "fail":
                raise MlxqError(
                    f"Rank {ranks.rank} stops, since the job has failed on rank 0, which says why."
                )
            if order["task"] == "open":
                source = _open(ranks, order, trust_remote_code)
            else:
                _join(ranks, order, cast(Source, source))
    finally:
        log.removeFilter(mute)


def shared_run(job: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make `job` a `long_run` that ranks can share. On all but rank 0 it returns None."""

    @wraps(job)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with long_run():
            if (group := launched_group()) is None:
                return job(*args, **kwargs)
            with rank_faults(ranks := Ranks(group)):
                if ranks.rank:
                    _follow(ranks, bool(kwargs.get("trust_remote_code")))
                    return cast(Result, None)
                with leading(ranks):
                    return job(*args, **kwargs)

    return run

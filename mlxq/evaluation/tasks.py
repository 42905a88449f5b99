"""Scores on the tasks of lm-evaluation-harness, through the extra `tasks`."""

import difflib
import math
import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict
from unittest.mock import patch

import numpy as np

from mlxq.errors import MlxqError
from mlxq.progress import notice
from mlxq.textfile import read_text
from mlxq.wording import argument, summary

if TYPE_CHECKING:
    from mlxq.evaluation.harness import Complete, Score

_FILE_BYTES = 1 << 20
_RESAMPLES = 1000
"""For the standard error of a metric that is not a mean."""


class TaskScore(TypedDict):
    task: str
    metric: str
    """With its filter, if the task has one: `exact_match,strict-match`."""
    shots: int | None
    """None for a group whose tasks differ in it."""
    chat_template: bool
    questions: int
    score: float | None
    """None if the harness gives no finite number."""
    stderr: float | None
    source_score: float | None
    source_stderr: float | None


Scores = dict[tuple[str, str], dict[str, Any]]
"""One model's part of each `TaskScore`, by task and metric."""


@dataclass(frozen=True)
class TaskOptions:
    """How the questions are asked. The fields have lm-evaluation-harness's names."""

    limit: int | None = None
    num_fewshot: int | None = None
    apply_chat_template: bool = False
    include_path: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name, value, least in (("limit", self.limit, 1), ("num_fewshot", self.num_fewshot, 0)):
            if value is not None and value < least:
                raise MlxqError(f"{argument(name)} cannot be {value}. Give {least} or more.")


@contextmanager
def _seeded() -> Iterator[None]:
    """The harness's own seeds, so that every model gets the questions that its command line would put."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(1234)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def _running_harness(failure: str, remedy: str) -> Iterator[None]:
    """Keep the harness from printing and from forking, and turn its errors into one message."""
    try:
        with (
            _seeded(),
            redirect_stdout(sys.stderr),
            patch("lm_eval.api.task.tqdm", lambda items, **_: items),
            patch.dict(os.environ, DISABLE_MULTIPROC="1"),
        ):
            yield
    except (MlxqError, MemoryError, RuntimeError):
        raise
    except Exception as error:  # a task is templates, data and code, which may raise anything
        raise MlxqError(f"{failure} ({type(error).__name__}: {summary(error)}). {remedy}") from error


def _load(names: Sequence[str], include_path: Path | None) -> dict[str, Any]:
    """The tasks and groups that `names` stand for, with their data."""
    from lm_eval.tasks import TaskManager

    if include_path and not include_path.is_dir():
        raise MlxqError(f"There is no folder {include_path}. Check {argument('include_path')}.")
    files = {n: Path(n).expanduser() for n in names if n.lower().endswith((".yaml", ".yml"))}
    may_be_groups = [name for name, file in files.items() if "group" in read_text(file, _FILE_BYTES)]
    manager = TaskManager(include_path=include_path, include_defaults=False)
    # Indexing the harness's 14,000 tasks takes seconds, so it is done only if one of them may be meant.
    if may_be_groups or set(names) - set(files) - set(manager.all_subtasks):
        manager = TaskManager(include_path=include_path)
    chosen: list[str] = []
    for name in names:
        if not (found := [name] if name in files else manager.match_tasks([name])):
            close = difflib.get_close_matches(name, manager.all_tasks)
            raise MlxqError(
                f"lm-evaluation-harness has no task {name!r}. "
                + (f"Did you mean {' or '.join(close)}? " if close else "")
                + f"For one of your own, give its .yaml file, or its folder as {argument('include_path')}."
            )
        chosen += found
    remedy = "Check the task's file, and that its data can be reached from the current folder."
    with _running_harness(f"Cannot load {', '.join(names)}", remedy):
        return dict(manager.load(list(dict.fromkeys(chosen))))


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def _scores(results: Mapping[str, Any]) -> Scores:
    """The scores by task. A group that has scores of its own replaces its members."""
    members = results["group_subtasks"]

    def within(name: str) -> set[str]:
        return {inner for member in members.get(name, ()) for inner in (member, *within(member))}

    hidden = {member for group in results.get("groups", ()) for member in within(group)}
    return {
        (task, key.removesuffix(",none")): {
            "shots": results["n-shot"].get(task),
            "questions": figures["sample_len"],
            "score": _number(value),
            "stderr": _number(figures.get(key.replace(",", "_stderr,", 1))),
        }
        for task, figures in results["results"].items()
        if task not in hidden
        for key, value in figures.items()
        if "," in key and "_stderr," not in key
    }


class Tasks:
    """Tasks with their data, tried on a stand-in for a model, so that a faulty one stops before slow work.

    `names` are the harness's names, patterns of them, or task files. `length` is the most tokens that a model
    reads at once.
    """

    def __init__(self, names: Sequence[str], options: TaskOptions, tokenizer: Any, length: int) -> None:
        if not find_spec("lm_eval"):
            raise MlxqError(f'{argument("tasks")} needs lm-evaluation-harness: pip install "mlxq[tasks]".')
        if options.apply_chat_template and not tokenizer.has_chat_template:
            raise MlxqError(
                f"The source has no chat template. Leave out {argument('apply_chat_template', True)}."
            )
        self._names, self._asking, self._tokenizer, self._length = names, options, tokenizer, length
        self._loaded = _load(names, Path(folder).expanduser() if (folder := options.include_path) else None)
        for name, task in self._loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
                needs = "reads images or sound" if task.MULTIMODAL else "runs the code that a model writes"
                raise MlxqError(f"The task {name} {needs}, which mlxq does not do. Leave it out.")
            own = task.get_config("num_fewshot")
            if own == 0 and options.num_fewshot:
                notice(f"{name} is made for no examples, so {argument('num_fewshot')} does not apply to it.")
            shots = own if options.num_fewshot is None or own == 0 else options.num_fewshot
            task.set_config("num_fewshot", shots or 0)
        self._run(lambda pairs: [(-1.0, False)] * len(pairs), lambda prompts: ["a"] * len(prompts), 2, 0)

    @property
    def written(self) -> list[str]:
        """The tasks in which the model writes its answers, and so has to be in memory whole."""
        return [name for name, task in self._loaded["tasks"].items() if task.OUTPUT_TYPE == "generate_until"]

    def _run(self, score: "Score", complete: "Complete", limit: int | None, resamples: int) -> Any:
        from lm_eval.evaluator import evaluate

        from mlxq.evaluation.harness import Harness

        with _running_harness(f"Cannot run {', '.join(self._names)}", "Check the task's fields and data."):
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(1234)
            return evaluate(
                lm=Harness(self._tokenizer, self._length, score, complete),
                task_dict=self._loaded,
                limit=limit,
                bootstrap_iters=resamples,
                log_samples=False,
                apply_chat_template=self._asking.apply_chat_template,
                fewshot_as_multiturn=self._asking.apply_chat_template,
            )

    def run(self, score: "Score", complete: "Complete") -> Scores:
        """One model's scores."""
        return _scores(self._run(score, complete, self._asking.limit, _RESAMPLES))

    def beside(self, source: Scores, other: Scores) -> list[TaskScore]:
        return [
            TaskScore(
                task=task,
                metric=metric,
                chat_template=self._asking.apply_chat_template,
                **other[task, metric],  # type: ignore[typeddict-item]
                source_score=theirs["score"],
                source_stderr=theirs["stderr"],
            )
            for (task, metric), theirs in source.items()
        ]

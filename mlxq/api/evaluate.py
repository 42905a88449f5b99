"""How close quantized folders are to their source."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

from mlx.utils import tree_flatten

from mlxq.arguments import Files, PathLike, as_list
from mlxq.corpus.evaluation import text_name
from mlxq.errors import MlxqError
from mlxq.evaluation.completion import complete
from mlxq.evaluation.folders import evaluation_windows, open_folder, save_evaluation
from mlxq.evaluation.origin import require_origin
from mlxq.evaluation.predictions import Predictor, weight_bytes
from mlxq.evaluation.quality import plainly_rounded
from mlxq.evaluation.scoring import Figures, divergences, log_likelihoods
from mlxq.evaluation.tasks import Scores, TaskOptions, Tasks, TaskScore
from mlxq.output.card.file import EVALUATION, check_card
from mlxq.output.card.plot import check_plot_file, plot_evaluations
from mlxq.output.report import REPORT, read_report
from mlxq.pipeline.guards import long_run
from mlxq.progress import Progress, notice, silent
from mlxq.source.checkpoint import Source
from mlxq.source.opening import LazyModel
from mlxq.walk.budget import parse_memory
from mlxq.wording import Summarized, argument, size_text

_PLAIN = "Plain rounding for"

_TASK_TOKENS = 8192
"""The most that a model reads at once in a task, unless `context` is more."""


class Evaluation(Figures):
    folder: str
    bytes: int
    bits_per_weight: float
    text: str
    tasks: list[TaskScore]


def _recorded_source(folders: list[Path]) -> tuple[str, str | None]:
    found = {
        (s["repo"], s["revision"])
        for s in (read_report(f)["source"] for f in folders if (f / REPORT).exists())
    }
    if len(found) != 1 or not (repo := next(iter(found))[0]):
        raise MlxqError(
            f"{', '.join(map(str, folders))}: no one Hub source is on record. "
            f"Name it with {argument('source')}."
        )
    return repo, found.pop()[1]


def _check_saving(folder: Path) -> None:
    if not os.access(folder, os.W_OK):
        raise MlxqError(f"{folder} is read-only. Make it writable, or leave out {argument('save', True)}.")
    if (folder / REPORT).exists():
        check_card(folder)
    else:
        notice(f"mlxq did not write the card of {folder}, so its figures go to {EVALUATION} alone.")


def _task_scores(
    tasks: Tasks, predictor: Predictor, tokenizer: Any, name: str, lazy: LazyModel, progress: Progress
) -> Scores:
    return tasks.run(
        lambda pairs: log_likelihoods(predictor, lazy, pairs, lambda s: progress(f"Asking {name}", s, 1)),
        lambda prompts: complete(
            lazy.load(), tokenizer, prompts, lambda s: progress(f"Writing with {name}", s, 1)
        ),
    )


def _summarized(result: Mapping[str, Any]) -> Evaluation:
    tasks = f", {len(result['tasks'])} task scores" if result["tasks"] else ""
    figures = f"KL {result['kl']:.4f} ± {result['kl_stderr']:.4f}, top-1 {result['top1']:.1%}{tasks}"
    return cast(
        Evaluation, Summarized(result, f"{result['folder']}: {size_text(result['bytes'])}, {figures}")
    )


@long_run()
def evaluate(
    folders: Files = "mlx_model",
    source: PathLike | None = None,
    *,
    text: Files = (),
    windows: int = 8,
    context: int | None = None,
    tasks: Files = (),
    limit: int | None = None,
    num_fewshot: int | None = None,
    apply_chat_template: bool = False,
    include_path: PathLike | None = None,
    max_memory: int | str | None = None,
    save: bool = False,
    plot: PathLike | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> list[Evaluation]:
    """Score MLX folders against their source, in float32 and one block at a time.

    `source` defaults to the Hub model in the folders' reports, and `text` to a bundled one that calibration
    never sees. `windows` of 512 tokens are spread over it, or of `context` tokens, with KL by position.
    `tasks` are names or files of lm-evaluation-harness; `limit`, `num_fewshot`, `apply_chat_template` and
    `include_path` mean what they do there. `save` puts the figures in each folder's card.

        mlxq.evaluate(["smol-4bit", "smol-3bit"], tasks="arc_easy", limit=200)[0]["kl"]
    """
    paths = [Path(folder).expanduser() for folder in as_list(folders)]
    if not paths or windows < 1:
        raise MlxqError("There is nothing to evaluate. Give at least one folder and one window.")
    if plot is not None:
        check_plot_file(plot := Path(plot).expanduser())
    names = [name.strip() for given in as_list(tasks) for name in os.fspath(given).split(",") if name.strip()]
    options = TaskOptions(limit, num_fewshot, apply_chat_template, include_path)
    if not names and (
        unused := [name for name, value in vars(options).items() if value is not None and value is not False]
    ):
        raise MlxqError(f"{argument(unused[0])} is for tasks. Name some with {argument('tasks')}.")
    opened = {str(path): open_folder(path, trust_remote_code) for path in paths}
    for path in paths if save else ():
        _check_saving(path)
    if source is None:
        source, recorded = _recorded_source(paths)
        revision = revision or recorded
    original = Source(source, revision, trust_remote_code)
    model = original.load(shapes_only=True)
    for path in paths:
        require_origin(original, path, opened[str(path)].lazy.load())
    weights = sum(array.size for _, array in tree_flatten(model.parameters()))
    tokens = evaluation_windows(original, text, windows, context)
    predictor = Predictor(model, parse_memory(max_memory))
    models = {path: folder.lazy for path, folder in opened.items()}
    compared = [path for path in paths if save and (path / REPORT).exists()]
    models |= {f"{_PLAIN} {path}": plainly_rounded(original, read_report(path)) for path in compared}
    if names:
        tokenizer = original.tokenizer
        length = max(context or 0, min(_TASK_TOKENS, original.context or _TASK_TOKENS))
        chosen = Tasks(names, options, tokenizer, length)
        if chosen.written and weight_bytes(model) > predictor.budget.limit:
            raise MlxqError(
                f"In {chosen.written[0]} the model writes, so all {size_text(weight_bytes(model))} of the "
                f"source must be in memory, and the budget is {size_text(predictor.budget.limit)}. "
                f"Leave that task out, or give a larger {argument('max_memory')}."
            )

    figures = divergences(predictor, LazyModel.of(original), models, tokens, context is not None, progress)
    if names:
        scores_of = partial(_task_scores, chosen, predictor, tokenizer, progress=progress)
        reference = scores_of("the source", LazyModel.of(original))
    results = []
    for path in paths:
        folder, name = opened[str(path)], path.resolve().name
        sizes = {"folder": name, "bytes": folder.nbytes, "bits_per_weight": 8 * folder.nbytes / weights}
        scores = chosen.beside(reference, scores_of(name, folder.lazy)) if names else []
        results.append(
            _summarized({**sizes, "text": text_name(as_list(text)), **figures[str(path)], "tasks": scores})
        )
        if save:
            plain = {"plain_kl": figures[f"{_PLAIN} {path}"]["kl"]} if path in compared else {}
            save_evaluation(path, {**results[-1], **plain})
    if plot is not None:
        plot_evaluations(results, plot)
    return results

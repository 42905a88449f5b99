"""How close quantized folders are to their source."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from mlx.utils import tree_flatten

from mlxq.checkpoint.opening import LazyModel, open_model
from mlxq.checkpoint.report import REPORT, read_report
from mlxq.checkpoint.source import Source, is_export
from mlxq.checkpoint.tensors import read_json
from mlxq.checkpoint.workspace import write_atomically
from mlxq.corpus.evaluation import held_out_windows, text_name
from mlxq.corpus.tokens import window_length
from mlxq.errors import MlxqError
from mlxq.jobs.inputs import Files, PathLike, as_list, parse_memory
from mlxq.jobs.longrun import long_run
from mlxq.jobs.origin import require_origin
from mlxq.jobs.quality import plainly_rounded
from mlxq.measure.completion import complete
from mlxq.measure.outputs import Reader, weight_bytes
from mlxq.measure.scoring import Figures, divergences, log_likelihoods
from mlxq.measure.tasks import Asking, Scores, Tasks, TaskScore
from mlxq.presentation.card import EVALUATION, check_card, write_card
from mlxq.presentation.plot import check_plot_file, plot_evaluations
from mlxq.progress import Progress, notice, silent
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


@dataclass(frozen=True)
class Folder:
    lazy: LazyModel
    nbytes: int
    """Of its weights."""


def open_folder(folder: Path, trust_remote_code: bool) -> Folder:
    if not folder.is_dir():
        raise MlxqError(f"There is no folder {folder}. Give a model folder; download a Hub model first.")
    lazy, config = open_model(folder, None, trust_remote_code).lazy, read_json(folder / "config.json")
    if not is_export(folder) and ("quantization" in config or "quantization_config" not in config):
        return Folder(lazy, weight_bytes(lazy.load()))
    files = [path for path in folder.iterdir() if path.suffix in (".safetensors", ".quant", ".bin")]
    return Folder(lazy, sum(path.stat().st_size for path in files))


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


def evaluation_windows(
    original: Source, text: Files = (), windows: int = 8, context: int | None = None
) -> list[list[int]]:
    """The tokens that `compare` scores. This takes seconds, and runs no model."""
    limit = original.context
    if context is not None and not 2 <= context <= (limit or context):
        most = f"2 to {limit:,}, the most that {original.location.name} reads" if limit else "2 or more"
        raise MlxqError(f"{argument('context')} cannot be {context}. Give {most}.")
    length = context or window_length(original.config)
    return held_out_windows(as_list(text), original.tokenizer, windows, length, whole=context is not None)


def compare(
    original: Source,
    models: Mapping[str, LazyModel],
    *,
    text: Files = (),
    windows: int = 8,
    context: int | None = None,
    max_memory: int | str | None = None,
    progress: Progress = silent,
) -> dict[str, dict[str, Any]]:
    """The `Figures` and the `text` of each model, from one pass of the source."""
    tokens = evaluation_windows(original, text, windows, context)
    reader = Reader(original.load(shapes_only=True), parse_memory(max_memory))
    found = divergences(reader, LazyModel.of(original), models, tokens, context is not None, progress)
    return {name: {"text": text_name(as_list(text)), **figures} for name, figures in found.items()}


def _task_scores(
    tasks: Tasks, reader: Reader, tokenizer: Any, name: str, lazy: LazyModel, progress: Progress
) -> Scores:
    return tasks.run(
        lambda pairs: log_likelihoods(reader, lazy, pairs, lambda s: progress(f"Asking {name}", s, 1)),
        lambda prompts: complete(
            lazy.load(), tokenizer, prompts, lambda s: progress(f"Writing with {name}", s, 1)
        ),
    )


def save_evaluation(folder: Path, result: Mapping[str, Any]) -> None:
    """Write `result` into the folder and its card. The scores of other tasks and a longer context stay."""
    saved = dict(result)
    try:
        before = read_json(folder / EVALUATION) if (folder / EVALUATION).exists() else {}
        again = {score["task"] for score in result.get("tasks", ())}
        earlier = [score for score in before.get("tasks", ()) if score["task"] not in again]
        longest = before.get("longest") or before
        reach = result["context"] if result.get("kl_by_position") else 0
        if longest.get("kl_by_position") and longest["context"] > reach:
            saved["longest"] = {key: longest[key] for key in ("context", "tokens", "text", "kl_by_position")}
        saved["tasks"] = [*earlier, *result.get("tasks", ())]
    except (MlxqError, LookupError, TypeError, AttributeError):
        notice(f"{folder / EVALUATION} is damaged, so the new figures replace all of it.")
    write_atomically(folder / EVALUATION, (json.dumps(saved, indent=1) + "\n").encode())
    if (folder / REPORT).exists():
        write_card(folder)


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
    asking = Asking(limit, num_fewshot, apply_chat_template, include_path)
    if not names and (
        unused := [name for name, value in vars(asking).items() if value is not None and value is not False]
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
    reader = Reader(model, parse_memory(max_memory))
    models = {path: folder.lazy for path, folder in opened.items()}
    compared = [path for path in paths if save and (path / REPORT).exists()]
    models |= {f"{_PLAIN} {path}": plainly_rounded(original, read_report(path)) for path in compared}
    if names:
        tokenizer = original.tokenizer
        length = max(context or 0, min(_TASK_TOKENS, original.context or _TASK_TOKENS))
        chosen = Tasks(names, asking, tokenizer, length)
        if chosen.written and weight_bytes(model) > reader.budget.limit:
            raise MlxqError(
                f"In {chosen.written[0]} the model writes, so all {size_text(weight_bytes(model))} of the "
                f"source must be in memory, and the budget is {size_text(reader.budget.limit)}. "
                f"Leave that task out, or give a larger {argument('max_memory')}."
            )

    figures = divergences(reader, LazyModel.of(original), models, tokens, context is not None, progress)
    if names:
        scores_of = partial(_task_scores, chosen, reader, tokenizer, progress=progress)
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

"""Folders as models to score, and their saved scores."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxq.arguments import Files, as_list
from mlxq.corpus.evaluation import held_out_windows, text_name
from mlxq.disk import write_atomically
from mlxq.errors import MlxqError
from mlxq.evaluation.predictions import Predictor, weight_bytes
from mlxq.evaluation.scoring import divergences
from mlxq.output.card.file import EVALUATION, write_card
from mlxq.output.report import REPORT
from mlxq.progress import Progress, notice, silent
from mlxq.source.checkpoint import Source, is_export
from mlxq.source.facts import window_length
from mlxq.source.opening import LazyModel, open_model
from mlxq.source.tensors import read_json
from mlxq.walk.budget import parse_memory
from mlxq.wording import argument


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
    predictor = Predictor(original.load(shapes_only=True), parse_memory(max_memory))
    found = divergences(predictor, LazyModel.of(original), models, tokens, context is not None, progress)
    return {name: {"text": text_name(as_list(text)), **figures} for name, figures in found.items()}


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

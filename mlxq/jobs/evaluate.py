"""How close quantized folders are to their source."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypedDict

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxq.calibration import walk
from mlxq.calibration.experts import indices_of
from mlxq.calibration.lockstep import Call, Site, intercepted
from mlxq.checkpoint.architecture import blocks_of, load_stock, load_tokenizer
from mlxq.checkpoint.report import REPORT, read_report
from mlxq.checkpoint.source import Source, is_export
from mlxq.checkpoint.tensors import read_json
from mlxq.checkpoint.workspace import write_file
from mlxq.corpus import tokens
from mlxq.device.kernels import batch_kernels, probabilities
from mlxq.errors import MlxqError
from mlxq.jobs.inputs import PathLike, as_list
from mlxq.presentation.card import EVALUATION, write_card
from mlxq.progress import Progress, notice, silent


class Evaluation(TypedDict):
    folder: str
    bytes: int
    bits_per_weight: float
    tokens: int
    text: str
    kl: float
    """The mean of KL(source || quantized), in nats a token."""
    kl_stderr: float
    kl_p99: float
    top1: float
    perplexity: float
    source_perplexity: float
    router_agreement: float | None
    """The share of the source's choices of expert that the folder also makes."""


@dataclass(frozen=True)
class _Run:
    logits: list[mx.array]
    """Lazy, one [1, length, vocabulary] a window."""
    routes: dict[str, list[np.ndarray]]


def _windows(files: Sequence[Path], tokenizer: Any, wanted: int, length: int) -> list[mx.array]:
    """Whole windows spread evenly over each file, or what there is of a short one."""
    windows = []
    for file in files:
        ids = tokenizer.encode("\n\n".join(tokens.render(d, tokenizer) for d in tokens.read_documents(file)))
        if len(ids) < 2:
            raise MlxqError(f"{file} has fewer than two tokens. Give a longer text.")
        whole, share = max(1, len(ids) // length), max(1, wanted // len(files))
        if whole < share:
            notice(f"{file.name} has only {len(ids):,} tokens, so the figures are less certain.")
        starts = np.linspace(0, whole - 1, min(whole, share)).astype(int) * length
        windows += [mx.array([ids[start : start + length]]) for start in starts]
    return windows


def _run(model: nn.Module, windows: list[mx.array], name: str, progress: Progress) -> _Run:
    routes: dict[str, list[np.ndarray]] = defaultdict(list)

    def note(path: str, call: Call) -> Any:
        routes[path].append(np.array(indices_of(call)))
        return call.run()

    def after_block() -> None:
        progress(f"Running {name}", next(done), len(blocks_of(model)))

    walk.widen(model)
    done, calls = count(1), walk.trace(model).calls
    with intercepted([Site(*item) for item in walk.expert_banks(model).items()], note):
        logits = walk.streamed_logits(model, windows, calls, after_block)
    return _Run(logits, routes)


def _agreement(source: _Run, other: _Run) -> float | None:
    shared = [
        (ours[..., None] == theirs[..., None, :]).any(-1).ravel()
        for path, chosen in source.routes.items()
        for ours, theirs in zip(chosen, other.routes[path], strict=True)
    ]
    return float(np.concatenate(shared).mean()) if shared else None


def _compare(source: _Run, others: list[_Run], windows: list[mx.array]) -> list[dict[str, Any]]:
    """Window by window, so that only one window's logits are ever held."""
    kl: list[list[np.ndarray]] = [[] for _ in others]
    same: list[list[np.ndarray]] = [[] for _ in others]
    surprise: list[list[np.ndarray]] = [[] for _ in range(len(others) + 1)]
    for window in windows:
        following = mx.arange(window.size - 1), window[0, 1:]
        p, log_p = probabilities(source.logits.pop(0)[0])
        surprise[-1].append(-np.asarray(log_p[following]))
        best = log_p.argmax(-1)
        for i, other in enumerate(others):
            _, log_q = probabilities(other.logits.pop(0)[0])
            kl[i].append(np.asarray((p * (log_p - log_q)).sum(-1)))
            same[i].append(np.asarray(log_q.argmax(-1) == best))
            surprise[i].append(-np.asarray(log_q[following]))
    perplexities = [float(np.exp(np.concatenate(part).mean(dtype=float))) for part in surprise]
    figures = []
    for i, other in enumerate(others):
        every = np.concatenate(kl[i])
        # Tokens of one window are not independent, so the error comes from the windows' means.
        means = np.array([part.mean() for part in kl[i]]) if len(windows) > 1 else every
        figures.append(
            {
                "kl": float(every.mean()),
                "kl_stderr": float(means.std(ddof=1) / len(means) ** 0.5),
                "kl_p99": float(np.quantile(every, 0.99)),
                "top1": float(np.concatenate(same[i]).mean()),
                "perplexity": perplexities[i],
                "source_perplexity": perplexities[-1],
                "router_agreement": _agreement(source, other),
            }
        )
    return figures


def _load(folder: Path, trust_remote_code: bool) -> tuple[nn.Module, int]:
    """The folder's lazy model, and the bytes of its weights."""
    if not folder.is_dir():
        raise MlxqError(f"There is no folder {folder}. Give a model folder; download a Hub model first.")
    config = read_json(folder / "config.json")
    if not is_export(folder) and ("quantization" in config or "quantization_config" not in config):
        model = load_stock(folder, trust_remote_code)
        return model, sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    files = [path for path in folder.iterdir() if path.suffix in (".safetensors", ".quant", ".bin")]
    return Source(folder, None, trust_remote_code).load(), sum(path.stat().st_size for path in files)


def _recorded_source(folders: list[Path]) -> tuple[str, str | None]:
    found = {
        (s["repo"], s["revision"])
        for s in (read_report(f)["source"] for f in folders if (f / REPORT).exists())
    }
    if len(found) != 1 or not (repo := next(iter(found))[0]):
        raise MlxqError(
            f"{', '.join(map(str, folders))}: no one Hub source is on record. Name it with --source."
        )
    return repo, found.pop()[1]


def evaluate(
    folders: PathLike | Sequence[PathLike] = "mlx_model",
    source: PathLike | None = None,
    *,
    text: PathLike | Sequence[PathLike] = (),
    windows: int = 8,
    save: bool = False,
    plot: PathLike | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> list[Evaluation]:
    """Score MLX folders against their source, in float32 and one block at a time.

    `source` defaults to the Hub model in the folders' reports, and `text` to a bundled one that calibration
    never sees. `windows` of 512 tokens are spread over it. `save` puts the figures in each folder's card.

        mlxq.evaluate(["smol-4bit", "smol-3bit"])[0]["kl"]
    """
    paths, files = ([Path(p).expanduser() for p in as_list(given)] for given in (folders, text))
    if not paths or windows < 1:
        raise MlxqError("There is nothing to evaluate. Give at least one folder and one window.")
    loaded = [_load(path, trust_remote_code) for path in paths]
    if source is None:
        source, recorded = _recorded_source(paths)
        revision = revision or recorded
    original = Source(source, revision, trust_remote_code)
    model, tokenizer = original.load(), load_tokenizer(original.folder, trust_remote_code)
    shapes = {name: array.shape[:-1] for name, array in tree_flatten(model.parameters())}
    size = sum(array.size for _, array in tree_flatten(model.parameters()))
    for path, (other, _) in zip(paths, loaded, strict=True):
        theirs = {name: array.shape[:-1] for name, array in tree_flatten(other.parameters())}
        if odd := [name for name, shape in shapes.items() if theirs.get(name) != shape]:
            raise MlxqError(f"{path} was not made from {source}: they differ in {odd[0]}. Check --source.")
    batches = _windows(
        files or [tokens.EVALUATION_FILE], tokenizer, windows, tokens.window_length(original.config)
    )
    names = [path.resolve().name for path in paths]
    reference = _run(model, batches, "the source", progress)
    runs = [_run(other, batches, name, progress) for name, (other, _) in zip(names, loaded, strict=True)]
    with batch_kernels():
        scores = _compare(reference, runs, batches)
    common = {
        "tokens": sum(b.size for b in batches),
        "text": ", ".join(file.name for file in files) or "bundled",
    }
    results: list[Any] = [
        {"folder": name, "bytes": nbytes, "bits_per_weight": 8 * nbytes / size} | common | score
        for name, (_, nbytes), score in zip(names, loaded, scores, strict=True)
    ]
    for path, result in zip(paths, results, strict=True):
        if save:
            write_file(path / EVALUATION, json.dumps(result, indent=1) + "\n")
            if (path / REPORT).exists():
                write_card(path)
    if plot is not None:
        from mlxq.presentation.plot import plot_evaluations  # matplotlib is slow to import

        plot_evaluations(results, Path(plot))
    return results

"""The quick measurement of quality with which `quantize` ends."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from mlxq.corpus.evaluation import held_out_windows
from mlxq.device import after_reads, on_cuda
from mlxq.device.kernels import evaluate_each
from mlxq.errors import MlxqError
from mlxq.evaluation.predictions import Predictor
from mlxq.evaluation.scoring import divergences
from mlxq.grid import Grid
from mlxq.output.report import QualityReport, Report
from mlxq.packing import Packed, concatenate
from mlxq.progress import Progress
from mlxq.solvers.plain import row_chunks
from mlxq.source.checkpoint import Source
from mlxq.source.facts import window_length
from mlxq.source.opening import LazyModel, open_model
from mlxq.source.survey import quantize_modules
from mlxq.walk.budget import Budget
from mlxq.wording import argument

_WINDOWS = 4
_SHORTEST, _LONGEST = 32, 256
_CALIBRATION_SHARE = 16
"""One token is scored for this many that were calibrated on, which keeps the check a small part of a job."""

UNUSABLE_KL = 1.5
"""Beyond this, the models that were tried repeat themselves or write nonsense."""


def _quantized(weight: mx.array, grid: Grid) -> Packed:
    mx.eval(chunks := row_chunks(weight, size=1 << 22))
    parts = evaluate_each(lambda rows: mx.quantize(rows, **grid.entry()), chunks)
    return concatenate([Packed(grid, *part) for part in parts]).map(
        lambda a: a.reshape(*weight.shape[:-1], -1)
    )


def plainly_rounded(source: Source, report: Report) -> LazyModel:
    """The source after `mx.quantize` on the grids of a report."""
    grids = {path: Grid(m["bits"], m["group_size"], m["mode"]) for path, m in report["modules"].items()}

    def load() -> nn.Module:
        model = source.load()
        with after_reads():
            quantize_modules(model, grids)
        return model

    def read(prefixes: Sequence[str]) -> Iterator[tuple[str, mx.array]]:
        for name, weight in source.read(prefixes):
            if grid := grids.get(path := name.removesuffix(".weight")):
                packed = _quantized(weight, grid)
                packed = packed.at_two_bits() if grid.bits == 1 and on_cuda() else packed
                yield from ((f"{path}.{part}", array) for part, array in packed.arrays().items())
            else:
                yield name, weight

    return LazyModel(load, read)


def _measure(
    source: Source,
    folder: Path,
    report: Report,
    budget: Budget,
    progress: Progress,
) -> QualityReport:
    """Score `folder` on a few windows of the held-out text, and plain rounding too if it was calibrated."""
    calibration_tokens = report["calibration"]["tokens"] if report["calibration"] else 0
    length = max(_SHORTEST, min(_LONGEST, calibration_tokens // _CALIBRATION_SHARE // _WINDOWS))
    length = min(length, window_length(source.config))
    windows = held_out_windows((), source.tokenizer, _WINDOWS, length, whole=False)
    models = {"The result": open_model(folder, None, source.trust_remote_code).lazy}
    if calibration_tokens:
        models["Plain rounding"] = plainly_rounded(source, report)
    predictor = Predictor(source.load(shapes_only=True), budget.limit)
    ours, *plain = divergences(predictor, LazyModel.of(source), models, windows, False, progress).values()
    return QualityReport(
        tokens=ours["tokens"],
        kl=_rounded(ours["kl"]),
        top1=_rounded(ours["top1"]),
        plain_kl=_rounded(plain[0]["kl"]) if plain else None,
    )


def _rounded(value: float) -> float:
    return round(max(0.0, float(f"{value:.3g}")), 5)


def _unusable(quality: QualityReport) -> str:
    remedy = "Give it more bits"
    if quality["plain_kl"] is None:
        remedy += f", or calibrate it with {argument('method', 'calibrated')}"
    return (
        f"This model is probably unusable: its KL from the source is {quality['kl']:.2f}, and it picks the "
        f"source's next token only {quality['top1']:.0%} of the time. {remedy}."
    )


def add_quality(report: Report, source: Source, folder: Path, budget: Budget, progress: Progress) -> None:
    """Put the quality of `folder` into its report, with a note if it is unusable or cannot be measured."""
    try:
        report["quality"] = _measure(source, folder, report, budget, progress)
    except MlxqError as error:
        report["notes"].append(
            f"The quality of the result was not measured. {str(error).replace(str(folder), 'It')}"
        )
    else:
        report["notes"] += [_unusable(report["quality"])] * (report["quality"]["kl"] > UNUSABLE_KL)

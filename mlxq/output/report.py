"""mlxq-report.json: how a folder was made. docs/output.md describes every field."""

from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from mlxq.errors import MlxqError
from mlxq.routing import Routing
from mlxq.source.tensors import read_json
from mlxq.wording import Summarized, command, size_text

REPORT = "mlxq-report.json"
RECIPE = "mlxq-recipe.json"
FORMAT_VERSION = 1


class ModuleReport(TypedDict):
    bits: int
    group_size: int
    mode: str
    shape: list[int]
    role: str | None
    bytes: int
    solver: str
    """`exact`, `carried`, `rtn`, `calibrated` or `tuned`."""
    lossless: bool
    error: float
    """The squared error of the weight over its squared norm."""
    output_error: NotRequired[float]
    """The calibration objective over plain rounding's: at most 1."""
    gain: NotRequired[float]
    """How much of the source's output the quantized module passes on: 1 is all."""


class SourceReport(TypedDict):
    name: str
    """The Hub id, or the last part of the folder's path."""
    repo: str | None
    revision: str | None
    digest: str
    private: NotRequired[bool | None]
    """Whether its Hub repo is private. None if the Hub could not be asked."""
    gated: NotRequired[str | None]
    licenses: NotRequired[list[str]]
    card: NotRequired[str]
    """A hash of the metadata that the card took over from the source's."""


class QualityReport(TypedDict):
    """The check at the end of `quantize`, on a few windows of the bundled held-out text."""

    tokens: int
    kl: float
    top1: float
    plain_kl: float | None
    """That of `mx.quantize` on the same grids, unless the folder itself is plainly rounded."""


class MacReport(TypedDict):
    """How the model runs with its experts on disk, on a Mac with `mac` GB."""

    mac: int
    resident_experts: float
    read_per_token: int


class MemoryReport(TypedDict):
    """What the model takes when it runs, in bytes."""

    context: int
    total: int
    mac: int | None
    """The GB of the smallest Mac whose GPU holds that."""
    on_disk: NotRequired[list[MacReport]]
    """For each smaller Mac that can run it."""


class DistillationReport(TypedDict):
    tokens: int
    written_tokens: int
    """Of `tokens`, those that the quantized model wrote."""
    steps: int
    rates: dict[str, float]
    held_out_tokens: int
    kl_before: float
    kl_after: float
    """On the held-out tokens, for the state that was kept."""
    best_tokens: int
    """The tokens that this state had seen. With 0, it is the calibrated start."""
    checks: list[list[float]]
    """The tokens trained on and the held-out KL, at each check."""
    diverged: bool
    tensors: list[str]
    """The unquantized tensors that changed."""


class Report(TypedDict):
    format_version: int
    source: SourceReport
    method: str
    calibration: dict[str, Any] | None
    """`text`, `tokens` and `sha256`, as in a recipe's `$calibration`."""
    versions: dict[str, str]
    inputs: str
    """A hash of everything that decides the folder's bytes."""
    parameters: int
    bytes: int
    bits_per_weight: float
    modules: dict[str, ModuleReport]
    kept: dict[str, dict[str, Any]]
    """`shape`, `role` and `bytes` of each quantizable module that stayed as it was."""
    fallbacks: dict[str, str]
    """By module path, why it did not get the method that was asked for."""
    notes: list[str]
    dropped: dict[str, str]
    """By source tensor, why the folder does not hold it."""
    files: dict[str, str]
    """SHA-256 of each file but the report, the card and saved evaluations."""
    parts: NotRequired[dict[str, int]]
    """The bytes of each of `vision`, `audio` and `mtp` that the folder holds."""
    text_only: NotRequired[bool]
    quality: NotRequired[QualityReport]
    memory: NotRequired[MemoryReport]
    routing: NotRequired[dict[str, Routing]]
    """By the path of each MoE layer, if calibration ran."""
    stock_faults: NotRequired[list[str]]
    """What stock mlx-lm gets wrong about the model, and mlxq does not."""
    distillation: NotRequired[DistillationReport]
    export: NotRequired[dict[str, Any]]
    """A GPTQ or AutoRound folder's `format`, for each of its `loaders` None or why it would fail, and in
    `tried` the versions of those that have been run on its architecture."""


def summarized(report: Report) -> Report:
    """The same report, which a notebook shows as one line."""
    size = f"{size_text(report['bytes'])}, {report['bits_per_weight']:.3f} bits a weight"
    return cast(
        Report, Summarized(report, f"Report of {report['source']['name']}: {size}, {report['method']}")
    )


def read_report(folder: Path) -> Report:
    if not (folder / REPORT).exists():
        raise MlxqError(
            f"{folder} has no {REPORT}, so {command('quantize')} did not write it. Check the path."
        )
    report = read_json(folder / REPORT)
    version = report.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise MlxqError(f"{folder / REPORT} has format version {version}. Upgrade mlxq to read it.")
    missing = sorted(Report.__required_keys__ - set(report))
    missing += [
        key for key in ("source", "modules", "files", "dropped") if not isinstance(report.get(key), dict)
    ]
    for path, module in () if missing else report["modules"].items():
        if not isinstance(module, dict) or ModuleReport.__required_keys__ - set(module):
            missing.append(f"the figures of {path}")
    if not missing and SourceReport.__required_keys__ - set(report["source"]):
        missing.append("the source's name")
    if missing:
        raise MlxqError(
            f"{folder / REPORT} is damaged: it lacks {missing[0]}. Quantize or download it again."
        )
    return cast(Report, report)

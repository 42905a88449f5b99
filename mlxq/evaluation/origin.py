"""Whether a folder was made from a given source."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.errors import MlxqError
from mlxq.evaluation.checks import stored_tensors
from mlxq.output.report import REPORT, Report, read_report
from mlxq.packing import take_packed
from mlxq.solvers.plain import relative_error
from mlxq.source.architecture import read_config
from mlxq.source.checkpoint import Source
from mlxq.source.facts import text_config
from mlxq.wording import argument

_TOLERANCE = 2e-3
"""Of a module's error, which the report holds to four digits."""


def _other_shape(source: Source, model: nn.Module) -> str | None:
    theirs = {name: array.shape[:-1] for name, array in tree_flatten(model.parameters())}
    ours = tree_flatten(source.load(shapes_only=True).parameters())
    return next((name for name, array in ours if theirs.get(name) != array.shape[:-1]), None)


def _other_setting(source: Source, folder: Path) -> str | None:
    ours, theirs = text_config(source.config), text_config(read_config(folder))
    numbers = (key for key, value in ours.items() if isinstance(value, float) or key == "rope_theta")
    return next((key for key in numbers if theirs.get(key, ours[key]) != ours[key]), None)


def _other_weight(source: Source, folder: Path, report: Report) -> str | None:
    """The first tensor that is not as far from the source's as the report says."""
    tensors, grids = stored_tensors(folder, source.trust_remote_code, text_only=True)
    trained = report["distillation"]["tensors"] if "distillation" in report else ()
    for name, weight in source.read_all(skip=trained):
        if (path := name.removesuffix(".weight")) in grids and path in report["modules"]:
            mx.eval((packed := take_packed(tensors, path, grids[path])).arrays())
            module = report["modules"][path]
            slack = _TOLERANCE * module["error"] + 1e-5 * module["lossless"]  # 16-bit dequantization
            if abs(relative_error(weight, packed) - module["error"]) > slack:
                return name
        elif name in tensors:
            mx.eval(stored := tensors.pop(name))
            if not mx.array_equal(stored, weight):
                return name
    return None


def require_origin(source: Source, folder: Path, model: nn.Module) -> None:
    """Stop unless `folder`, whose lazy model is `model`, is a quantized copy of `source`.

    A Hub commit and a local copy of it have different digests, so then the weights decide.
    """
    odd = _other_shape(source, model)
    if (
        not odd
        and (folder / REPORT).exists()
        and (report := read_report(folder))["source"]["digest"] != source.digest
    ):
        odd = _other_setting(source, folder) or _other_weight(source, folder, report)
    if odd:
        raise MlxqError(
            f"{folder} was not made from {source.location.name}: they differ in {odd}. "
            f"Check {argument('source')}."
        )

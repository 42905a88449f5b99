"""A GPTQ or AutoRound folder in the terms of an MLX one, so that the same checks serve both."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.output.report import REPORT, Report
from mlxq.progress import Progress
from mlxq.source.architecture import read_config
from mlxq.source.checkpoint import Source
from mlxq.source.readers.groups import module_setting
from mlxq.source.tensors import GPTQ_SETTINGS_FILES, read_json


def is_container(folder: Path) -> bool:
    """Whether a folder's config says that it is a GPTQ or AutoRound checkpoint."""
    try:
        block = read_config(folder).get("quantization_config")
    except MlxqError:
        return False
    return isinstance(block, dict) and str(block.get("quant_method")) in GPTQ_SETTINGS_FILES


def read_back(container: Source) -> tuple[dict[str, mx.array], dict[str, Grid]]:
    """The lazy tensors under MLX's names, with unrounded scales and biases, and the grids by path."""
    tensors, grids = container.weights(), {}
    for path, grid in container.stored_grids.items():
        if packed := container.stored(path, replace(grid, integer_zero=True)):
            tensors |= {f"{path}.{name}": array for name, array in packed.arrays().items()}
            grids[path] = packed.grid
    return tensors, grids


def container_findings(folder: Path, report: Report | None, trust_remote_code: bool) -> Iterator[str]:
    """Where the settings, the tensors and the report of such a folder disagree."""
    container = Source(folder, None, trust_remote_code)
    grids, settings = container.stored_grids, read_config(folder)["quantization_config"]
    for name, weight in container.contents.encoded.items():
        layer = name.removesuffix(".weight")
        if weight.grid and weight.grid.bits not in module_setting(settings, layer, "bits"):
            yield f"{layer} has {weight.grid.bits} bits, which config.json does not give it"
    if not report:
        return
    if read_json(folder / (name := GPTQ_SETTINGS_FILES[settings["quant_method"]])) != settings:
        yield f"config.json and {name} disagree"
    found = {path: (grid.bits, grid.group_size) for path, grid in grids.items()}
    stated = {path: (module["bits"], module["group_size"]) for path, module in report["modules"].items()}
    for path in sorted(path for path in found | stated if found.get(path) != stated.get(path)):
        yield f"the tensors and {REPORT} disagree on {path}"


def unreadable(folder: Path, paths: Collection[str], trust_remote_code: bool) -> list[str]:
    """Those of the modules whose codes the folder's headers do not lead to."""
    try:
        found = Source(folder, None, trust_remote_code, text_only=True).stored_grids
    except MlxqError:
        found = {}
    return [path for path in paths if path not in found]


def altered(
    folder: Path,
    solved: dict[str, mx.array],
    paths: Collection[str],
    trust_remote_code: bool,
    progress: Progress,
) -> str | None:
    """The first of the modules whose codes, scales or zeros in the folder are not those in `solved`."""
    found, _ = read_back(Source(folder, None, trust_remote_code, text_only=True))
    for done, path in enumerate(paths, 1):
        for name in (f"{path}.weight", f"{path}.scales", f"{path}.biases"):
            mx.eval(pair := [solved.pop(name), found.pop(name, mx.array([]))])
            if not mx.array_equal(*pair):
                return path
        progress("Reading back", done, len(paths))
    return None

"""Write a model in another tool's format."""

import os
from collections.abc import Sequence
from pathlib import Path

from mlxq.errors import MlxqError
from mlxq.jobs.export_manifest import FORMATS, export_manifest
from mlxq.jobs.longrun import long_run
from mlxq.progress import Progress, silent


@long_run()
def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    format: str,
    keep: Sequence[str] = (),
    revision: str | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> Path:
    """Write `model` into the folder `output` as `tq4_1s`, `tq3_1s` or `int8`, and return that folder.

    `model` is a folder, a Hub id or one safetensors file, of any architecture. Tensors whose names match
    a pattern in `keep` are not rounded.

        mlxq.export("HuggingFaceTB/SmolLM2-135M-Instruct", "smol-int8", format="int8")
    """
    if (layout := format.lower()) not in FORMATS:
        raise MlxqError(f"There is no export format {format!r}. Choose one of {', '.join(FORMATS)}.")
    output = Path(output).expanduser()
    export_manifest(
        model, output, layout, [keep] if isinstance(keep, str) else keep, revision, force, progress
    )
    return output

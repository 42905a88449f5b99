"""Write a model in another tool's format."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from mlxq.api.arguments import open_request
from mlxq.arguments import Files, PathLike, RecipeLike
from mlxq.errors import MlxqError
from mlxq.exporting.gptq_sink import gptq_job
from mlxq.exporting.manifest import FORMATS, export_manifest
from mlxq.exporting.writers.container import WRITERS
from mlxq.output.workspace import workspace
from mlxq.pipeline.guards import shared_run
from mlxq.pipeline.preflight import check_output
from mlxq.pipeline.run import finished, make
from mlxq.progress import Progress, silent
from mlxq.wording import argument

_FOR_A_RECIPE = (
    "recipe",
    "bits",
    "group_size",
    "vllm",
    "method",
    "calibration",
    "calibration_tokens",
    "max_memory",
)


def export(
    model: PathLike | None,
    output: PathLike,
    *,
    format: str,
    recipe: RecipeLike | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    vllm: bool = False,
    method: str | None = None,
    calibration: Files = (),
    calibration_tokens: int | None = None,
    max_memory: int | str | None = None,
    keep: Sequence[str] = (),
    revision: str | None = None,
    trust_remote_code: bool = False,
    force: bool = False,
    progress: Progress = silent,
) -> Path:
    """Write `model` into the folder `output` in another tool's format, and return that folder.

    `gptq` and `auto-round` take a recipe and the arguments of `quantize`, and go on after a stop as it
    does. `vllm` changes the recipe to what vLLM loads: symmetric grids, and one for the layers it joins.

    `tq4_1s`, `tq3_1s` and `int8` take a folder, a Hub id or one safetensors file, of any architecture, and
    round every tensor that no pattern in `keep` names.

        mlxq.export("HuggingFaceTB/SmolLM2-135M-Instruct", "smol-gptq", format="gptq", recipe="4bit")
    """
    with shared_run(trust_remote_code) as cluster:
        if cluster.ranks.rank:
            return cast(Path, None)
        format, output = format.lower(), Path(output).expanduser()
        if format in WRITERS:
            if keep:
                raise MlxqError(
                    f"{argument('keep')} is not for {format}. Give those modules 16 bits in the recipe."
                )
            request = open_request(locals(), cluster)
            check_output(output, request.source, force)
            job = gptq_job(request, format, vllm)
            with workspace(output) as space:
                if force or not finished(job, space):
                    make(job, space, force, progress)
            return output
        if format not in FORMATS:
            raise MlxqError(
                f"There is no export format {format!r}. Choose one of {', '.join([*WRITERS, *FORMATS])}."
            )
        if model is None:
            raise MlxqError("Name the model to export: a folder, a Hub id or a safetensors file.")
        if unused := [name for name, value in locals().items() if value and name in _FOR_A_RECIPE]:
            raise MlxqError(
                f"{format} rounds every tensor alike and without calibration, so it takes no "
                f"{argument(unused[0])}. Leave that out, or choose {' or '.join(WRITERS)}."
            )
        export_manifest(
            model, output, format, [keep] if isinstance(keep, str) else keep, revision, force, progress
        )
        return output

"""Write a model in another tool's format."""

from collections.abc import Sequence
from pathlib import Path

from mlxq.checkpoint.writers.container import WRITERS
from mlxq.errors import MlxqError
from mlxq.jobs.export_container import export_container
from mlxq.jobs.export_manifest import FORMATS, export_manifest
from mlxq.jobs.following import shared_run
from mlxq.jobs.inputs import Files, Options, PathLike, RecipeLike, choose_method, open_inputs, parse_memory
from mlxq.progress import Progress, silent
from mlxq.wording import argument


@shared_run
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
    layout, output = format.lower(), Path(output).expanduser()
    if layout in WRITERS:
        if keep:
            raise MlxqError(
                f"{argument('keep')} is not for {layout}. Give those modules 16 bits in the recipe instead."
            )
        source, rules = open_inputs(
            model, recipe, revision, trust_remote_code, bits=bits, group_size=group_size
        )
        options = Options(
            choose_method(method, rules), calibration, calibration_tokens, parse_memory(max_memory)
        )
        export_container(source, rules, output, layout, vllm, options, force, progress)
        return output
    if layout not in FORMATS:
        known = ", ".join([*WRITERS, *FORMATS])
        raise MlxqError(f"There is no export format {format!r}. Choose one of {known}.")
    if model is None:
        raise MlxqError("Name the model to export: a folder, a Hub id or a safetensors file.")
    grid = {"recipe": recipe, "bits": bits, "group_size": group_size, "vllm": vllm}
    text = {"calibration": calibration, "calibration_tokens": calibration_tokens}
    given = {**grid, "method": method, **text, "max_memory": max_memory}
    if unused := [name for name, value in given.items() if value]:
        raise MlxqError(
            f"{layout} rounds every tensor alike and without calibration, so it takes no "
            f"{argument(unused[0])}. Leave that out, or choose {' or '.join(WRITERS)}."
        )
    export_manifest(
        model, output, layout, [keep] if isinstance(keep, str) else keep, revision, force, progress
    )
    return output

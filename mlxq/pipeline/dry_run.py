"""The last steps of `quantize`, tried first on a temporary folder with real files and empty weights."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlxq.disk import scratch_folder
from mlxq.errors import MlxqError
from mlxq.evaluation.checks import changed_on_load
from mlxq.output.folder import make_report, stage_side_files, write_description, write_recipe
from mlxq.output.results import Record, RoundingFigures, output_entries
from mlxq.output.shards import write_empty_shards
from mlxq.recipe import Plan
from mlxq.source.architecture import load_stock, load_tokenizer
from mlxq.source.checkpoint import Source
from mlxq.upstream import vlm
from mlxq.wording import summary


def _reload(folder: Path, trust_remote_code: bool) -> None:
    """Load the folder as stock mlx-lm will, and build the graph of a forward pass without computing it."""
    load_tokenizer(folder, trust_remote_code)
    if finding := next(changed_on_load(folder, trust_remote_code), None):
        raise MlxqError(finding)
    model = load_stock(folder, trust_remote_code)
    model(mx.zeros((1, 2), mx.int32), cache=make_prompt_cache(model))


def dry_run(source: Source, plan: Plan, header: dict[str, Any], output: Path) -> None:
    """Stop now if the folder of `plan` would not load, or if its report or card could not be written."""
    grids = plan.grids
    with scratch_folder() as folder:
        stage_side_files(source, plan, folder)
        write_empty_shards(folder, output_entries(source, grids), source.parts.sidecars(plan.layout, grids))
        try:
            _reload(folder, source.trust_remote_code)
            if source.parts.tried_with:
                vlm.load_model(folder, source.trust_remote_code)
        except OSError:
            raise
        except Exception as error:
            load_tokenizer(source.folder, source.trust_remote_code)  # names the source, if the fault is there
            raise MlxqError(
                f"{output} would fail its reload check, so it is not made: "
                f"{summary(error).replace(str(folder), str(output)).rstrip('.')}. "
                "Give 16 bits to a module that this names, or upgrade mlx-lm."
            ) from error
        figures = dict.fromkeys(grids, RoundingFigures(solver="rtn", lossless=False, error=0.0))
        record = Record(
            modules=figures, header={}, notes=[], experts=0, undersampled=0, distillation=None, routing={}
        )
        write_recipe(source, plan, header, folder)
        write_description(source, make_report(source, plan, [record], header, {}, ""), folder, output)

"""A fine-tune that `mlx_lm.lora` saved, applied to a loaded model."""

import json
from pathlib import Path
from typing import Any

import mlx.nn as nn
from mlx_lm.tuner.utils import load_adapters

from mlxq.device import after_reads
from mlxq.disk import scratch_folder
from mlxq.errors import MlxqError
from mlxq.source.tensors import read_json
from mlxq.wording import argument, summary

_CONFIG, _WEIGHTS = "adapter_config.json", "adapters.safetensors"


def adapter_config(folder: Path) -> dict[str, Any]:
    if not (folder / _CONFIG).is_file():
        raise MlxqError(
            f"There is no {folder / _CONFIG}. Give an adapter's folder as {argument('adapter_path')}."
        )
    return read_json(folder / _CONFIG)


def apply_adapter(name: str, model: nn.Module, folder: Path) -> None:
    if not (folder / _WEIGHTS).is_file():
        raise MlxqError(f"There is no {folder / _WEIGHTS}. Copy the whole folder that mlx_lm.lora wrote.")
    # mlx-lm's own reading of the config fails on a byte order mark.
    with scratch_folder() as clean:
        Path(clean, _CONFIG).write_text(json.dumps(adapter_config(folder)))
        Path(clean, _WEIGHTS).symlink_to((folder / _WEIGHTS).resolve())
        try:
            with after_reads():
                load_adapters(model, str(clean))
        except Exception as error:
            cause = summary(error).replace(str(clean), str(folder))
            raise MlxqError(
                f"The adapter {folder} does not fit {name} ({cause}). "
                "Give the model that it was trained on, or a quantized copy of that."
            ) from error
    model.eval()  # the new layers would apply dropout

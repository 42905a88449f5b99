"""Arrays kept on disk between blocks and between runs. A file is whole or absent."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import mlx.core as mx

from mlxq.checkpoint.workspace import sync


def file_of(folder: Path, name: str) -> Path:
    return folder / f"{name}.safetensors"


def save_named(file: Path, arrays: Mapping[str, mx.array]) -> None:
    draft = file.with_name("draft.safetensors")
    try:
        mx.save_safetensors(str(draft), dict(arrays))
    except RuntimeError as error:  # MLX does not say why a write failed; by far the likeliest is no space
        draft.unlink(missing_ok=True)
        raise OSError(f"{file.name} could not be saved; is the disk full? ({error})") from error
    sync(draft)
    draft.replace(file)


def load_named(file: Path) -> dict[str, mx.array]:
    arrays: dict[str, mx.array] = mx.load(str(file))  # type: ignore[assignment]
    mx.eval(arrays)
    return arrays


def save_list(file: Path, arrays: Sequence[mx.array]) -> None:
    save_named(file, {str(i): array for i, array in enumerate(arrays)})


def load_list(file: Path) -> list[mx.array]:
    arrays = load_named(file)
    return [arrays[str(i)] for i in range(len(arrays))]

"""Arrays kept on disk. A file is whole or absent."""

import errno
from collections.abc import Mapping
from pathlib import Path

import mlx.core as mx

from mlxq.disk import seal


def file_of(folder: Path, name: str) -> Path:
    return folder / f"{name}.safetensors"


def save_named(file: Path, arrays: Mapping[str, mx.array], durable: bool = True) -> None:
    """A file that is not `durable` may be damaged by a power cut, so no later run may read it."""
    mx.eval(list(arrays.values()))
    draft = file.with_name("draft.safetensors")
    try:
        mx.save_safetensors(str(draft), dict(arrays))
    except RuntimeError as error:  # MLX does not say why a write failed; by far the likeliest is no space
        draft.unlink(missing_ok=True)
        raise OSError(errno.ENOSPC, f"{file.name} could not be saved: {error}") from error
    if durable:
        seal(draft, file)
    else:
        draft.replace(file)


def load_named(file: Path) -> dict[str, mx.array]:
    arrays: dict[str, mx.array] = mx.load(str(file))  # type: ignore[assignment]
    mx.eval(arrays)
    return arrays


def park(array: mx.array, file: Path) -> None:
    """Move an array's values to disk. It changes in place, since a model's own frames hold it too."""
    save_named(file, {"": array}, durable=False)
    array[:] = mx.zeros((), array.dtype)


def unpark(array: mx.array, file: Path) -> None:
    array[:] = load_named(file)[""]

"""A model to read from, one tensor at a time."""

import hashlib
import io
import os
import re
from functools import cached_property
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.checkpoint.architecture import model_builder, read_config, summary
from mlxq.checkpoint.location import locate, side_files
from mlxq.checkpoint.tensors import load_tensors
from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.packing import Packed


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Source:
    """A folder or Hub model as floating-point weights under their names after `sanitize()`.

    Opening one reads headers only. `weights` and `load` give fresh lazy arrays on each call, so a caller
    that drops what it has used holds no more than it is working on.
    """

    def __init__(
        self, model: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False
    ) -> None:
        self.location = locate(model, revision)
        self.folder = self.location.folder
        self.trust_remote_code = trust_remote_code
        self.config = read_config(self.folder)
        """The config of the floating-point model."""
        if self.config.get("quantization") or self.config.get("quantization_config"):
            raise MlxqError(f"{model} is already quantized. Give its 16-bit original.")
        self.build = model_builder(self.folder, self.config, trust_remote_code)
        self._entries = self.location.entries()

    @property
    def stored_grids(self) -> dict[str, Grid]:
        """By module path, the MLX grid that holds the codes of an already quantized source."""
        return {}

    def stored(self, path: str, grid: Grid) -> Packed | None:
        """The module's own codes on `grid`, if the source is quantized and they carry over unrounded."""
        return None

    def _tensors(self, shapes_only: bool) -> dict[str, mx.array]:
        if shapes_only:
            return {name: entry.placeholder() for name, (_, entry) in self._entries.items()}
        self.location.fetch(self._shards)
        return load_tensors(self.folder, self._entries)

    @property
    def _shards(self) -> list[str]:
        return sorted({shard for shard, _ in self._entries.values()})

    def _sanitized(self, model: nn.Module, tensors: dict[str, mx.array]) -> dict[str, mx.array]:
        """Run `sanitize()` once over the whole checkpoint, and put the result into `model`."""
        try:
            weights = model.sanitize(dict(tensors)) if hasattr(model, "sanitize") else tensors
            model.load_weights(list(weights.items()))
        except Exception as error:
            raise MlxqError(
                f"The weights in {self.folder} do not fit its config.json: {summary(error)} "
                "Check that both come from the same model."
            ) from error
        return weights

    def load(self, shapes_only: bool = False) -> nn.Module:
        """The lazy model. With `shapes_only` its weights are zeros, and nothing is downloaded."""
        model = self.build(self.config)
        self._sanitized(model, self._tensors(shapes_only))
        return model

    def weights(self) -> dict[str, mx.array]:
        return dict(tree_flatten(self.load().parameters()))

    @cached_property
    def dropped(self) -> list[str]:
        """The checkpoint's tensors from which `sanitize()` makes nothing, read off the lazy graph."""
        tensors = self._tensors(shapes_only=True)
        weights = self._sanitized(self.build(self.config), tensors)
        kept = {id(array) for array in weights.values()}
        originals = {id(array) for array in tensors.values()}
        doubtful = [name for name, array in tensors.items() if id(array) not in kept]
        made = [array for array in weights.values() if id(array) not in originals]
        graph = io.StringIO()
        if doubtful:
            mx.export_to_dot(graph, *made, **{f"t{i}": tensors[name] for i, name in enumerate(doubtful)})
        used = {int(i) for i in re.findall(r'^"t(\d+)" ->', graph.getvalue(), re.MULTILINE)}
        return sorted(name for i, name in enumerate(doubtful) if i not in used)

    @cached_property
    def digest(self) -> str:
        """Changes whenever the model does: a Hub commit, or a hash of a folder's contents."""
        if self.location.revision:
            return self.location.revision
        names = ["config.json", *self._shards, *side_files(self.folder)]
        return hashlib.sha256(repr([(n, sha256(self.folder / n)) for n in names]).encode()).hexdigest()

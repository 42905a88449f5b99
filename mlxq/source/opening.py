"""The one way to open a model that is to run: as its makers meant it, with quantized weights left packed."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.progress import notice
from mlxq.source.architecture import load_stock, load_tokenizer, read_config
from mlxq.source.checkpoint import Source
from mlxq.source.facts import Config, context_length
from mlxq.source.location import Location, locate
from mlxq.source.readers.contents import stated_format
from mlxq.source.spans import Spans, folder_spans, source_spans
from mlxq.source.survey import quantize_modules, read_layout

_MLX_LM_FORMATS = ("mlx", "bitnet")
"""The formats that mlx-lm defines. It runs variants of them that mlxq's readers cannot quantize."""


@dataclass(frozen=True)
class LazyModel:
    load: Callable[[], nn.Module]
    """Gives a new model each time, with weights that are read when they are evaluated."""
    read: Callable[[Sequence[str]], Iterable[tuple[str, mx.array]]] | None = None
    """The evaluated weights at or below some paths, if that is faster than evaluating `load`'s."""

    @classmethod
    def of(cls, source: Source) -> "LazyModel":
        """A source in floating point."""
        return cls(source.load, source.read)


@dataclass(frozen=True)
class OpenedModel:
    location: Location
    config: Config
    lazy: LazyModel
    context: int | None
    """The most tokens that it can attend to."""
    trust_remote_code: bool
    spans: Callable[[Mapping[str, nn.Module]], Spans]
    """Where the experts of these stacks lie on disk."""

    @property
    def name(self) -> str:
        return self.location.name

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.location.folder, self.trust_remote_code)


def _load_packed(source: Source, grids: dict[str, Grid]) -> nn.Module:
    model = source.load()
    stored = {path: packed for path, grid in grids.items() if (packed := source.stored(path, grid))}
    quantize_modules(model, {path: grids[path] for path in stored})
    modules = dict(model.named_modules())
    for path, packed in stored.items():
        modules[path].update(packed.arrays())
    return model


def _lazy(source: Source) -> LazyModel:
    if source.contents.format == "mlx" and not source.location.base:
        source.location.fetch(source.contents.files)
        load = partial(load_stock, source.folder, source.trust_remote_code, source.config, source.correct)
        with suppress(MlxqError):  # its tensors may need the translation too
            load()
            return LazyModel(load)
    if source.stored_grids:
        grids = {
            m.path: m.stored
            for m in read_layout(source).modules
            if m.stored and not (m.obstacle or m.is_part)
        }
        return LazyModel(partial(_load_packed, source, grids))
    return LazyModel.of(source)


def _as_mlx_lm_has_it(location: Location, trust_remote_code: bool) -> OpenedModel | None:
    with suppress(MlxqError):
        config = read_config(location.folder)
        if stated_format(location, config) in _MLX_LM_FORMATS:
            location.fetch(sorted({shard for shard, _ in location.entries().values()}))
            (load := partial(load_stock, location.folder, trust_remote_code))()
            return OpenedModel(
                location,
                config,
                LazyModel(load),
                context_length(config),
                trust_remote_code,
                lambda stacks: folder_spans(location, load(), stacks),
            )
    return None


def open_model(model: str | os.PathLike[str], revision: str | None, trust_remote_code: bool) -> OpenedModel:
    """A folder or Hub model in any format that mlxq reads. This reads no weights."""
    try:
        source = Source(model, revision, trust_remote_code, text_only=True)
    except MlxqError as error:
        if not (opened := _as_mlx_lm_has_it(locate(model, revision), trust_remote_code)):
            raise
        notice(f"{opened.name} runs as stock mlx-lm loads it. mlxq could not quantize it: {error}")
        return opened
    spans = partial(source_spans, source)
    return OpenedModel(
        source.location, source.config, _lazy(source), source.context, trust_remote_code, spans
    )

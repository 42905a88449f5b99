"""A model of mlx-vlm's, prepared for a walk. Its batches are tokens, or a processor's output."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.source.checkpoint import Source
from mlxq.walk.language import caches_for
from mlxq.walk.modules import repeated_blocks, schedule_called
from mlxq.walk.schedule import Schedule
from mlxq.walk.walkable import Walkable

ProcessedImage = Mapping[str, Any]


def _embed(model: nn.Module, inputs: ProcessedImage) -> Any:
    """Run the vision tower, and put its features among the embeddings of the tokens."""
    rest = {name: value for name, value in inputs.items() if name not in ("input_ids", "pixel_values")}
    tokens, mask = inputs["input_ids"], rest.pop("attention_mask", None)
    return model.get_input_embeddings(tokens, inputs.get("pixel_values"), mask=mask, **rest)


def _forward(model: nn.Module, inputs: ProcessedImage | mx.array) -> mx.array:
    inputs = {"input_ids": inputs} if isinstance(inputs, mx.array) else inputs
    seen = {name: value for name, value in _embed(model, inputs).to_dict().items() if value is not None}
    tokens, language = inputs["input_ids"], model.language_model
    return language(tokens, cache=caches_for(language, tokens), **seen).logits


def _schedule(source: Source, probe: ProcessedImage, tower: bool) -> Schedule:
    def load(shapes_only: bool) -> nn.Module:
        return source.parts.in_vlm(source.load(shapes_only), shapes_only)

    blocks = [path for path in repeated_blocks(load(True)) if path.startswith("language_model.") != tower]
    forward = _embed if tower else _forward
    name, outline = source.location.name, partial(load, True)
    return schedule_called(Walkable(name, partial(load, False), blocks, forward, probe, outline=outline))


def tower_schedule(source: Source, probe: ProcessedImage) -> Schedule:
    """The schedule of the vision tower's blocks and the projector."""
    return _schedule(source, probe, True)


def language_schedule(source: Source, probe: ProcessedImage) -> Schedule:
    """The schedule of the language model. The tower stays in memory, and runs batch by batch."""
    return _schedule(source, probe, False)

"""A folder or Hub model, made ready to generate."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache

from mlxq.device.inference import prepare
from mlxq.errors import MlxqError
from mlxq.progress import Progress
from mlxq.runtime.adapters import adapter_config, apply_adapter
from mlxq.runtime.drafting import check_tokenizers, make_rewindable, match_vocabulary
from mlxq.runtime.settings import DEFAULT_MODEL, Settings
from mlxq.runtime.sharding import shard
from mlxq.source.opening import OpenedModel, open_model
from mlxq.source.translation.rope import rereads
from mlxq.walk.ranks import launched_group
from mlxq.wording import argument, command, summary


@dataclass(frozen=True)
class Loaded:
    name: str
    model: nn.Module
    tokenizer: Any
    context: int | None = None
    """The most tokens that the model's config says it can attend to."""
    draft: nn.Module | None = None

    def new_cache(self, max_kv_size: int | None) -> list[Any]:
        """The model's, and then the draft model's."""
        models = [model for model in (self.model, self.draft) if model is not None]
        return [layer for model in models for layer in make_prompt_cache(model, max_kv_size)]


def _check_kv_quantization(name: str, model: nn.Module, settings: Settings) -> None:
    """mlx-lm would fail thousands of tokens in, when it first quantizes. Shapes fail with no arithmetic."""
    bits, group_size = settings["kv_bits"], settings["kv_group_size"]
    token, cache = mx.zeros((1, 1), mx.int32), make_prompt_cache(model, settings["max_kv_size"])
    try:
        model(token, cache=cache)
        maybe_quantize_kv_cache(cache, 0, group_size, bits)
        model(token, cache=cache)
    except Exception as error:
        raise MlxqError(
            f"mlx-lm cannot quantize the KV cache of {name} to {bits} bits in groups of {group_size} "
            f"({summary(error, 160)}). Leave out {argument('kv_bits')}, "
            f"or try a smaller {argument('kv_group_size')}."
        ) from error


def is_batchable(model: nn.Module) -> bool:
    """Whether mlx-lm can decode several texts with this model at once."""
    return all(hasattr(cache, "merge") for cache in make_prompt_cache(model)) and not rereads(model)


def open_for_running(
    model: str | os.PathLike[str], settings: Settings, revision: str | None, trust_remote_code: bool
) -> OpenedModel:
    """Check what takes no model, and open it."""
    if os.fspath(model) == DEFAULT_MODEL and not os.path.exists(model):
        raise MlxqError(f"There is no folder {model} here. Run {command('quantize')} first, or name a model.")
    if launched_group() and (unsplit := [n for n in ("adapter_path", "draft_model") if settings.get(n)]):
        raise MlxqError(f"{argument(unsplit[0])} works on one rank only. Leave it out, or mlx.launch.")
    if path := settings["adapter_path"]:
        adapter_config(Path(path).expanduser())
    return open_model(model, revision, trust_remote_code)


def _lazy_draft(path: str | os.PathLike[str], opened: OpenedModel, network: nn.Module) -> nn.Module:
    small = open_model(path, None, opened.trust_remote_code)
    check_tokenizers(opened.name, opened.tokenizer, small.name, small.tokenizer)
    make_rewindable(small.name, draft := small.lazy.load())
    make_rewindable(opened.name, network)
    match_vocabulary(draft, network)
    return draft


def load(opened: OpenedModel, settings: Settings, progress: Progress, pipeline: bool = False) -> Loaded:
    """Under `mlx.launch`, only this rank's part of the weights is read."""
    name, tokenizer, network = opened.name, opened.tokenizer, opened.lazy.load()
    if adapter := settings["adapter_path"]:
        apply_adapter(name, network, Path(adapter).expanduser())
    draft = _lazy_draft(path, opened, network) if (path := settings["draft_model"]) else None
    if settings["kv_bits"] is not None:
        _check_kv_quantization(name, network, settings)
        if draft is not None:
            _check_kv_quantization("the draft model", draft, settings)
    if group := launched_group():
        shard(opened, network, group, pipeline=pipeline)
    prepare(network, progress)
    if draft is not None:
        prepare(draft, progress)
    if group:
        # A GPU that waits for a rank that is still loading would time out.
        mx.eval(mx.distributed.all_sum(mx.array(1.0), group=group, stream=mx.cpu))
    return Loaded(name, network, tokenizer, opened.context, draft)

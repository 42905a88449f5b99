"""A folder or Hub model, made ready to generate."""

import os
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache

from mlxq.checkpoint.adapter import with_base
from mlxq.checkpoint.architecture import load_stock, load_tokenizer, read_config, summary
from mlxq.checkpoint.location import Location, locate
from mlxq.checkpoint.source import Source
from mlxq.corpus.tokens import context_length
from mlxq.device.inference import prepare
from mlxq.errors import MlxqError
from mlxq.progress import Progress, notice
from mlxq.runtime.adapters import adapter_config, apply_adapter
from mlxq.runtime.drafting import check_tokenizers, make_rewindable
from mlxq.runtime.settings import DEFAULT_MODEL, Settings
from mlxq.runtime.sharding import launched_group, shard
from mlxq.wording import argument, command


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


def _lazy(model: str | os.PathLike[str], location: Location, revision: str | None, trust: bool) -> nn.Module:
    """A quantized checkpoint as mlx-lm loads it, which keeps it packed; any other as `quantize` reads it."""
    config = read_config(location.folder)
    foreign = {} if "quantization" in config else config.get("quantization_config") or {}
    shards = [name for name in location.files if fnmatch(name, "model*.safetensors")]
    is_packed = (foreign or "quantization" in config) and not location.base
    if shards and is_packed and foreign.get("quant_method") != "gptq":  # which mlx-lm would take for AWQ
        location.fetch(shards)
        location.entries()  # names a missing or truncated shard
        try:
            return load_stock(location.folder, trust)
        except MlxqError:
            if not foreign:
                raise
    network = Source(model, revision, trust).load()
    if foreign and not location.base:
        notice(
            f"mlx-lm does not read the format of {location.name}, so its weights are expanded in memory. "
            f"{command('quantize')} converts it to a folder that runs packed."
        )
    return network


def _lazy_draft(draft: str | os.PathLike[str], name: str, tokenizer: Any, trust: bool) -> nn.Module:
    location = with_base(locate(draft, None))
    check_tokenizers(name, tokenizer, location.name, load_tokenizer(location.folder, trust))
    network = _lazy(draft, location, None, trust)
    make_rewindable(location.name, network)
    return network


def load(
    model: str | os.PathLike[str],
    settings: Settings,
    *,
    revision: str | None,
    trust_remote_code: bool,
    progress: Progress,
    pipeline: bool = False,
) -> Loaded:
    """Under `mlx.launch`, only this rank's part of the weights is read."""
    if os.fspath(model) == DEFAULT_MODEL and not os.path.exists(model):
        raise MlxqError(f"There is no folder {model} here. Run {command('quantize')} first, or name a model.")
    group = launched_group()
    if group and (unsplit := [name for name in ("adapter_path", "draft_model") if settings.get(name)]):
        raise MlxqError(f"{argument(unsplit[0])} works on one rank only. Leave it out, or mlx.launch.")
    adapter = Path(path).expanduser() if (path := settings["adapter_path"]) else None
    if adapter:
        adapter_config(adapter)
    location = with_base(locate(model, revision))
    name, config = location.name, read_config(location.folder)
    tokenizer = load_tokenizer(location.folder, trust_remote_code)
    draft = (
        _lazy_draft(path, name, tokenizer, trust_remote_code) if (path := settings["draft_model"]) else None
    )
    network = _lazy(model, location, revision, trust_remote_code)
    if adapter:
        apply_adapter(name, network, adapter)
    if draft is not None:
        make_rewindable(name, network)
    if settings["kv_bits"] is not None:
        _check_kv_quantization(name, network, settings)
        if draft is not None:
            _check_kv_quantization("the draft model", draft, settings)
    if group:
        shard(location, config, network, group, pipeline=pipeline, trust_remote_code=trust_remote_code)
    prepare(network, progress)
    if draft is not None:
        prepare(draft, progress)
    if group:
        # A GPU that waits for a rank that is still loading would time out.
        mx.eval(mx.distributed.all_sum(mx.array(1.0), group=group, stream=mx.cpu))
    return Loaded(name, network, tokenizer, context_length(config), draft)

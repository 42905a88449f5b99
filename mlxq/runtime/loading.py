"""A folder or Hub model, made ready to generate."""

import os
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache

from mlxq.checkpoint.architecture import load_stock, load_tokenizer, read_config, summary
from mlxq.checkpoint.location import locate
from mlxq.checkpoint.source import Source
from mlxq.device.inference import prepare
from mlxq.errors import MlxqError
from mlxq.progress import Progress
from mlxq.runtime.settings import DEFAULT_MODEL, Settings
from mlxq.runtime.sharding import launched_group, shard
from mlxq.wording import argument, command


@dataclass(frozen=True)
class Loaded:
    name: str
    model: nn.Module
    tokenizer: Any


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
    location = locate(model, revision)
    config = read_config(location.folder)
    tokenizer = load_tokenizer(location.folder, trust_remote_code)
    if shards := [name for name in location.files if fnmatch(name, "model*.safetensors")]:
        location.fetch(shards)
        location.entries()  # names a missing or truncated shard
        network = load_stock(location.folder, trust_remote_code)
    else:
        network = Source(model, revision, trust_remote_code).load()
    if settings["kv_bits"] is not None:
        _check_kv_quantization(location.name, network, settings)
    if group := launched_group():
        shard(location, config, network, group, pipeline=pipeline, trust_remote_code=trust_remote_code)
    prepare(network, progress)
    if group:
        # A GPU that waits for a rank that is still loading would time out.
        mx.eval(mx.distributed.all_sum(mx.array(1.0), group=group, stream=mx.cpu))
    return Loaded(location.name, network, tokenizer)

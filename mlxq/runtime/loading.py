"""A folder or Hub model, made ready to generate."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import generation_stream, maybe_quantize_kv_cache, wired_limit
from mlx_lm.models.cache import make_prompt_cache

from mlxq.device.inference import prepare
from mlxq.device.kernels import generating
from mlxq.errors import MlxqError
from mlxq.progress import Progress, notice
from mlxq.runtime.adapters import adapter_config, apply_adapter
from mlxq.runtime.drafting import check_tokenizers, make_rewindable, match_vocabulary
from mlxq.runtime.experts import DiskExperts, stored_experts
from mlxq.runtime.memory import SPARE, Memory, describe, plan_memory
from mlxq.runtime.settings import DEFAULT_MODEL, TEXT_ON_ONE_RANK, Settings
from mlxq.runtime.sharding import shard
from mlxq.source.architecture import generation_config
from mlxq.source.facts import Config
from mlxq.source.opening import OpenedModel, open_model
from mlxq.source.translation.rope import rereads
from mlxq.walk.ranks import launched_group
from mlxq.wording import argument, command, summary


@dataclass(frozen=True)
class Loaded:
    name: str
    model: nn.Module
    tokenizer: Any
    context: int | None
    """The most tokens of a prompt and its reply, by the model's config and the memory given."""
    draft: nn.Module | None
    memory: Memory
    generation: Config
    """Its generation_config.json."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Generate within this. No thread of mlxq's reads on after it."""
        with ExitStack() as stack:
            stack.enter_context(generating())
            stack.enter_context(wired_limit(self.model, [generation_stream]))
            if self.memory.is_strict or self.memory.experts:
                freed = int(SPARE * max(self.memory.free, 0))
                stack.callback(mx.set_cache_limit, mx.set_cache_limit(freed))
            if self.memory.experts:
                stack.callback(self.memory.experts.close)
            yield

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
    if launched_group() and (unsplit := [name for name in TEXT_ON_ONE_RANK if settings.get(name)]):
        raise MlxqError(f"{argument(unsplit[0])} works on one rank only. Leave it out, or mlx.launch.")
    if path := settings["adapter_path"]:
        adapter_config(Path(path).expanduser())
    return open_model(model, revision, trust_remote_code)


def _lazy_draft(
    path: str | os.PathLike[str], opened: OpenedModel, model: nn.Module
) -> tuple[nn.Module, Config]:
    small = open_model(path, None, opened.trust_remote_code)
    check_tokenizers(opened.name, opened.tokenizer, small.name, small.tokenizer)
    make_rewindable(small.name, draft := small.lazy.load())
    make_rewindable(opened.name, model)
    match_vocabulary(draft, model)
    return draft, small.config


def load(
    opened: OpenedModel,
    settings: Settings,
    progress: Progress,
    tokens: tuple[int, int] | None = None,
    pipeline: bool = False,
) -> Loaded:
    """Read the weights that fit. For one reply, `tokens` has the length of its prompt and that of both.

    Under `mlx.launch`, only this rank's part of the weights is read.
    """
    name, tokenizer, network = opened.name, opened.tokenizer, opened.lazy.load()
    models, stacks = [(network, opened.config)], stored_experts(network)
    if adapter := settings["adapter_path"]:
        apply_adapter(name, network, Path(adapter).expanduser())
    if path := settings["draft_model"]:
        models.append(_lazy_draft(path, opened, network))
    for label, (model, _) in zip((name, "the draft model"), models, strict=False):
        if settings["kv_bits"] is not None:
            _check_kv_quantization(label, model, settings)
    if group := launched_group():
        shard(opened, network, group, pipeline=pipeline)
        stacks = {}
    memory = plan_memory(
        name, models, settings, tokens, lambda: DiskExperts(opened, network, stacks) if stacks else None
    )
    stacks.clear()
    if memory.experts:
        memory.experts.attach()
    for model, _ in models:
        prepare(model, progress)
    if memory.experts:
        with closing(memory.experts):
            memory.make_room(0, progress)
        notice(describe(memory.experts))
    if group:
        # A GPU that waits for a rank that is still loading would time out.
        mx.eval(mx.distributed.all_sum(mx.array(1.0), group=group, stream=mx.cpu))
    context = memory.most_tokens(opened.context, tokens[0] if tokens else None)
    generation = generation_config(opened.location.folder)
    return Loaded(name, network, tokenizer, context, models[1][0] if path else None, memory, generation)

"""How a running model spends its memory: weights first, then caches, and the rest on slots for experts."""

import bisect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import psutil
from mlx.utils import tree_flatten

from mlxq.device import on_cpu, stand_ins
from mlxq.errors import MlxqError
from mlxq.progress import Progress, notice, silent
from mlxq.routing import predicted_reads, slot_bytes
from mlxq.runtime.experts import DiskExperts
from mlxq.runtime.footprint import Footprint
from mlxq.runtime.settings import Settings
from mlxq.source.facts import Config
from mlxq.walk.budget import parse_memory
from mlxq.wording import argument, size_text

SPARE = 0.03
"""The share of the memory that is left for MLX's freed buffers."""

_LIBRARY_BYTES = 250_000_000
"""What the process gains after the load: the compiler of the CPU's kernels, BLAS's buffers, a grammar."""

PLANNED_TOKENS = 4096

_SIZED_TOKENS = (256, 1024, 4096, 8192)
_USUAL_TOKENS, _FEWEST_TOKENS, _LEAST_STEP = 8192, 512, 512


@dataclass(frozen=True)
class Demand:
    """The memory that one reply takes beside the weights."""

    footprints: Sequence[Footprint]
    cache_bytes: Sequence[int]
    """At each of `_SIZED_TOKENS`."""
    step: int
    """Tokens of a prompt that are read at once."""
    window: int | None

    @classmethod
    def of(cls, models: Sequence[tuple[nn.Module, Config]], settings: Settings) -> "Demand":
        """For lazy models that run side by side. One whose caches cannot be sized counts as nothing."""
        footprints, cache_bytes = [], np.zeros(len(_SIZED_TOKENS), int)
        for model, config in models:
            with suppress(Exception):
                footprint = Footprint(model, config, stand_ins())
                cache_bytes += [footprint.cache_bytes(tokens)[1] for tokens in _SIZED_TOKENS]
                footprints.append(footprint)
        if bits := settings["kv_bits"]:
            whole = np.interp(settings["quantized_kv_start"], _SIZED_TOKENS, cache_bytes)
            cache_bytes = np.minimum(cache_bytes, whole + cache_bytes * (bits + 2) / 16).astype(int)
        return cls(footprints, cache_bytes.tolist(), settings["prefill_step_size"], settings["max_kv_size"])

    def __call__(self, prompt: int, total: int) -> int:
        """For a prompt of this many tokens, and `total` with its reply."""
        total = min(total, self.window + self.step) if self.window else total
        slope = (self.cache_bytes[-1] - self.cache_bytes[-2]) / (_SIZED_TOKENS[-1] - _SIZED_TOKENS[-2])
        caches = np.interp(total + _SIZED_TOKENS[0], _SIZED_TOKENS, self.cache_bytes)  # they grow in steps
        caches += slope * max(0, total + _SIZED_TOKENS[0] - _SIZED_TOKENS[-1])
        steps = (footprint.work(min(prompt, self.step), min(prompt, total)) for footprint in self.footprints)
        return int(caches) + max(steps, default=0)


@dataclass(frozen=True)
class Memory:
    free: int
    """Bytes for slots, caches and the work of a step."""
    is_strict: bool
    """Whether the user gave the limit, so that a reply which would pass it is cut short or refused."""
    demand: Demand
    reserved: int
    """Of `free`, the bytes that slots never take."""
    experts: DiskExperts | None = None

    @property
    def room(self) -> int:
        """Bytes for KV and prompt caches, with the slots as they are."""
        return self.free - (self.experts.nbytes if self.experts else 0)

    @property
    def most_room(self) -> int:
        """The same with the fewest slots."""
        return self.free - (sum(layer.expert_bytes for layer in self.experts.sizes) if self.experts else 0)

    def planned(self, max_tokens: int) -> int:
        """The tokens of a reply to set memory aside for. Few replies reach a high limit."""
        return max_tokens if self.is_strict else min(max_tokens, PLANNED_TOKENS)

    def make_room(self, nbytes: int, progress: Progress = silent) -> None:
        """Take slots away until the caches have `nbytes`, or give back those that they no longer need."""
        if self.experts:
            # In doublings, since a layer with another number of slots reads them all again.
            wanted = self.reserved << max(0, math.ceil(math.log2(max(nbytes, 1) / max(self.reserved, 1))))
            wanted = max(nbytes, min(wanted, (self.most_room + nbytes) // 2), self.reserved)
            fewest = slot_bytes(self.experts.sizes, [layer.top_k for layer in self.experts.sizes])
            self.experts.resize(max(self.free - wanted, 0 if self.is_strict else fewest), progress)

    def most_tokens(self, context: int | None, prompt: int | None = None) -> int | None:
        """The longest prompt and reply within `context` and the limit. The prompt may be known already."""
        if not self.is_strict:
            return context
        lengths = range(1, (context or 1 << 24) + 1)
        return bisect.bisect(
            lengths, self.most_room, key=lambda tokens: self.demand(prompt or tokens, tokens)
        )


def process_bytes() -> int:
    """What the process takes beside the model, once that runs."""
    return psutil.Process().memory_info().rss + _LIBRARY_BYTES


def _limit(given: int | None) -> tuple[int, int]:
    """The limit, and how much of it is taken before any weight is read."""
    device = {} if on_cpu() else mx.device_info()
    if share := not given and (device.get("max_recommended_working_set_size") or device.get("total_memory")):
        return int(share), mx.get_active_memory()
    limit = given or psutil.virtual_memory().available + psutil.Process().memory_info().rss
    return limit, process_bytes()


def _within(demand: Demand, free: int, tokens: tuple[int, int] | None) -> tuple[Demand, int]:
    """Shorten the step of a prompt where memory is tight. Also returns the bytes to reserve for a reply."""
    prompt, total = tokens or (_USUAL_TOKENS, _USUAL_TOKENS)
    while demand(prompt, total) > free / 4 and demand.step > _LEAST_STEP:
        demand = replace(demand, step=demand.step // 2)
    while demand(prompt, total) > free / 4 and not tokens and total > _FEWEST_TOKENS:
        prompt = total = total // 2
    return demand, demand(prompt, total)


def plan_memory(
    name: str,
    models: Sequence[tuple[nn.Module, Config]],
    settings: Settings,
    tokens: tuple[int, int] | None,
    find_experts: Callable[[], DiskExperts | None],
) -> Memory:
    """Decide whether experts stay on disk. `tokens` are those of the one prompt, and of it with its reply."""
    given, demand = parse_memory(settings["max_memory"]), Demand.of(models, settings)
    limit, taken = _limit(given)
    weights = sum(array.nbytes for model, _ in models for _, array in tree_flatten(model.parameters()))
    free = int(limit * (1 - SPARE)) - taken - weights
    whole = Memory(free, bool(given), *_within(demand, free, tokens))
    if whole.reserved <= free:
        return whole
    memory, experts = whole, find_experts()
    if experts and experts.sizes:
        free += slot_bytes(experts.sizes)
        memory = Memory(free, bool(given), *_within(demand, free, tokens), experts)
    if (lacking := memory.reserved - memory.most_room) <= 0:
        return memory
    # The process's own size differs a little from run to run.
    least = f"{math.ceil((limit + lacking / (1 - SPARE)) / 1e7) * 10 + 10}MB"
    cause = f"{name} needs {least}" + ", even with its experts on disk" * bool(memory.experts)
    if experts and not experts.sizes:
        cause += ". Its experts could stay on disk if it were an MLX folder: quantize it"
    if given:
        raise MlxqError(f"{cause}. Give {argument('max_memory', least)} or more, or a smaller model.")
    notice(f"{cause}. With {size_text(limit)} here, it may run slowly or fail.")
    return memory


def describe(experts: DiskExperts) -> str:
    share, reads = experts.nbytes / slot_bytes(experts.sizes), predicted_reads(experts.sizes, experts.counts)
    return (
        f"The experts stay on disk, with {share:.0%} of them in memory ({size_text(experts.nbytes)}). "
        f"A token should read about {size_text(reads)}."
    )

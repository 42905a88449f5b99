"""What a streamed forward pass needs: the order of a model's calls, and blocks that come and go."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import make_prompt_cache

from mlxq.calibration import store
from mlxq.calibration.lockstep import Call, Lockstep, Site, intercepted
from mlxq.checkpoint.architecture import blocks_of
from mlxq.checkpoint.survey import is_expert_stack, quantizable
from mlxq.device.kernels import batch_kernels

BATCH_TOKENS = 2048
"""Tokens that go through a module in one evaluation."""

_PROBE_TOKENS = 7


def batches_of(windows: mx.array, tokens: int = BATCH_TOKENS) -> list[mx.array]:
    step = max(1, tokens // windows.shape[1])
    return [windows[start : start + step] for start in range(0, len(windows), step)]


def shares_caches(model: nn.Module) -> bool:
    """Whether later blocks read the keys and values of earlier ones."""
    return len(make_prompt_cache(model)) < len(model.layers)


def forward_passes(model: nn.Module, batches: Sequence[mx.array]) -> list[Callable[[], Any]]:
    """One pass a batch. A cache would grow with the layers, so only a model that needs one gets one."""
    cached = shares_caches(model)

    def run(batch: mx.array) -> Any:
        if not cached:
            return model(batch)
        caches = make_prompt_cache(model)
        for cache in caches:
            cache.step = batch.shape[1]  # by default it makes room for 256 tokens of every window
        return model(batch, cache=caches)

    return [partial(run, batch) for batch in batches]


def block_sites(model: nn.Module) -> list[Site]:
    return [Site(path, block) for path, block in blocks_of(model).items()]


def expert_banks(model: nn.Module) -> dict[str, nn.Module]:
    """The modules, such as SwitchGLU, that are made of expert stacks and called with rows and indices."""

    def is_bank(module: nn.Module) -> bool:
        parts = [part for part in module.values() if isinstance(part, nn.Module) and "weight" in part]
        return bool(parts) and all(map(is_expert_stack, parts))

    return {path: module for path, module in model.named_modules() if is_bank(module)}


def widen(model: nn.Module) -> None:
    """Make the model compute in float32, lazily. Expert stacks stay small until their product."""
    stacks = {id(module.weight) for module in model.modules() if is_expert_stack(module)}

    def wide(array: mx.array) -> mx.array:
        narrow = mx.issubdtype(array.dtype, mx.floating) and id(array) not in stacks
        return array.astype(mx.float32) if narrow else array

    model.update(tree_map(wide, model.parameters()))


def materialize(module: nn.Module) -> None:
    """Evaluate a module's weights one at a time, so that no GPU work waits on the disk."""
    for _, array in tree_flatten(module.parameters()):
        mx.eval(array)


def release(module: nn.Module) -> None:
    """Drop a module's weights, and keep their shapes."""
    module.update(tree_map(lambda array: mx.zeros(array.shape, array.dtype), module.parameters()))


def materialize_ends(model: nn.Module) -> None:
    """Evaluate the weights outside the blocks."""
    inside = tuple(f"{path}." for path in blocks_of(model))
    for name, array in tree_flatten(model.parameters()):
        if not name.startswith(inside):
            mx.eval(array)


def arrays_in(tree: Any) -> list[mx.array]:
    return [leaf for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array)]


def with_arrays(tree: Any, arrays: Iterator[mx.array]) -> Any:
    """`tree` with its arrays replaced, in the order of `arrays_in`."""
    return tree_map(lambda leaf: next(arrays) if isinstance(leaf, mx.array) else leaf, tree)


def hidden(output: Any) -> mx.array:
    """The hidden states among what a block returns."""
    return arrays_in([output])[0]


class SavedStates:
    """What the blocks returned, on disk, so that a walk goes on after `finished` blocks of an earlier run."""

    def __init__(self, folder: Path, finished: int, model: nn.Module) -> None:
        self._folder = folder
        # Keys and values that later blocks share are not among the states, so their blocks run again.
        self._last = finished - 1 if self._file(finished - 1).exists() and not shares_caches(model) else -1

    def _file(self, index: int) -> Path:
        return store.file_of(self._folder, f"state-{index}")

    def answer(self, index: int, calls: Sequence[Call]) -> bool:
        """Answer the calls of a finished block: with a graph that is never evaluated, or the saved states."""
        if index > self._last:
            return False
        saved = iter(store.load_list(self._file(index))) if index == self._last else None
        for call in calls:
            call.output = call.run() if saved is None else with_arrays(call.run(), saved)
        return True

    def save(self, index: int, calls: Sequence[Call]) -> None:
        store.save_list(self._file(index), arrays_in([call.output for call in calls]))

    def drop_before(self, index: int) -> None:
        self._file(index - 1).unlink(missing_ok=True)


@dataclass(frozen=True)
class Trace:
    """How a model calls its parts in one forward pass."""

    calls: Counter[str]
    """By path of a block or a quantizable module. An embedding counts its calls as a head."""
    order: tuple[str, ...]
    leaders: dict[str, str]
    """For each module that takes one row a token: the first module to be given the same input."""


def trace(model: nn.Module) -> Trace:
    """Run a model lazily on a few tokens. Nothing is computed."""
    calls: Counter[str] = Counter()
    inputs: dict[int, tuple[mx.array, str]] = {}
    leaders: dict[str, str] = {}
    modules = quantizable(model)

    def note(path: str, call: Call) -> Any:
        calls[path] += 1
        if path in modules:
            weight = modules[path].weight
            if is_expert_stack(modules[path]) or (
                weight.ndim == 2 and call.x.size == _PROBE_TOKENS * weight.shape[1]
            ):
                leaders[path] = inputs.setdefault(id(call.x), (call.x, path))[1]
        return call.run()

    with intercepted(block_sites(model) + [module_site(path, m) for path, m in modules.items()], note):
        forward_passes(model, [mx.zeros((1, _PROBE_TOKENS), mx.int32)])[0]()
    return Trace(calls, tuple(calls), leaders)


def module_site(path: str, module: nn.Module) -> Site:
    """Where a module multiplies by its weight."""
    return Site(path, module, "as_linear" if hasattr(module, "as_linear") else "__call__")


def streamed_logits(
    model: nn.Module,
    batches: Sequence[mx.array],
    counts: Counter[str],
    after_block: Callable[[], None],
    kernels: Callable[[], AbstractContextManager[Any]] = batch_kernels,
) -> list[mx.array]:
    return streamed(model, forward_passes(model, batches), counts, after_block, kernels)


def streamed(
    model: nn.Module,
    passes: Sequence[Callable[[], Any]],
    counts: Counter[str],
    after_block: Callable[[], None],
    kernels: Callable[[], AbstractContextManager[Any]] = batch_kernels,
) -> list[mx.array]:
    """Run a lazily loaded model with one block in memory at a time, and use it up. The logits are lazy.

    `counts` is from its `Trace`: a block is dropped after its last call.
    """
    blocks, left = blocks_of(model), counts.copy()
    materialize_ends(model)
    with kernels(), Lockstep(passes, block_sites(model)) as run:
        for path, calls in run:
            materialize(blocks[path])
            with kernels():
                for call in calls:
                    call.output = call.run()
                    mx.eval(arrays_in(call.output))
            left[path] -= 1
            if not left[path]:
                release(blocks[path])
                after_block()
    return run.results

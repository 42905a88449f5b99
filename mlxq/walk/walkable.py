"""The types that a walk takes and yields: a model, its batches, and linears with their inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn


@dataclass(frozen=True)
class Walkable:
    """A model to walk. The walk uses up the models that `load` gives, so each must be a fresh one."""

    name: str
    load: Callable[[], nn.Module]
    """With lazy weights, if they are to be streamed."""
    blocks: Sequence[str]
    """The paths of the modules that are in memory one at a time."""
    forward: Callable[[nn.Module, Any], Any]
    """Runs the model on a batch's inputs."""
    probe: Any
    """Small inputs that make `forward` call every module."""
    probe_rows: int | None = None
    """The tokens of `probe`, if a module must take one row for each to be calibrated."""
    outline: Callable[[], nn.Module] | None = None
    """A cheaper `load`, whose weights may be zeros."""
    read: Callable[[Sequence[str]], Iterable[tuple[str, mx.array]]] | None = None
    """The evaluated weights at or below some paths, if that is better than evaluating `load`'s."""
    read_ahead: Callable[[Sequence[str]], object] | None = None
    """Told the paths of the modules that will be needed next."""


@dataclass(frozen=True)
class Batch:
    inputs: Any
    weights: mx.array | None = None
    """How much each token [T] counts, at the modules that take T rows."""
    held_out: bool = False
    """Whether it is for judging a rounding, not for fitting it. Only the source runs it."""

    def weights_of(self, rows: int) -> mx.array | None:
        return self.weights if self.weights is not None and len(self.weights) == rows else None


@dataclass(frozen=True)
class InputRows:
    """Some inputs of a dense module, or of one expert."""

    expert: int
    x: mx.array
    """[T, K] in float32: the quantized model's, if the walk has one."""
    source: mx.array | None
    """The source's for the same tokens, if `x` is not."""
    weights: mx.array | None
    tokens: mx.array | slice
    """Their places among the tokens of the held-out batches, or of the others."""


@dataclass(frozen=True)
class Linears:
    """Linears that share one input, such as q, k and v. A dense one counts as one expert."""

    weights: dict[str, mx.array]
    """[E, N, K] by path, as the source stores them."""
    rows: Callable[[Sequence[int], bool], Iterator[list[InputRows]]]
    """The inputs of some experts, a bounded amount at a time, from the held-out batches or the others."""
    tied: bool = False
    """Whether the module is also a lookup table."""
    counts: Sequence[int] | None = None
    """For experts: the tokens that each saw, on all ranks. A dense module's rows are this rank's alone."""
    unrouted: InputRows | None = None
    """For experts that take their MoE layer's own input: that input, of all tokens."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """The number of experts, of outputs of all the linears together, and of inputs."""
        experts, _, width = next(iter(self.weights.values())).shape
        return experts, sum(weight.shape[1] for weight in self.weights.values()), width

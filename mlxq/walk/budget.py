"""The memory that a walk may use, and the sizes that follow from it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import psutil

from mlxq.device import on_cpu, stand_ins
from mlxq.device.threads import cores
from mlxq.errors import MlxqError
from mlxq.recipe import parse_size
from mlxq.walk.ranks import Ranks
from mlxq.wording import argument

_BATCH_TOKENS = 2048
_BATCH_VALUES = 1 << 24

_SWEEP_VALUES = 7168
"""Floats for each row of a weight, while a group of 128 is swept on eight grids at once."""

_CPU_WEIGHTS = 1 << 21
"""Experts are solved no faster on a CPU in larger chunks."""


def batch_tokens(width: int) -> int:
    """Tokens in a batch, given the widest layer. It ignores the budget, so that statistics do too."""
    return max(1, min(_BATCH_TOKENS, _BATCH_VALUES // width))


def expert_bytes(rows: int, width: int) -> int:
    """The solver's memory for one expert of `rows` x `width`."""
    return 4 * (5 * width * width + rows * max(10 * width, 4 * width + _SWEEP_VALUES))


@dataclass(frozen=True)
class Budget:
    limit: int
    """In bytes."""

    @staticmethod
    def default() -> "Budget":
        """Three quarters of what the device can give one process."""
        device = {} if on_cpu() else mx.device_info()
        whole = device.get("max_recommended_working_set_size") or device.get("total_memory")
        return Budget(int(whole or psutil.virtual_memory().total) * 3 // 4)

    @property
    def states(self) -> int:
        """Bytes for hidden states between blocks. The rest wait on disk."""
        return self.limit // 5

    @property
    def held(self) -> int:
        """Bytes for a block's activations, and as many for decoded weights. The rest are recomputed."""
        return min(256 << 20, self.limit // 32)

    @property
    def work(self) -> int:
        """Bytes for the solver, or for the outputs of a MoE layer."""
        return self.limit // 3

    @property
    def cache(self) -> int:
        """Bytes of freed buffers that MLX keeps, since fresh pages cost more than their arithmetic."""
        return min(256 << 20, self.limit // 16) if on_cpu() else self.limit // 8

    @property
    def piece(self) -> int:
        """The most weights of one matrix that are solved, or held in float32, at once."""
        return min(1 << (24 if on_cpu() else 27), self.work // 40)

    def experts_at_once(self, rows: int, width: int) -> int:
        most = self.work // expert_bytes(rows, width)
        return max(1, min(most // cores(), _CPU_WEIGHTS // (rows * width)) if stand_ins() else most)

    def solvers(self, rows: int, width: int) -> int:
        """How many chunks of experts are solved side by side."""
        most = self.work // (expert_bytes(rows, width) * self.experts_at_once(rows, width))
        return max(1, min(most, cores())) if stand_ins() else 1

    def chunks(self, experts: Sequence[int], rows: int, width: int) -> list[Sequence[int]]:
        """`experts` in as few chunks as fit, of even size."""
        count = -(-len(experts) // self.experts_at_once(rows, width))
        return [experts[len(experts) * i // count : len(experts) * (i + 1) // count] for i in range(count)]

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Set MLX's memory limit to the budget, and have macOS keep that much GPU memory wired."""
        with ExitStack() as stack:
            if share := not on_cpu() and mx.device_info().get("max_recommended_working_set_size"):
                stack.callback(mx.set_wired_limit, mx.set_wired_limit(min(self.limit, int(share))))
                stack.callback(mx.synchronize)  # the limit must not change under running work
            stack.callback(mx.set_cache_limit, mx.set_cache_limit(self.cache))
            stack.callback(mx.set_memory_limit, mx.set_memory_limit(self.limit))
            yield


@dataclass(frozen=True)
class Resources:
    budget: Budget
    folder: Path | None = None
    """Where hidden states go past the budget. With None, the system's temporary folder."""
    ranks: Ranks = Ranks()  # noqa: RUF009


def parse_memory(size: int | str | None) -> int | None:
    if isinstance(size, str):
        return parse_size(size)
    if size is not None and size < 1:
        raise MlxqError(f"{argument('max_memory')} is {size}. Give a size, such as 12GB.")
    return size

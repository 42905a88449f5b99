"""What a model predicts for sequences of tokens, computed one block at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.calibration import walk
from mlxq.calibration.experts import indices_of
from mlxq.calibration.lockstep import Call, Site, intercepted
from mlxq.checkpoint.architecture import blocks_of

Load = Callable[[], nn.Module]
"""Gives a new lazy model each time, since a pass uses its model up."""

Step = Callable[[float], None]
"""Called with the share of the work that is done."""


@dataclass(frozen=True)
class Outputs:
    pieces: list[mx.array]
    routes: dict[str, list[np.ndarray]]

    def logits(self) -> Iterator[mx.array]:
        yield from self.pieces


class Reader:
    def __init__(self, config: Any, max_memory: int | None) -> None:
        pass

    def groups(self, sequences: Sequence[Sequence[int]]) -> list[slice]:
        return [slice(0, len(sequences))]

    def read(
        self, load: Load, sequences: Sequence[Sequence[int]], kept: Sequence[int], step: Step
    ) -> Outputs:
        model, routes = load(), defaultdict(list)

        def note(path: str, call: Call) -> Any:
            routes[path].append(np.array(indices_of(call)))
            return call.run()

        walk.widen(model)
        done, calls = count(1), walk.trace(model).calls
        batches = [mx.array([sequence]) for sequence in sequences]
        with intercepted([Site(*item) for item in walk.expert_banks(model).items()], note):
            logits = walk.streamed_logits(
                model, batches, calls, lambda: step(next(done) / len(blocks_of(model)))
            )
        return Outputs([rows[0, -last:] for rows, last in zip(logits, kept, strict=True)], routes)

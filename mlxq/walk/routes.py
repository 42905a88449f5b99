"""The routing of every MoE layer, taken down as a walk goes by."""

from collections import defaultdict

import mlx.core as mx
import numpy as np

from mlxq.routing import Routing, measure_routing
from mlxq.walk.blocks import Walk

_MOST_WINDOWS = 16


class RouteLog:
    """For a walk over windows of tokens. Make one before the loop, and ask for `routing` after it."""

    def __init__(self, walk: Walk) -> None:
        self._batches = walk.batches
        self._length = max(batch.inputs.shape[1] for batch in walk.batches)
        self._routes: dict[str, list[np.ndarray]] = defaultdict(list)
        stacks = {path: walk.schedule.stacks(path)[0] for path in walk.schedule.moe_top_k}
        self._experts = {path: len(walk.weights.modules[stack].weight) for path, stack in stacks.items()}
        walk.on_route = self._add

    def _add(self, number: int, path: str, chosen: mx.array) -> None:
        tokens = self._batches[number].inputs
        if path in self._experts and tokens.shape[1] == self._length and len(chosen) == tokens.size:
            self._routes[path].extend(np.array(chosen).astype(np.int16).reshape(*tokens.shape, -1))

    def routing(self) -> dict[str, Routing]:
        return {
            path: measure_routing(np.stack(windows[:_MOST_WINDOWS]), self._experts[path])
            for path, windows in self._routes.items()
        }

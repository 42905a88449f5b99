"""Which of a checkpoint's tensors each weight is made from, read off MLX's lazy graph."""

from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx

from mlxq.upstream.graph import lazy_graph


@dataclass(frozen=True)
class Origin:
    shape: tuple[int, ...]
    sources: tuple[str, ...]
    operations: frozenset[str] = frozenset()
    """MLX's names of the steps on the way, with `Constant` for an input that is no source."""


def lineage(tensors: Mapping[str, mx.array], weights: Mapping[str, mx.array]) -> dict[str, Origin]:
    """The origin of each of `weights`, which were made from `tensors` and are not evaluated."""
    names = {id(array): name for name, array in tensors.items()}
    origins = {name: Origin(tuple(w.shape), (names[id(w)],)) for name, w in weights.items() if id(w) in names}
    made = [name for name in weights if name not in origins]
    if not made:
        return origins
    nodes, inputs, labels = lazy_graph([*tensors.values(), *(weights[name] for name in made)])
    sources = dict(zip(nodes, tensors, strict=False))
    for name, result in zip(made, nodes[len(tensors) :], strict=True):
        seen, waiting = set(), [result]
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += [] if node in sources else inputs[node]
        inner = [node for node in seen if node not in sources]
        steps = {labels.get(node, "Constant") for node in inner if node in labels or not inputs[node]}
        found = sorted(sources[node] for node in seen if node in sources)
        origins[name] = Origin(tuple(weights[name].shape), tuple(found), frozenset(steps))
    return origins

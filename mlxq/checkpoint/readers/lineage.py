"""Which of a checkpoint's tensors each weight is made from, read off MLX's lazy graph."""

import io
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx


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
    made = {f"w{i}": name for i, name in enumerate(weights) if name not in origins}
    if not made:
        return origins
    sources = {f"t{i}": name for i, name in enumerate(tensors)}
    graph = io.StringIO()
    # A node has one name, so each result gets a node of its own in case it is a source in disguise.
    results = {node: mx.contiguous(weights[name]) for node, name in made.items()}
    mx.export_to_dot(graph, **{node: tensors[name] for node, name in sources.items()}, **results)
    labels = dict(re.findall(r'^\{ (\d+) \[label ="([^"]*)"', graph.getvalue(), re.MULTILINE))
    inputs = defaultdict(list)
    for start, end in re.findall(r'^"?(\w+)"? -> "?(\w+)', graph.getvalue(), re.MULTILINE):
        inputs[end].append(start)
    for result, name in made.items():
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

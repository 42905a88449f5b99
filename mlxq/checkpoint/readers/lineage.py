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


def _graph(arrays: list[mx.array]) -> tuple[list[str], dict[str, list[str]], dict[str, str]]:
    """The node of each array, the inputs of each node, and the name of each node that is an operation."""
    text = io.StringIO()
    # MLX names at most 1,024 arrays. So each gets a copy, and the copies are the graph's sinks, in order.
    mx.export_to_dot(text, [mx.contiguous(array) for array in arrays])
    dot = text.getvalue()
    inputs = defaultdict(list)
    for edge in re.finditer(r'^"?(\w+)"? -> "?(\w+)', dot, re.MULTILINE):
        inputs[edge[2]].append(edge[1])
    labels = dict(re.findall(r'^\{ (\d+) \[label ="([^"]*)"', dot, re.MULTILINE))
    # The unused half of a split is a sink too.
    last_steps = (inputs[sink][0] for sink in re.findall(r'rank=sink; "(\w+)"', dot))
    return [inputs[step][0] for step in last_steps if labels[step] == "Contiguous"], inputs, labels


def lineage(tensors: Mapping[str, mx.array], weights: Mapping[str, mx.array]) -> dict[str, Origin]:
    """The origin of each of `weights`, which were made from `tensors` and are not evaluated."""
    names = {id(array): name for name, array in tensors.items()}
    origins = {name: Origin(tuple(w.shape), (names[id(w)],)) for name, w in weights.items() if id(w) in names}
    made = [name for name in weights if name not in origins]
    if not made:
        return origins
    nodes, inputs, labels = _graph([*tensors.values(), *(weights[name] for name in made)])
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

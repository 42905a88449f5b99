"""MLX's lazy graph, read from the text that `mx.export_to_dot` writes."""

import io
import re
from collections import defaultdict

import mlx.core as mx


def lazy_graph(arrays: list[mx.array]) -> tuple[list[str], dict[str, list[str]], dict[str, str]]:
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

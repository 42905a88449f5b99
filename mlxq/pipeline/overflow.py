"""Sources in float16 whose activations pass its largest value, which would make every logit NaN."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.corpus.batches import chat_opening
from mlxq.corpus.chat import text_tokens
from mlxq.progress import Progress
from mlxq.recipe import Plan
from mlxq.source.checkpoint import Source
from mlxq.walk.blocks import Walk
from mlxq.walk.budget import Budget, Resources
from mlxq.walk.hooks import Call, hidden, intercepted, product_site
from mlxq.walk.language import walkable_source
from mlxq.walk.schedule import schedule
from mlxq.walk.walkable import Batch

_LIMIT = 65504 / 1.5
"""Rounding, and other text, move the largest activation a little."""

_TEXT = "The first words of a text.\n\nThey draw the largest activations."
_MOST_TOKENS = 64


def _largest_activation(source: Source, budget: Budget, progress: Progress) -> float:
    """In float32, among what the blocks and their linears take and give at the start of a text and a chat."""
    starts = [text_tokens(source.tokenizer, _TEXT), chat_opening(source.tokenizer)]
    batches = [Batch(mx.array([tokens[:_MOST_TOKENS]])) for tokens in starts if tokens]
    traced, largest = schedule(walkable_source(source)), [0.0]

    def note(path: str, call: Call) -> Any:
        output = call.run()
        largest.extend(mx.abs(array).max().item() for array in (call.x, hidden(output)) if array.size)  # type: ignore[misc]
        return output

    with Walk(traced, batches, Resources(budget)) as walk:
        paths = [*traced.blocks, *(path for path in traced.first_with_input if traced.owners[path])]
        with intercepted([product_site(path, walk.weights.named[path]) for path in paths], note):
            for number, _ in enumerate(walk, 1):
                progress("Checking float16", number, len(walk.stages))
    return max(largest)


def without_overflow(source: Source, plan: Plan, budget: Budget, progress: Progress) -> Plan:
    """If float16 would overflow, store the norms and biases in float32. No value changes.

    MLX then computes in float32 from the first norm on, in any loader.
    """
    dtypes = {array.dtype for _, array in tree_flatten(source.load(shapes_only=True).parameters())}
    if mx.float16 not in dtypes or (largest := _largest_activation(source, budget, progress)) < _LIMIT:
        return plan
    source.float32_vectors = True
    sizes = {name: array.nbytes for name, array in tree_flatten(source.load(shapes_only=True).parameters())}
    others = tuple(replace(t, nbytes=sizes.get(t.name, t.nbytes)) for t in plan.layout.others)
    note = (
        f"The source is in float16, which its activations of up to {largest:,.0f} would overflow. Its norms "
        "and biases are stored in float32, so the model computes in that, and its KV cache is twice as large."
    )
    return replace(plan, layout=replace(plan.layout, others=others), notes=(*plan.notes, note))

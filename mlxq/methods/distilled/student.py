"""The quantized model, with a forward and a backward pass that go block by block.

Its weights stay packed. A block is decoded to float32 for its turn, in the forward pass and again in the
backward pass, so memory holds the packed model, one decoded block, and each block's input.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from mlxq.device import stand_ins
from mlxq.device.inference import make_runnable
from mlxq.device.kernels import decoded
from mlxq.grid import Grid
from mlxq.methods.distilled.labels import Targets, divergence
from mlxq.packing import Packed
from mlxq.source.architecture import blocks_of
from mlxq.source.survey import quantize_modules
from mlxq.walk.hooks import Call, arrays_in, hidden, intercepted, map_arrays
from mlxq.walk.language import EmbedAndHead, block_sites, forward

Tensors = dict[str, mx.array]


def widened(array: mx.array) -> mx.array:
    return array.astype(mx.float32) if mx.issubdtype(array.dtype, mx.floating) else array


def differentiable(model: nn.Module) -> nn.Module:
    """`model` in training mode, where recurrent layers have gradients, but with no dropout."""
    for module in model.train().modules():
        if isinstance(module, nn.Dropout):
            module.eval()
    return model


def _rerun(call: Call, x: mx.array) -> mx.array:
    call = call.copy()
    old = call.x
    call.args, call.kwargs = map_arrays(
        lambda a: mx.contiguous(x) if a is old else a, (call.args, call.kwargs)
    )
    return hidden(call.run())


class Student:
    """A floating-point `model`, whose own weights are never evaluated, run on the `tensors` of a checkpoint.

    `lookups` are the embeddings that are not also the head. They stay packed, since a pass reads few rows.
    """

    def __init__(
        self, model: nn.Module, tensors: Tensors, grids: Mapping[str, Grid], lookups: Collection[str] = ()
    ) -> None:
        self.model, self.tensors = differentiable(model), tensors
        self.grids = {path: grid for path, grid in grids.items() if path not in lookups}
        quantize_modules(model, {path: grid for path, grid in grids.items() if path in lookups})
        self._sites, self._running = block_sites(model), list[Any]()
        self._placeholders: Tensors = dict(tree_flatten(model.parameters()))
        self._names = {
            path: [f"{path}.{name}" for name, _ in tree_flatten(block.parameters())]
            for path, block in blocks_of(model).items()
        }
        inside = {name for names in self._names.values() for name in names}
        self._outside = [name for name in self._placeholders if name not in inside]
        self._set({name: self.decoded(name) for name in self._outside})
        self._ends = EmbedAndHead(make_runnable(model))

    def decoded(self, name: str) -> mx.array:
        """A parameter of the floating-point model, in float32."""
        array, path = self.tensors[name], name.removesuffix(".weight")
        if not (grid := self.grids.get(path)):
            return widened(array)
        scales, biases = self.tensors[f"{path}.scales"], self.tensors.get(f"{path}.biases")
        packed = Packed(grid, array, widened(scales), None if biases is None else widened(biases))
        return decoded(packed) if stand_ins() else packed.dequantize(mx.float32)

    def update(self, tensors: Tensors) -> None:
        """Replace some tensors."""
        self.tensors |= tensors
        changed = {*tensors, *(name.rpartition(".")[0] + ".weight" for name in tensors)}
        self._set({name: self.decoded(name) for name in self._outside if name in changed})

    def _set(self, weights: Tensors) -> None:
        self.model.update(tree_unflatten(list(weights.items())) or {})

    @contextmanager
    def _decoded_block(self, path: str) -> Iterator[Tensors]:
        self._set(weights := {name: self.decoded(name) for name in self._names[path]})
        yield weights
        self._set({name: self._placeholders[name] for name in weights})

    def _launch(self, *arrays: Any) -> None:
        """Start computing once the last launch is done, so that the host builds a graph meanwhile."""
        mx.eval(self._running)
        self._running = arrays_in(arrays)
        mx.async_eval(self._running)

    def _forward(self, tokens: mx.array) -> tuple[list[tuple[str, Call]], mx.array]:
        """Each block's call, and the last one's hidden states."""
        calls, last = [], list[Any]()

        def run(path: str, call: Call) -> Any:
            calls.append((path, call.copy()))
            with self._decoded_block(path):
                last[:] = [call.run()]
            self._launch(last)
            return last[0]

        with intercepted(self._sites, run):
            forward(self.model, tokens)
        return calls, hidden(last)

    def kl(self, tokens: mx.array, targets: Targets) -> float:
        """KL(source ‖ student), summed over `tokens` [B, L]."""
        rows = self._ends.rows(self._forward(tokens)[1])
        return sum(float(divergence(self._ends.logits(rows[at]), *source)[0]) for at, *source in targets)

    def _at_the_head(
        self, states: mx.array, targets: Targets, weights: Tensors
    ) -> tuple[mx.array, mx.array, Tensors]:
        """The summed KL, and its gradients at the last block's output and at `weights`."""

        def loss(rows: mx.array, weights: Tensors, p: mx.array, log_p: mx.array) -> tuple[mx.array, mx.array]:
            self._set(weights)
            logits = self._ends.logits(rows)
            kl, slope = divergence(mx.stop_gradient(logits), p, log_p)
            return (logits * slope).sum(), kl

        rows, total, parts = self._ends.rows(states), mx.zeros(()), []
        sums = {name: mx.zeros_like(weight) for name, weight in weights.items()}
        for at, *source in targets:
            (_, kl), (part, gradients) = mx.value_and_grad(loss, (0, 1))(rows[at], weights, *source)
            total, sums = total + kl, {name: sums[name] + gradients[name] for name in sums}
            parts.append(part)
            self._launch(total, sums, part)
        self._set(weights)
        return total, mx.vjp(self._ends.rows, [states], [mx.concatenate(parts)])[1][0], sums

    def _through(
        self, function: Callable[[mx.array], mx.array], x: mx.array, slope: mx.array, weights: Tensors
    ) -> tuple[mx.array, Tensors]:
        """The gradients at `x` and at `weights`, from the `slope` at `function(x)`."""

        def with_weights(x: mx.array, *values: mx.array) -> mx.array:
            self._set(dict(zip(weights, values, strict=True)))
            return function(x)

        slope, *gradients = mx.vjp(with_weights, [x, *weights.values()], [slope])[1]
        self._set(weights)
        return slope, dict(zip(weights, gradients, strict=True))

    def backpropagate(
        self,
        tokens: mx.array,
        targets: Targets,
        trained: Collection[str],
        learn: Callable[[Tensors, Tensors], Any],
    ) -> float:
        """Return the KL summed over `tokens` [B, L], and call `learn(weights, gradients)` for each block.

        Both are by name, for the decoded weights in `trained`. The arrays that `learn` returns are computed
        before the next block's turn, so the gradients of the whole model are never held at once.
        """
        calls, states = self._forward(tokens)
        outside, first = {name: self.decoded(name) for name in self._outside if name in trained}, calls[0][0]
        total, slope, at_head = self._at_the_head(states, targets, outside)
        while calls:
            path, call = calls.pop()
            with self._decoded_block(path) as decoded:
                weights = {name: weight for name, weight in decoded.items() if name in trained}
                slope, gradients = self._through(partial(_rerun, call), call.x, slope, weights)
            self._launch(slope, learn(weights, gradients))
        # A tied head is also the lookup table.
        _, at_input = self._through(lambda _: self._ends.calls(tokens)[first].x, slope, slope, outside)
        self._launch(learn(outside, {name: at_head[name] + at_input[name] for name in outside}))
        return float(total)

"""mlx-lm's layers with their products handed to `product.Matrix`.

MLX's CPU back end multiplies by quantized and 16-bit weights in scalar code, on one core.
"""

import math
from functools import cache

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.nn.layers import distributed
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models import mla, switch_layers

from mlxq.device.compiled.formats import LANES
from mlxq.device.compiled.operations import apply_gate
from mlxq.device.compiled.product import Matrix, float_rows
from mlxq.device.numpy_ops import readable
from mlxq.grid import Grid


class _Linear(nn.Module):
    def __call__(self, x: mx.array) -> mx.array:
        y = self._matrix.product(x)
        return y + self["bias"] if "bias" in self else y


class _SummedLinear(nn.Module):
    """This rank's columns of a layer that is split between ranks."""

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.distributed.all_sum(self._matrix.product(x), group=self.group)
        return y + self["bias"] if "bias" in self else y


class _Embedding(nn.Module):
    def __call__(self, tokens: mx.array) -> mx.array:
        return mx.array(self._matrix.rows(np.asarray(tokens).ravel()).reshape(*tokens.shape, -1))

    def as_linear(self, x: mx.array) -> mx.array:
        return self._matrix.product(x)


class _Experts(nn.Module):
    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        y = self._matrix.gathered_product(x, indices)
        return y + mx.expand_dims(self["bias"][indices], -2) if "bias" in self else y


class _GatedExperts(nn.Module):
    """SwitchGLU in one step, since each return to MLX costs as much as an expert's product."""

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        parts = self["gate_proj"], self["up_proj"], self["down_proj"]
        is_plain = all(isinstance(part, _Experts) and "bias" not in part for part in parts)
        if (
            not is_plain
            or type(self["activation"]) is not switch_layers.SwiGLU
            or x.shape[:-1] != indices.shape[:-1]
        ):
            return super().__call__(x, indices)
        mx.eval(x, indices)
        rows, chosen, order = float_rows(x), readable(np.asarray(indices, np.uint32).ravel()), None
        if len(rows) > 1:
            order = np.argsort(chosen, kind="stable")
            rows, chosen = rows[order // indices.shape[-1]], chosen[order]
        gate, up = (part._matrix.times(rows, chosen) for part in parts[:2])
        apply_gate(up.ravel(), gate.ravel())
        y = parts[2]._matrix.times(up, chosen)
        return mx.array((y if order is None else y[np.argsort(order)]).reshape(*indices.shape, -1))


class _Heads(nn.Module):
    """MLA's stack of one matrix a head."""

    def __call__(self, x: mx.array, transpose: bool = True) -> mx.array:
        heads, matrix = self["weight"].shape[:-2], self._matrix
        if transpose:
            return matrix.gathered_product(x, np.arange(math.prod(heads)).reshape(heads))
        weight = matrix.decode(0, np.empty((math.prod(heads) * matrix.outputs, matrix.width), np.float32))
        return x @ mx.array(weight.reshape(*heads, -1, matrix.width))


_FORWARD: dict[type, type] = {
    kind: forward
    for forward, kinds in {
        _Linear: (
            *(nn.Linear, nn.QuantizedLinear),
            *(distributed.AllToShardedLinear, distributed.QuantizedAllToShardedLinear),
        ),
        _SummedLinear: (distributed.ShardedToAllLinear, distributed.QuantizedShardedToAllLinear),
        _Embedding: (nn.Embedding, nn.QuantizedEmbedding),
        _Experts: (switch_layers.SwitchLinear, switch_layers.QuantizedSwitchLinear),
        _GatedExperts: (switch_layers.SwitchGLU,),
        _Heads: (mla.MultiLinear, mla.QuantizedMultiLinear),
    }.items()
    for kind in kinds
}
"""By exact type: a subclass has a forward pass of its own, and stays as it is."""


@cache
def _compiled_class(kind: type) -> type:
    return type(kind.__name__, (_FORWARD[kind], kind), {})


def _is_supported(module: nn.Module) -> bool:
    if type(module) not in _FORWARD or "global_scale" in module:
        return False
    return "weight" not in module or "scales" in module or module.weight.shape[-1] >= LANES


def use_compiled_products(model: nn.Module) -> None:
    """Make `model` compute in float32, with its matrices left as they are stored.

    Modules change in place, so that whatever else refers to one sees the change. They have no gradient.
    """
    modules = {id(module): module for module in model.modules() if _is_supported(module)}.values()
    stored = {id(m[name]) for m in modules for name in ("weight", "scales", "biases") if name in m}
    others = [(name, array) for name, array in tree_flatten(model.parameters()) if id(array) not in stored]
    floats = [(name, a.astype(mx.float32)) for name, a in others if mx.issubdtype(a.dtype, mx.floating)]
    model.update(tree_unflatten(floats) or {})
    mx.eval(model.parameters())
    for module in modules:
        if "weight" in module:
            grid = Grid(module.bits, module.group_size, module.mode) if "scales" in module else None
            module._matrix = Matrix(module.weight, module.get("scales"), module.get("biases"), grid)
        object.__setattr__(module, "__class__", _compiled_class(module.__class__))

"""One model that computes in float32 as the source or as its quantized form, from weights as stored."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from greenlet import getcurrent
from mlx.utils import tree_flatten, tree_unflatten

from mlxq.device import stand_ins
from mlxq.device.kernels import by_expert, decoded, matrix_of
from mlxq.packing import Packed
from mlxq.source.survey import is_expert_stack, quantizable
from mlxq.walk.budget import Budget
from mlxq.walk.hooks import Call, Precision, Site, intercepted, product_site, shapes_only
from mlxq.walk.walkable import Walkable


def rows_of(x: mx.array) -> mx.array:
    return x.reshape(-1, x.shape[-1]).astype(mx.float32)


def _times(x: mx.array, weight: Callable[[], mx.array]) -> mx.array:
    """x Wᵀ. A gradient makes W again, so that W need not stay in memory until then."""
    product = mx.custom_function(lambda x: x @ weight().T)
    product.vjp(lambda x, gradient, y: (gradient @ weight()).astype(x.dtype))
    return product(x)


class Weights:
    def __init__(self, walkable: Walkable, budget: Budget, stock: bool = False) -> None:
        self.model = model = walkable.load()
        self.modules, self.stock, self._read = quantizable(model), stock, walkable.read
        self.named: dict[str, nn.Module] = dict(model.named_modules())
        self.rounded: dict[str, Packed] = {}
        """What the quantized role computes with, where it differs from the source."""
        self._budget, self._outside = budget, set[int]()
        self._kept: dict[tuple[str, bool], mx.array] = {}
        usual = (nn.Linear.__call__, nn.Embedding.__call__)
        self._usual = {path for path, module in self.modules.items() if type(module).__call__ in usual}

    def in_use(self, eager: bool = False) -> AbstractContextManager[None]:
        """With `eager`, a large weight is multiplied slice by slice, at once. MLX would otherwise widen
        many slices side by side. It is not for gradients, which would keep every slice."""
        sites = [Site(*item) for item in self.modules.items()]
        heads = [product_site(path, m) for path, m in self.modules.items() if hasattr(m, "as_linear")]
        # MLX's CPU back end has no product for unquantized 16-bit experts.
        stacks = [site for site in sites if is_expert_stack(site.module)]
        return intercepted(stacks if self.stock else sites + heads, partial(self._apply, eager))

    def owns(self, array: mx.array) -> bool:
        return id(array) in self._outside

    def _ready(self, arrays: dict[str, mx.array]) -> None:
        for name, array in arrays.items():
            mx.eval(array)  # one at a time, so that no GPU work waits on the disk
            mx.eval(
                array := mx.contiguous(array)
            )  # or each product with half of a fused tensor would copy it
            arrays[name] = array
            narrow = not self.stock and mx.issubdtype(array.dtype, mx.floating)
            if narrow and name.removesuffix(".weight") not in self.modules:
                arrays[name] = array.astype(mx.float32)
        mx.eval(arrays)
        self.model.update(tree_unflatten(list(arrays.items())) if arrays else {})

    def load(self, path: str) -> None:
        own = tree_flatten(self.named[path].parameters(), f".{path}")
        self._ready(dict(self._read([path]) if self._read else own))

    def load_outside(self, blocks: Sequence[str]) -> None:
        """Load the tensors outside the blocks. Quantizable weights load only when they are called."""
        inside = tuple(f"{block}." for block in blocks)
        later = set() if self.stock else {f"{path}.weight" for path in self.modules}
        arrays = tree_flatten(self.model.parameters())
        self._ready({name: a for name, a in arrays if not name.startswith(inside) and name not in later})
        self._outside = {
            id(a) for name, a in tree_flatten(self.model.parameters()) if not name.startswith(inside)
        }

    def release(self, block: str) -> None:
        """Drop a block's weights, and keep their shapes."""
        module = self.named[block]
        module.update(shapes_only(module.parameters()))
        self.rounded = {path: p for path, p in self.rounded.items() if not path.startswith(f"{block}.")}
        self._kept.clear()

    def _values(self, path: str, rounded: bool, index: Any = None) -> mx.array:
        """A module's weight in float32, or the part of it at `index`."""
        if (path, rounded) not in self._kept:
            weight = self.modules[path].weight
            small = 4 * weight.size + sum(a.nbytes for a in self._kept.values()) <= self._budget.held
            keep = small and (index is None or is_expert_stack(self.modules[path]))
            part = slice(None) if keep or index is None else index
            values = decoded(self.rounded[path].map(lambda a: a[part])) if rounded else weight[part]
            if not keep:
                return values.astype(mx.float32)
            self._kept[path, rounded] = values.astype(mx.float32)
        return self._kept[path, rounded] if index is None else self._kept[path, rounded][index]

    def _apply(self, eager: bool, path: str, call: Call) -> Any:
        module, run, x = self.modules[path], getcurrent(), call.x
        rounded = getattr(run, "precision", None) is Precision.QUANTIZED and path in self.rounded
        values, stored = partial(self._values, path, rounded), module.weight
        mx.eval(stored)

        def part(index: int | slice, rows: mx.array) -> mx.array:
            y = _times(rows, partial(values, index))
            return y + module.bias[index] if "bias" in module else y

        if is_expert_stack(module):
            if not (experts := getattr(run, "experts", None)):
                return by_expert(x, call.indices, part).astype(x.dtype)
            if stand_ins() and stored.shape[-1] >= 32:
                chosen = np.repeat(list(experts), [own.stop - own.start for own in experts.values()])
                matrix = matrix_of(self.rounded[path] if rounded else stored)
                y = matrix.gathered_product(rows_of(x)[:, None], chosen)[:, 0]
                y = y + module.bias[mx.array(chosen)] if "bias" in module else y
            else:
                y = mx.concatenate([part(e, rows_of(x)[own]) for e, own in experts.items()])
            return y.reshape(*x.shape[:-1], -1)
        if path in self._usual and mx.issubdtype(x.dtype, mx.integer):
            return values(x)
        if path in self._usual and stored.size > self._budget.piece:
            step = max(1, self._budget.piece // stored.shape[1])
            parts = []
            for start in range(0, len(stored), step):
                parts.append(part(slice(start, start + step), x))
                mx.eval(parts[-1:] if eager else [])
            return mx.concatenate(parts, -1)
        module.weight = values()
        try:
            return call.run()
        finally:
            module.weight = stored

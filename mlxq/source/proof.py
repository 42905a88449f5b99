"""What `lossless` means for one module of a source."""

import mlx.core as mx

from mlxq.packing import Packed
from mlxq.solvers.exact import is_exact
from mlxq.source.checkpoint import Source


def is_lossless(source: Source, path: str, weight: mx.array, packed: Packed) -> bool:
    """Whether every device makes of `packed` what it makes of the source's module, whose floats are `weight`.

    An MLX source's own codes, scales and biases pass however a device rounds them.
    """
    if source.contents.format == "mlx" and (stored := source.stored(path, packed.grid)) is not None:
        own = stored.arrays()
        mx.eval(own)
        if all(mx.array_equal(own[name], array) for name, array in packed.arrays().items()):
            return True
    return is_exact(weight, packed)

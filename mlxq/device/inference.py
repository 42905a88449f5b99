"""A loaded model, made ready to generate on this device."""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.device import after_reads, on_cpu, on_cuda, stand_ins
from mlxq.grid import Grid
from mlxq.packing import Packed
from mlxq.progress import Progress, silent
from mlxq.upstream.blas import use_openblas


def make_runnable(model: nn.Module) -> nn.Module:
    """`model`, with its 1-bit modules lazily repacked at 2 bits if the device cannot multiply by them."""
    for module in model.modules() if on_cuda() else ():
        if "scales" in module and getattr(module, "bits", None) == 1:
            packed = Packed(Grid(1, module.group_size), module.weight, module.scales, module.biases)
            with after_reads():
                module.weight, module.bits = packed.at_two_bits().weight, 2
    return model


def prepare(model: nn.Module, progress: Progress = silent) -> None:
    """Bring a lazily loaded model into memory, in the form that generates fastest on this device."""
    arrays = [array for _, array in tree_flatten(make_runnable(model).parameters())]
    done, total = 0, sum(array.nbytes for array in arrays)
    # One at a time: GPU work that waits for a whole model to be read would trip Metal's watchdog.
    for array in arrays:
        mx.eval(array)
        progress("Loading", done := done + array.nbytes, total)
    if on_cpu():
        use_openblas()
    if stand_ins():
        from mlxq.device.compiled.layers import use_compiled_products

        use_compiled_products(model)
    mx.clear_cache()

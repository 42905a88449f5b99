"""A quantized MLX folder: `weight`, `scales` and, in affine mode, `biases`."""

import mlx.core as mx

from mlxq.grid import AFFINE_BITS, AFFINE_GROUPS, FLOAT_MODES, Grid
from mlxq.packing import Packed
from mlxq.source.readers.encoded import FLOATS, Encoded, Headers, QuantConfig, Tensors
from mlxq.source.tensors import DTYPES

_AFFINE = [Grid(bits, size) for bits in AFFINE_BITS for size in AFFINE_GROUPS]
_FLOAT = [Grid(bits, size, mode) for mode, (bits, size) in FLOAT_MODES.items()]


def read(settings: QuantConfig, headers: Headers) -> dict[str, Encoded]:
    modules = [module for module in headers.stems(".scales") if f"{module}.weight" in headers.entries]
    return {f"{module}.weight": _weight(settings, headers, module) for module in modules}


def _grid(settings: QuantConfig, headers: Headers, module: str, grids: list[Grid]) -> Grid:
    words, scales = headers.need(f"{module}.weight", ("U32",)), headers.entries[f"{module}.scales"].shape
    if len(words) < 2 or words[:-1] != scales[:-1]:
        raise headers.damaged(module, "has a weight and scales of different shapes")
    grids = [grid for grid in grids if words[-1] * 32 == scales[-1] * grid.group_size * grid.bits]
    own = settings.get(module)
    # Like mlx-lm, trust the module's width over the top-level default where it has no entry of its own.
    if not isinstance(own, dict) and (shape := headers.shapes().get(f"{module}.weight")):
        grids = [grid for grid in grids if grid.group_size * scales[-1] == shape[-1]]
    else:
        stated = own if isinstance(own, dict) else settings
        mode = stated.get("mode") or "affine"
        bits, size = FLOAT_MODES.get(mode, (4, 64))
        grid = Grid(stated.get("bits") or bits, stated.get("group_size") or size, mode)
        if grid not in _AFFINE + _FLOAT:
            raise headers.unsupported(f"MLX weights of {grid.entry()}")
        grids = [known for known in grids if known == grid]
    if len(grids) != 1:
        raise headers.damaged(module, "does not have the bits and group size that the config gives it")
    return grids[0]


def _weight(settings: QuantConfig, headers: Headers, module: str) -> Encoded:
    if f"{module}.global_scale" in headers.entries:
        raise headers.unsupported(f"MLX nvfp4 with a global_scale ({module})")
    shape = headers.need(f"{module}.scales", (*FLOATS, "U8"))
    kind = headers.entries[f"{module}.scales"].dtype
    affine = kind in FLOATS
    if affine and headers.need(f"{module}.biases", (kind,)) != shape:
        raise headers.damaged(module, "has scales and biases of different shapes")
    grid = _grid(settings, headers, module, _AFFINE if affine else _FLOAT)
    parts = tuple(f"{module}.{part}" for part in ("weight", "scales", "biases")[: 2 + affine])

    def packed(tensors: Tensors, dtype: mx.Dtype) -> Packed:
        return Packed(grid, *(tensors[part] for part in parts))

    def decode(tensors: Tensors) -> mx.array:
        dtype = DTYPES[kind] if affine else mx.float32
        return packed(tensors, dtype).dequantize(dtype)

    shape = (*shape[:-1], shape[-1] * grid.group_size)
    return Encoded(f"MLX {grid}", shape, parts, decode, grid, packed, kind if affine else None)

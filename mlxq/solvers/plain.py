"""Plain rounding: `mx.quantize`'s grid, with each code chosen against the scale as it is stored."""

import mlx.core as mx

from mlxq.device.kernels import decoded, evaluate_each
from mlxq.device.rounding import all_finite, round_groups
from mlxq.grid import Grid
from mlxq.packing import Packed, concatenate
from mlxq.upstream.blas import use_openblas

CHUNK = 1 << 20
"""Weights worked on at once."""


def row_chunks(array: mx.array, width: int | None = None, size: int = CHUNK) -> list[mx.array]:
    """The rows of [..., K] in pieces of about `size` weights, a row standing for `width` of them."""
    rows = array.reshape(-1, array.shape[-1])
    step = max(1, size // (width or array.shape[-1]))
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def nonzero(x: mx.array) -> mx.array:
    """`x` as a divisor: 1 where it is 0."""
    return x + (x == 0)


def range_grid(low: mx.array, high: mx.array, grid: Grid) -> tuple[mx.array, mx.array]:
    """The scale and bias that `mx.quantize` gives a group with this range, or full-range symmetric ones."""
    from_low = mx.abs(low) > mx.abs(high)
    edge = mx.where(from_low, low, high)
    if grid.symmetric:
        return edge / -(2 ** (grid.bits - 1)), edge
    if grid.integer_zero:
        low, high = mx.minimum(low, 0), mx.maximum(high, 0)
    scale = mx.maximum((high - low) / grid.top, 1e-7)
    if grid.bits == 1 or grid.integer_zero:
        return scale, low
    scale = mx.where(from_low, scale, -scale)
    steps = mx.round(edge / scale)  # stretching the scale to a whole number of steps puts 0 on the grid
    return mx.where(steps != 0, edge / nonzero(steps), scale), mx.where(steps != 0, edge, 0)


def zero_point(scale: mx.array, bias: mx.array, grid: Grid) -> mx.array | None:
    """The code that stands for 0, on a grid that must have one."""
    if grid.symmetric:
        return mx.array(2.0 ** (grid.bits - 1))
    return mx.clip(mx.round(-bias / nonzero(scale)), 0, grid.top) if grid.integer_zero else None


def stored_dtype(grid: Grid, dtype: mx.Dtype) -> mx.Dtype:
    """The dtype of the scales and biases of a weight in `dtype`."""
    return mx.float32 if grid.integer_zero else dtype


def as_stored(scale: mx.array, bias: mx.array, grid: Grid, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """Scale and bias as a weight in `dtype` stores them, in float32."""
    zero = zero_point(scale, bias, grid)
    scale = scale.astype(mx.float16 if grid.integer_zero else dtype).astype(mx.float32)
    bias = bias if zero is None else scale * -zero
    return scale, bias.astype(stored_dtype(grid, dtype)).astype(mx.float32)


def finite_groups(scales: mx.array, biases: mx.array, grid: Grid) -> mx.array:
    """Whether each group's largest code dequantizes to a finite value, in the dtype of its scale."""
    return mx.isfinite(scales * grid.top + biases)


def _square_sum(x: mx.array) -> mx.array:
    """Over the last axis. A product is several times faster than a reduction on the CPU."""
    return (x * x) @ mx.ones((x.shape[-1], 1))


def _error_and_norm(rows: mx.array, packed: Packed) -> mx.array:
    w = rows.astype(mx.float32)
    return mx.stack([_square_sum(decoded(packed) - w).sum(), _square_sum(w).sum()])


_Part = tuple[dict[str, mx.array], mx.array]
"""The packed tensors of some rows, and their squared error and norm."""


def _round_affine(rows: mx.array, grid: Grid) -> _Part:
    def fit(low: mx.array, high: mx.array) -> tuple[mx.array, mx.array]:
        return as_stored(*range_grid(low, high, grid), grid, rows.dtype)

    words, scale, bias, sums = round_groups(rows.reshape(-1, grid.group_size), fit, grid.bits)
    stored = (a.astype(stored_dtype(grid, rows.dtype)) for a in (scale, bias))
    return Packed(grid, words, *stored).map(lambda a: a.reshape(len(rows), -1)).arrays(), sums


def _round_float(rows: mx.array, grid: Grid) -> _Part:
    packed = Packed(grid, *mx.quantize(rows, **grid.entry()))
    return packed.arrays(), _error_and_norm(rows, packed)


def round_plain(weight: mx.array, grid: Grid) -> tuple[Packed, float]:
    """Quantize a weight [..., K]. Also returns its squared error over its squared norm."""
    use_openblas()
    mx.eval(chunks := row_chunks(weight, size=4 * CHUNK))
    round_rows = _round_affine if grid.mode == "affine" else _round_float
    parts = evaluate_each(lambda rows: round_rows(rows, grid), chunks)
    packed = concatenate([Packed(grid, **arrays) for arrays, _ in parts])
    error, norm = mx.stack([sums for _, sums in parts]).sum(0)
    return packed.map(lambda a: a.reshape(*weight.shape[:-1], -1)), float(error / nonzero(norm))


def paired_chunks(weight: mx.array, packed: Packed) -> list[tuple[mx.array, Packed]]:
    """The same rows of a weight and of its quantized form, a bounded number at a time."""
    pieces = {name: row_chunks(array, weight.shape[-1]) for name, array in packed.arrays().items()}
    mx.eval(pieces, chunks := row_chunks(weight))
    return [
        (rows, Packed(packed.grid, **{n: p[i] for n, p in pieces.items()})) for i, rows in enumerate(chunks)
    ]


def relative_error(weight: mx.array, packed: Packed) -> float:
    """The squared error of `packed` over the squared norm of `weight`."""
    sums = evaluate_each(lambda pair: _error_and_norm(*pair), paired_chunks(weight, packed))
    error, norm = mx.stack(sums).sum(0)
    return float(error / nonzero(norm))


def is_finite(array: mx.array) -> bool:
    """No NaN or infinity."""
    return not mx.issubdtype(array.dtype, mx.floating) or not array.size or all_finite(array)


def overflows(packed: Packed) -> bool:
    """Whether a code would dequantize to infinity in the dtype of the scales."""
    if packed.biases is None:
        return False
    if packed.scales.dtype != mx.float16:
        return not (is_finite(packed.scales) and is_finite(packed.biases))
    return not is_finite(packed.scales * packed.grid.top + packed.biases)

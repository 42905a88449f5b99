"""Calibrated rounding: the codes, scales and biases that best keep a layer's outputs.

docs/method.md gives the method. Inside, a weight is transposed and its columns are in rounding order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlxq.grid import Grid
from mlxq.packing import Packed, concatenate, pack
from mlxq.solvers.groups import fit_grid, least_squares, sweep
from mlxq.solvers.hessian import DAMPING, Factored, factor, take_rows
from mlxq.solvers.plain import as_stored, overflows, round_plain

REPAIR = 0.4
"""How much of the error in its inputs a layer sets out to undo."""

RESTORE = 0.7
"""How much of the shrinking of its output a layer undoes, as a share of its logarithm."""

MOST_BITS = 6
"""At more bits than this, plain rounding loses too little for calibration to matter."""

BANDS = 6
"""Under an output metric, rows are rounded in this many turns."""

OUTPUT_DAMPING = 0.1
"""Added to the diagonal of an output metric, as a share of that diagonal."""

_MOST_WEIGHTS = 1 << 25
"""A large head goes through in pieces of about this size."""

_GAIN_ROWS = 32
_WHOLE_GAIN = 0.99
"""Above this, rounding the scales and biases again would cost more than the stretch gives."""


@dataclass
class Rounding:
    """Per group, in rounding order: codes [E, G, N], scales and biases [E, 1, N]. `loss` is [E, 1, N]."""

    codes: list[mx.array]
    scales: list[mx.array]
    biases: list[mx.array]
    loss: mx.array

    def values(self) -> mx.array:
        return mx.concatenate(
            [c * s + b for c, s, b in zip(self.codes, self.scales, self.biases, strict=True)], 1
        )


@dataclass(frozen=True)
class Solution:
    packed: Packed
    """[E, N, K]"""
    loss: mx.array
    """[E, N]: each row's objective."""
    plain_loss: mx.array
    """[E, N]: the same for plain rounding."""

    @staticmethod
    def join(parts: Sequence["Solution"]) -> "Solution":
        """Along the rows."""
        losses = mx.concatenate([p.loss for p in parts], 1), mx.concatenate([p.plain_loss for p in parts], 1)
        return Solution(concatenate([part.packed for part in parts], 1), *losses)

    def take(self, rows: slice | mx.array) -> "Solution":
        return Solution(
            self.packed.map(lambda a: mx.contiguous(a[:, rows])), self.loss[:, rows], self.plain_loss[:, rows]
        )


def feed_back(target: mx.array, upper: mx.array, grid: Grid, top: mx.array, dtype: mx.Dtype) -> Rounding:
    """GPTQ on `target` [E, K, N], fitting each group's grid when its turn comes."""
    size = grid.group_size
    pivots = mx.diagonal(upper, 0, 1, 2)[..., None]
    feedback = mx.contiguous((upper / pivots).swapaxes(1, 2))
    importance = 1 / (pivots * pivots)
    result = Rounding([], [], [], mx.zeros_like(target[:, :1]))
    for start in range(0, upper.shape[1], size):
        group = slice(start, start + size)
        v = mx.contiguous(target[:, :size])
        scale, bias = as_stored(*fit_grid(v, importance[:, group], grid, top), grid, dtype)
        scale = _usable(scale, dtype)
        codes, change = sweep((v - bias) / scale, feedback[:, group, group], top)
        change = change * scale
        if target.shape[1] > size:
            target = mx.addmm(target[:, size:], feedback[:, start + size :, group], change)
        result.loss = result.loss + importance[:, group].swapaxes(1, 2) @ (change * change)
        result.codes.append(codes)
        result.scales.append(scale)
        result.biases.append(bias)
        mx.eval(target, codes, result.loss)
    return result


def _usable(scale: mx.array, dtype: mx.Dtype) -> mx.array:
    """A constant group has no scale. The least one that `dtype` holds lets it be divided by."""
    return mx.where(scale == 0, 2.0**-24 if dtype == mx.float16 else 2.0**-60, scale)


def refine(
    result: Rounding, target: mx.array, h: mx.array, grid: Grid, top: mx.array, dtype: mx.Dtype
) -> None:
    """Per group, refit the grid under the full `h` and sweep the codes once. A row keeps what helps."""
    residual = target - result.values()
    for g, (codes, scale, bias) in enumerate(zip(result.codes, result.scales, result.biases, strict=True)):
        group = slice(g * grid.group_size, (g + 1) * grid.group_size)
        local = mx.contiguous(h[:, group, group])
        diagonal = mx.diagonal(local, 0, 1, 2)[..., None]
        ones = local.sum(1, keepdims=True)
        slope = h[:, group] @ residual
        weighted = local @ codes
        pull = slope + weighted * scale + ones.swapaxes(1, 2) * bias
        new_scale, new_bias = as_stored(*least_squares(codes, weighted, ones, pull, grid)[:2], grid, dtype)
        new_scale = _usable(new_scale, dtype)
        position = codes + ((pull - ones.swapaxes(1, 2) * new_bias) / new_scale - weighted) / diagonal
        new_codes, _ = sweep(position, -local / diagonal, top, codes)
        step = new_codes * new_scale - codes * scale + (new_bias - bias)
        saving = (step * (2 * slope - local @ step)).sum(1, keepdims=True)
        better = saving > 0
        result.codes[g] = codes + (new_codes - codes) * better
        result.scales[g], result.biases[g] = (
            mx.where(better, new_scale, scale),
            mx.where(better, new_bias, bias),
        )
        result.loss = result.loss - saving * better
        residual[:, group] = residual[:, group] - step * better
        mx.eval(residual, result.codes[g], result.scales[g], result.biases[g], result.loss)


def _packed(result: Rounding, order: mx.array, grid: Grid, dtype: mx.Dtype) -> Packed:
    columns = mx.argsort(order, -1)
    groups = columns[:, :: grid.group_size] // grid.group_size
    codes = take_rows(mx.concatenate([c.astype(mx.uint8) for c in result.codes], 1), columns)
    scales, biases = (
        mx.contiguous(take_rows(mx.concatenate(parts, 1), groups).swapaxes(1, 2)).astype(dtype)
        for parts in (result.scales, result.biases)
    )
    return Packed(grid, pack(codes.swapaxes(1, 2), grid.bits), scales, biases)


def in_order(weight: mx.array, factored: Factored) -> mx.array:
    """A weight [E, N, K] as float32 [E, K, N], its columns in rounding order."""
    return take_rows(weight.swapaxes(1, 2), factored.order).astype(mx.float32)


def _round(weight: mx.array, target: mx.array, factored: Factored, grid: Grid) -> Solution:
    """Round towards `target`. A row on which plain rounding of `weight` comes closer gets plain rounding."""
    dtype, top = weight.dtype, mx.array(float(grid.top))
    result = feed_back(target, factored.upper, grid, top, dtype)
    refine(result, target, factored.damped, grid, top, dtype)
    packed, loss = _packed(result, factored.order, grid, dtype), result.loss[:, 0]
    plain, _ = round_plain(weight, grid)
    miss = target - in_order(plain.decode(), factored)
    plain_loss = (miss * (factored.damped @ miss)).sum(1)
    better = (loss <= plain_loss) & (not overflows(packed))
    if not better.all():
        rows = {
            name: mx.where(better[..., None], a, plain.arrays()[name]) for name, a in packed.arrays().items()
        }
        packed, loss = Packed(grid, **rows), mx.where(better, loss, plain_loss)
    mx.eval(packed.arrays(), loss)
    return Solution(packed, loss, plain_loss)


def _round_rows_in_turn(
    weight: mx.array, target: mx.array, factored: Factored, grid: Grid, metric: mx.array
) -> Solution:
    """Error feedback across rows too: each band of rows makes up for the bands before it, under `metric`."""
    rows = factor((metric + OUTPUT_DAMPING * mx.diag(mx.diagonal(metric)))[None], 1, 1e-4)
    order, upper = rows.order[0], rows.upper[0]
    weight, target = weight[:, order], target.swapaxes(1, 2)[:, order]
    parts, step = [], -(-len(order) // BANDS)
    for start in range(0, len(order), step):
        band = slice(start, start + step)
        parts.append(_round(weight[:, band], mx.contiguous(target[:, :step].swapaxes(1, 2)), factored, grid))
        if target.shape[1] > step:
            change = in_order(parts[-1].packed.decode(), factored).swapaxes(1, 2) - target[:, :step]
            inverse = mx.linalg.tri_inv(upper[band, band], upper=True, stream=mx.Device(mx.cpu))
            target = target[:, step:] + (inverse @ upper[band, start + step :]).T @ change
    return Solution.join(parts).take(mx.argsort(order))


def solve(
    weight: mx.array,
    h: mx.array,
    drift: mx.array | None,
    grid: Grid,
    metric: mx.array | None = None,
    damping: float = DAMPING,
) -> Solution:
    """Quantize weights [E, N, K] whose inputs X have `h` = XᵀX, and `drift` = Xᵀ(X₀ − X) to the source's X₀.

    `metric` [N, N] says what an error in the outputs costs. With none, the rows are independent.
    """
    factored = factor(h, grid.group_size, damping)
    parts, step = [], max(h.shape[-1], _MOST_WEIGHTS // h.shape[-1])
    for start in range(0, weight.shape[1], step):
        rows = slice(start, start + step)
        target = in_order(weight[:, rows], factored)
        if drift is not None:
            pull = take_rows(drift, factored.order) @ weight[:, rows].astype(mx.float32).swapaxes(1, 2)
            target = mx.addmm(target, factored.upper.swapaxes(1, 2), factored.upper @ pull, alpha=REPAIR)
        mx.eval(target)
        if metric is None:
            parts.append(_round(weight[:, rows], target, factored, grid))
        else:
            parts.append(_round_rows_in_turn(weight[:, rows], target, factored, grid, metric[rows, rows]))
    return Solution.join(parts)


def output_gain(weight: mx.array, packed: Packed, h: mx.array) -> mx.array:
    """How much of the source's output each expert passes on, from a sample of rows: [E]. 1 is all."""
    rows = slice(None, None, max(1, weight.shape[1] // _GAIN_ROWS))
    source = weight[:, rows].astype(mx.float32)
    output = source @ h
    whole = (source * output).sum((1, 2))
    return mx.where(whole > 0, (packed.map(lambda a: a[:, rows]).decode() * output).sum((1, 2)) / whole, 1)


def restore_gain(packed: Packed, gain: mx.array) -> Packed:
    """Stretch each expert's grids, to give back `RESTORE` of what its `gain` [E] lacks.

    The least squared error shrinks an output. Unlike noise, that points the same way in every layer.
    """
    assert packed.biases is not None
    stretch = mx.where(gain < _WHOLE_GAIN, mx.maximum(gain, 0.5) ** -RESTORE, 1)[:, None, None]
    stretched = ((a * stretch).astype(a.dtype) for a in (packed.scales, packed.biases))
    restored = Packed(packed.grid, packed.weight, *stretched)
    return packed if overflows(restored) else restored


def trial_errors(
    weight: mx.array, h: mx.array, group_size: int, bits: Sequence[int], damping: float
) -> list[mx.array]:
    """What `solve` would add to a few rows [E, R, K] at each number of bits, all in one sweep."""
    factored, grid = factor(h, group_size, damping), Grid(max(bits), group_size)
    target = mx.tile(in_order(weight, factored), (1, 1, len(bits)))
    top = mx.repeat(mx.array([2.0**b - 1 for b in bits]), weight.shape[1])
    result = feed_back(target, factored.upper, grid, top, weight.dtype)
    refine(result, target, factored.damped, grid, top, weight.dtype)
    errors = take_rows(result.values() - target, mx.argsort(factored.order, -1))
    return mx.split(errors.swapaxes(1, 2), len(bits), 1)

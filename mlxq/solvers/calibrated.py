"""Calibrated rounding: the codes, scales and biases that best keep a layer's outputs.

docs/method.md gives the method. Inside, a weight [E, N, K] is transposed to [E, K, N].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from mlxq.device.kernels import addmm, decoded
from mlxq.grid import Grid
from mlxq.packing import Packed, concatenate, pack
from mlxq.solvers.groups import COARSE_BITS, Group, nearest, refiner, rounder
from mlxq.solvers.hessian import DAMPING, Factor, Factored, Leaf, factor, feed_back, middle, take_rows
from mlxq.solvers.plain import as_stored, finite_groups, nonzero, range_grid, stored_dtype

REPAIR = 0.4
"""How much of the error in its inputs a layer sets out to undo."""

RESTORE = 0.7
"""How much of the shrinking of its output a layer undoes, as a share of its logarithm."""

MOST_BITS = 6
"""At more bits than this, plain rounding loses too little for calibration to matter."""

BANDS = 6
"""Under an output metric, rows are rounded in at least this many turns."""

OUTPUT_DAMPING = 0.1
"""Added to the diagonal of an output metric, as a share of that diagonal."""

_GAIN_ROWS = 32
_WHOLE_GAIN = 0.99
"""Above this, rounding the scales and biases again would cost more than the stretch gives."""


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
        """Concatenate solutions along their rows."""
        losses = mx.concatenate([p.loss for p in parts], 1), mx.concatenate([p.plain_loss for p in parts], 1)
        return Solution(concatenate([part.packed for part in parts], 1), *losses)

    def take(self, rows: slice | mx.array) -> "Solution":
        return Solution(
            self.packed.map(lambda a: mx.contiguous(a[:, rows])), self.loss[:, rows], self.plain_loss[:, rows]
        )


def _joined(groups: Sequence[Group]) -> Group:
    codes, scales, biases = (mx.concatenate(parts, 1) for parts in zip(*groups, strict=True))
    return codes, scales, biases


def _values(codes: mx.array, scales: mx.array, biases: mx.array) -> mx.array:
    """Dequantize codes [E, K, N] with scales and biases [E, K / G, N]."""
    return (mx.unflatten(codes, 1, (scales.shape[1], -1)) * scales[:, :, None] + biases[:, :, None]).flatten(
        1, 2
    )


def _first_pass(
    target: mx.array, factored: Factored, grid: Grid, top: mx.array, dtype: mx.Dtype
) -> tuple[Group, mx.array]:
    """GPTQ, fitting each group's grid when its turn comes. Returns all groups, and the loss [E, 1, N]."""
    groups, losses = list[Group](), list[mx.array]()

    def round_group(block: Factor, values: mx.array) -> mx.array:
        assert isinstance(block, Leaf)
        group, rounded, loss = rounder(grid, dtype)(values, block.inverse, top)
        groups.append(group)
        losses.append(losses.pop() + loss if losses else loss)
        mx.async_eval(group, losses)
        return rounded

    feed_back(factored.factor, take_rows(target, factored.order), grid.group_size, round_group)
    columns = mx.argsort(factored.order, -1)
    places = columns[:, :: grid.group_size] // grid.group_size
    codes, scales, biases = _joined(groups)
    return (take_rows(codes, columns), take_rows(scales, places), take_rows(biases, places)), losses[0]


def _by_halves(
    refine: Callable[..., mx.array], size: int, h: mx.array, error: mx.array, pull: mx.array
) -> mx.array:
    """Replace each group's `error` in turn by `refine(its block of h, its error, the others' pull on it)`."""
    if h.shape[-1] == size:
        return refine(h, error, pull)
    a, b = slice(cut := middle(h.shape[-1], size)), slice(cut, None)
    first = _by_halves(refine, size, h[:, a, a], error[:, a], addmm(pull[:, a], h[:, a, b], error[:, b]))
    second = _by_halves(refine, size, h[:, b, b], error[:, b], addmm(pull[:, b], h[:, b, a], first))
    return mx.concatenate([first, second], 1)


def _refined(
    found: Group, error: mx.array, h: mx.array, shift: mx.array, refine: Callable[..., Any]
) -> tuple[Group, mx.array, mx.array]:
    """Refine each group in turn, under `h` + `shift`. Returns all groups, their error and the loss saved."""
    codes, scales, biases = found
    size, groups, savings = codes.shape[1] // scales.shape[1], list[Group](), list[mx.array]()
    damping = shift * mx.eye(size)

    def refine_group(h: mx.array, error: mx.array, pull: mx.array) -> mx.array:
        g, h = len(groups), h + damping
        old = codes[:, g * size : (g + 1) * size], scales[:, g : g + 1], biases[:, g : g + 1]
        group, error, saving = refine(old, error, addmm(pull, h, error), h)
        groups.append(group)
        savings.append(savings.pop() + saving if savings else saving)
        mx.async_eval(group, error, savings)
        return error

    mx.eval(error)
    error = _by_halves(refine_group, size, h, error, mx.broadcast_to(mx.zeros(()), error.shape))
    return _joined(groups), error, savings[0]


def _round_columns(
    target: mx.array, h: mx.array, factored: Factored, grid: Grid, top: mx.array, dtype: mx.Dtype
) -> tuple[Group, mx.array]:
    """The first pass, then one or two that refine each group under the whole of `h`."""
    found, loss = _first_pass(target, factored, grid, top, dtype)
    error, refine = target - _values(*found), partial(refiner(grid, dtype), top=top)
    for _ in range(2 if grid.bits <= COARSE_BITS else 1):
        found, error, saving = _refined(found, error, h, factored.shift, refine)
        loss = loss - saving
    return found, loss[:, 0]


def _plain(weight: mx.array, grid: Grid, top: mx.array) -> Group:
    groups = mx.unflatten(weight, 1, (-1, grid.group_size))
    low, high = (end(groups, 2).astype(mx.float32) for end in (mx.min, mx.max))
    scales, biases = as_stored(*range_grid(low, high, grid), grid, weight.dtype)
    codes = nearest((groups - biases[:, :, None]) / nonzero(scales)[:, :, None], top)
    return codes.astype(mx.uint8).flatten(1, 2), scales, biases


def _round(weight: mx.array, target: mx.array, h: mx.array, factored: Factored, grid: Grid) -> Solution:
    """Round towards `target`. A row on which plain rounding of `weight` comes closer gets plain rounding."""
    dtype, top = stored_dtype(grid, weight.dtype), mx.array(float(grid.top))
    solved, loss = _round_columns(target, h, factored, grid, top, weight.dtype)
    mx.eval(solved, plain := _plain(weight, grid, top))
    mx.eval(miss := target - _values(*plain))
    plain_loss = (miss * (h @ miss + factored.shift * miss)).sum(1)
    better = (loss <= plain_loss) & finite_groups(solved[1].astype(dtype), solved[2].astype(dtype), grid).all(
        1
    )
    codes, scales, biases = (
        mx.contiguous(mx.where(better[:, None], a, b).swapaxes(1, 2))
        for a, b in zip(solved, plain, strict=True)
    )
    packed = Packed(grid, pack(codes, grid.bits), scales.astype(dtype), biases.astype(dtype))
    mx.eval(packed.arrays(), loss := mx.where(better, loss, plain_loss))
    return Solution(packed, loss, plain_loss)


def _round_rows_in_turn(
    weight: mx.array, target: mx.array, h: mx.array, factored: Factored, grid: Grid, metric: mx.array
) -> Solution:
    """Error feedback across rows too: each band of rows makes up for the bands before it, under `metric`."""
    rows = factor((metric + OUTPUT_DAMPING * mx.diag(mx.diagonal(metric)))[None], 1, 1e-4)
    order, parts = rows.order[0], list[Solution]()

    def round_band(block: Factor, values: mx.array) -> mx.array:
        start = sum(part.loss.shape[1] for part in parts)
        band = weight[:, :, order[start : start + block.size]]
        parts.append(_round(band, mx.contiguous(values.swapaxes(1, 2)), h, factored, grid))
        return decoded(parts[-1].packed)

    feed_back(rows.factor, target.swapaxes(1, 2)[:, order], len(order) // BANDS, round_band)
    return Solution.join(parts).take(mx.argsort(order))


def solve(
    weight: mx.array,
    h: mx.array,
    drift: mx.array | None,
    grid: Grid,
    metric: mx.array | None = None,
    damping: float = DAMPING,
    piece: int = 1 << 26,
    repair: mx.array | None = None,
) -> Solution:
    """Quantize weights [E, N, K] whose inputs X have `h` = XᵀX [E, K, K], `piece` weights of each at a time.

    `drift` is Xᵀ(X₀ − X) [E, K, K], for the source's inputs X₀, or that times Wᵀ [E, K, N] where N < K.
    `repair` is H⁻¹ times `drift` [K, K], if that is known. The target is W moved by `REPAIR` of it.
    `metric` [N, N] says what an error in the outputs costs. With none, the rows are independent.
    """
    factored, (_, count, width) = factor(h, grid.group_size, damping), weight.shape
    parts, step = [], -(-count // -(-count * width // piece))
    for start in range(0, count, step):
        rows = slice(start, start + step)
        part = mx.contiguous(weight[:, rows].swapaxes(1, 2))
        target = part.astype(mx.float32)
        if repair is not None:
            target = addmm(target, repair, target, REPAIR)
        elif drift is not None:
            pull = drift @ target if drift.shape[2] == width else drift[..., rows]
            target = target + REPAIR * factored.solve(pull)
        mx.eval(target)
        if metric is None:
            parts.append(_round(part, target, h, factored, grid))
        else:
            parts.append(_round_rows_in_turn(part, target, h, factored, grid, metric[rows, rows]))
    return Solution.join(parts)


def output_gain(weight: mx.array, packed: Packed, h: mx.array) -> mx.array:
    """How much of the source's output each expert passes on, from a sample of rows: [E]. 1 is all."""
    rows = slice(None, None, max(1, weight.shape[1] // _GAIN_ROWS))
    source = weight[:, rows].astype(mx.float32)
    output = source @ h
    whole = (source * output).sum((1, 2))
    return mx.where(whole > 0, (decoded(packed.map(lambda a: a[:, rows])) * output).sum((1, 2)) / whole, 1)


def _stretch(gain: mx.array) -> mx.array:
    return mx.where(gain < _WHOLE_GAIN, mx.maximum(gain, 0.5) ** -RESTORE, 1)[:, None, None]


def restore_gain(packed: Packed, gain: mx.array) -> tuple[Packed, mx.array]:
    """Stretch each expert's grids, to give back `RESTORE` of what its `gain` [E] lacks.

    The least squared error shrinks an output. Unlike noise, that points the same way in every layer.
    Also returns which experts [E] were left as they are, since the stretch would overflow.
    """
    assert packed.biases is not None
    grid, dtype = packed.grid, packed.scales.dtype
    stretched = as_stored(packed.scales * _stretch(gain), packed.biases * _stretch(gain), grid, dtype)
    scales, biases = (a.astype(dtype) for a in stretched)
    fits = finite_groups(scales, biases, grid).all((1, 2), keepdims=True)
    kept = mx.where(fits, scales, packed.scales), mx.where(fits, biases, packed.biases)
    return Packed(grid, packed.weight, *kept), ~fits.flatten()


def trial_errors(
    weight: mx.array, h: mx.array, group_size: int, bits: Sequence[int], damping: float
) -> list[mx.array]:
    """What `solve` and `restore_gain` would add to a few rows [E, R, K] at each width, in one sweep.

    Every width is solved as the finest is, so a coarse one's error comes out a little too large.
    """
    factored, grid = factor(h, group_size, damping), Grid(max(bits), group_size)
    target = mx.tile(weight.swapaxes(1, 2).astype(mx.float32), (1, 1, len(bits)))
    top = mx.repeat(mx.array([2.0**b - 1 for b in bits]), weight.shape[1])
    values = _values(*_round_columns(target, h, factored, grid, top, weight.dtype)[0]).swapaxes(1, 2)
    source, errors = weight.astype(mx.float32), []
    output = source @ h
    for rounded in mx.split(values, len(bits), 1):
        gain = (rounded * output).sum((1, 2)) / nonzero((source * output).sum((1, 2)))
        errors.append(rounded * _stretch(gain) - source)
    return errors

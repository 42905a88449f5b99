"""The Cholesky factor of a batch of Hessians, and error feedback through it.

The factor is built by halves, from matrix products and elementwise steps alone, so it stays on the GPU.
It is the upper triangular R with R Rᵀ = H. Arrays have a leading axis of E experts, which is 1 for a
dense module.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlxq.device import stand_ins
from mlxq.device.kernels import addmm
from mlxq.solvers.plain import nonzero

DAMPING = 0.01
"""Added to the diagonal, as a share of its mean."""

_ATTEMPTS = 8


@dataclass(frozen=True)
class Leaf:
    """A small diagonal block of R, held as its inverse [E, G, G]."""

    inverse: mx.array

    @property
    def size(self) -> int:
        return self.inverse.shape[-1]

    def solve(self, x: mx.array) -> mx.array:
        """R⁻¹x."""
        return self.inverse @ x

    def solve_transposed(self, x: mx.array) -> mx.array:
        """R⁻ᵀx."""
        return self.inverse.swapaxes(1, 2) @ x


@dataclass(frozen=True)
class Halves:
    """R = [[first, cornerᵀ], [0, second]]."""

    first: "Factor"
    second: "Factor"
    corner: mx.array

    @property
    def size(self) -> int:
        return sum(self.corner.shape[1:])

    def solve(self, x: mx.array) -> mx.array:
        cut = self.first.size
        last = self.second.solve(x[:, cut:])
        rest = addmm(x[:, :cut], self.corner.swapaxes(1, 2), last, alpha=-1.0)
        return mx.concatenate([self.first.solve(rest), last], 1)

    def solve_transposed(self, x: mx.array) -> mx.array:
        cut = self.first.size
        head = self.first.solve_transposed(x[:, :cut])
        rest = addmm(x[:, cut:], self.corner, head, alpha=-1.0)
        return mx.concatenate([head, self.second.solve_transposed(rest)], 1)


Factor = Leaf | Halves


def middle(size: int, step: int) -> int:
    """The multiple of `step` at which to halve `size`."""
    return -(-size // step) // 2 * step


def take_rows(x: mx.array, order: mx.array) -> mx.array:
    """x[e, order[e]] for x [E, K, ...]. Whole rows gather far faster than single values on the CPU."""
    offsets = mx.arange(len(x))[:, None] * x.shape[1]
    return mx.contiguous(x).flatten(0, 1)[order + offsets]


def _column_order(diagonal: mx.array, group_size: int) -> mx.array:
    """Groups by their most active column, and the columns of each by activity. Groups stay whole."""
    groups = diagonal.reshape(len(diagonal), -1, group_size)
    columns = mx.argsort(-groups, -1) + mx.arange(groups.shape[1])[:, None] * group_size
    return take_rows(columns, mx.argsort(-groups.max(-1), -1)).flatten(1)


@mx.compile
def _eliminate(h: mx.array) -> mx.array:
    """R⁻¹ for a small h, by elimination on [h, I], one kernel a column. NaN unless h is positive definite."""
    size = h.shape[-1]
    above = 1 - mx.tri(size)
    rows = mx.concatenate([h, mx.broadcast_to(mx.eye(size), h.shape)], -1)
    for j in reversed(range(1, size)):
        share = rows[:, :, j : j + 1] / rows[:, j : j + 1, j : j + 1] * above[:, j : j + 1]
        rows = rows - share * rows[:, j : j + 1]
    return rows[:, :, size:] * mx.rsqrt(mx.diagonal(rows, 0, 1, 2))[..., None]


def _inverse_factor(h: mx.array) -> mx.array:
    if stand_ins():
        from mlxq.device.compiled.solver import inverse_factor

        return inverse_factor(h)
    return _eliminate(h)


def _cholesky(h: mx.array, shift: mx.array, leaf: int) -> tuple[Factor, mx.array]:
    """The factor of h + shift · I, and a number [E] that is finite where that is positive definite."""
    if h.shape[-1] <= leaf:
        inverse = _inverse_factor(h + shift * mx.eye(h.shape[-1]))
        return Leaf(inverse), inverse.sum((1, 2))
    cut = middle(h.shape[-1], leaf)
    second, check = _cholesky(h[:, cut:, cut:], shift, leaf)
    corner = second.solve(h[:, cut:, :cut])
    rest = addmm(h[:, :cut, :cut], corner.swapaxes(1, 2), corner, alpha=-1.0)
    mx.async_eval(rest, check)
    first, other = _cholesky(rest, shift, leaf)
    return Halves(first, second, corner), check + other


@dataclass(frozen=True)
class Factored:
    order: mx.array
    """[E, K]: the column that is rounded first, second, and so on."""
    shift: mx.array
    """[E, 1, 1]: what was added to the diagonal."""
    factor: Factor
    """Of the damped Hessian, with rows and columns in `order`."""

    def solve(self, x: mx.array) -> mx.array:
        """H⁻¹x, for x [E, K, N] and the damped Hessian."""
        mx.eval(x := self.factor.solve(take_rows(x, self.order)))
        mx.eval(x := self.factor.solve_transposed(x))
        return take_rows(x, mx.argsort(self.order, -1))


def factor(h: mx.array, group_size: int, damping: float = DAMPING) -> Factored:
    """Factor h [E, K, K], with ten times the damping for each matrix that is not positive definite.

    Damping also covers dead columns, and a matrix of zeros becomes the identity.
    Raises FloatingPointError if no damping helps, which means that `h` is not finite.
    """
    diagonal = mx.diagonal(h, 0, 1, 2)
    order = _column_order(diagonal, group_size)
    shift = damping * nonzero(mx.abs(diagonal).mean(-1))[:, None, None]
    h = take_rows(take_rows(h, order).swapaxes(1, 2), order)
    for _ in range(_ATTEMPTS):
        found, check = _cholesky(h, shift, max(group_size, 32))
        sound = mx.isfinite(check)
        if sound.all():
            return Factored(order, shift, found)
        shift = mx.where(sound[:, None, None], shift, 10 * shift)
    raise FloatingPointError("its input statistics are not finite")


def feed_back(
    factor: Factor,
    target: mx.array,
    size: int,
    round_part: Callable[[Factor, mx.array], mx.array],
    carried: mx.array | None = None,
) -> mx.array:
    """GPTQ on `target` [E, K, N], in parts of at most `size` along K. Returns target − rounded.

    `round_part(block, values)` gets each part in turn, moved so as to make up for the errors of those
    before it, with its diagonal block of the factor. It returns the rounded values.
    """
    if isinstance(factor, Leaf) or factor.size <= size:
        moved = target if carried is None else target + factor.solve_transposed(carried)
        mx.async_eval(error := target - round_part(factor, moved))
        return error
    cut = factor.first.size
    first = feed_back(
        factor.first, target[:, :cut], size, round_part, None if carried is None else carried[:, :cut]
    )
    carried = factor.corner @ first if carried is None else addmm(carried[:, cut:], factor.corner, first)
    return mx.concatenate([first, feed_back(factor.second, target[:, cut:], size, round_part, carried)], 1)

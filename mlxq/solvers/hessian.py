"""The input statistics of a layer, damped, ordered and factored for error feedback."""

from dataclasses import dataclass

import mlx.core as mx

from mlxq.solvers.plain import nonzero

DAMPING = 0.01
"""Added to the diagonal, as a share of its mean."""

_ATTEMPTS = 8


def take_rows(x: mx.array, order: mx.array) -> mx.array:
    """x[e, order[e]] for x [E, K, ...]. Whole rows gather far faster than single values on the CPU."""
    offsets = mx.arange(len(x))[:, None] * x.shape[1]
    return mx.contiguous(x).flatten(0, 1)[order + offsets]


def _column_order(diagonal: mx.array, group_size: int) -> mx.array:
    """Groups by their most active column, and the columns of each by activity. Groups stay whole."""
    groups = diagonal.reshape(len(diagonal), -1, group_size)
    columns = mx.argsort(-groups, -1) + mx.arange(groups.shape[1])[:, None] * group_size
    return take_rows(columns, mx.argsort(-groups.max(-1), -1)).flatten(1)


def _is_factor(lower: mx.array, h: mx.array) -> mx.array:
    """MLX returns finite garbage for a matrix that is not positive definite, so the product is probed."""
    probe = mx.cos(mx.arange(h.shape[-1], dtype=mx.float32))[:, None]
    expected = h @ probe
    residual = mx.abs(lower @ (lower.swapaxes(-1, -2) @ probe) - expected).sum((1, 2))
    return (residual <= 1e-2 * mx.abs(expected).sum((1, 2))) & (mx.diagonal(lower, 0, 1, 2) > 0).all(-1)


@dataclass(frozen=True)
class Factored:
    """A batch of E damped Hessians, with rows and columns in `order`."""

    order: mx.array
    """[E, K]: the column that is rounded first, second, and so on."""
    damped: mx.array
    """[E, K, K]"""
    upper: mx.array
    """[E, K, K]: upper triangular, and `upper.T @ upper` is the inverse of `damped`."""


def factor(h: mx.array, group_size: int, damping: float = DAMPING) -> Factored:
    """Factor h [E, K, K], with ten times the damping for each matrix on which Cholesky fails.

    Damping also covers dead columns, and a matrix of zeros becomes the identity.
    Raises FloatingPointError if no damping helps, which means that `h` is not finite.
    """
    diagonal = mx.diagonal(h, 0, 1, 2)
    order = _column_order(diagonal, group_size)
    h = take_rows(take_rows(h, order).swapaxes(1, 2), order)
    shift = damping * nonzero(mx.abs(diagonal).mean(-1))
    for _ in range(_ATTEMPTS):
        damped = h + shift[:, None, None] * mx.eye(h.shape[-1])
        # The inverse of the factor of the reversed matrix, reversed, saves a second factorization.
        backwards = mx.contiguous(damped[:, ::-1, ::-1])
        mx.eval(backwards)
        lower = mx.linalg.cholesky(backwards, stream=mx.Device(mx.cpu))
        mx.eval(lower)
        sound = _is_factor(lower, backwards)
        if sound.all():
            inverse = mx.linalg.tri_inv(lower, stream=mx.Device(mx.cpu))
            mx.eval(inverse)
            return Factored(order, damped, mx.contiguous(inverse[:, ::-1, ::-1]))
        shift = mx.where(sound, shift, 10 * shift)
    raise FloatingPointError("its input statistics are not finite")

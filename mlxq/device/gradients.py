"""What a backward pass through mlx-lm's models needs on Metal."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import mlx.core as mx
from mlx_lm.models import gated_delta

_UNFUSED_ATTENTION = "MLX_SDPA_VJP_FALLBACK"

_stock_gated_delta = gated_delta.gated_delta_ops


def _gated_delta(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    state: mx.array | None = None,
    mask: mx.array | None = None,
) -> tuple[mx.array, mx.array]:
    """MLX's own operation, whose backward is one kernel. mlx-lm's loop keeps a state for every token."""
    if g.ndim > 3 or mask is not None:
        return _stock_gated_delta(q, k, v, g, beta, state, mask)
    y, state = mx.fast.gated_delta_update(q, k, v, g, beta, state)
    return y, state


@contextmanager
def with_gradients() -> Iterator[None]:
    """Within this, models use only operations whose backward works on every device.

    Metal's fused attention fails backwards on sinks and on eight queries or fewer, and mlx-lm's own Metal
    kernels have no backward at all.
    """
    with ExitStack() as stack:
        stack.callback(mx.config.update, _UNFUSED_ATTENTION, int(os.environ.get(_UNFUSED_ATTENTION, 0)))
        stack.enter_context(patch.dict(os.environ, {_UNFUSED_ATTENTION: "1"}))
        mx.config.update(_UNFUSED_ATTENTION, 1)
        stack.enter_context(patch.object(mx.metal, "is_available", lambda: False))
        stack.enter_context(patch.object(gated_delta, "gated_delta_ops", _gated_delta))
        yield

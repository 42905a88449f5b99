"""The KL divergence of one model's predictions from another's."""

import mlx.core as mx


def kl_divergence(p: mx.array, log_p: mx.array, log_q: mx.array) -> mx.array:
    """KL(p ‖ q) for each row of [T, V]. A model may give the padding of its vocabulary a logit of -inf."""
    return mx.where(p == 0, 0, p * (log_p - log_q)).sum(-1)

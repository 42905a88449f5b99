"""The statistics that the solver gets."""

import mlx.core as mx
import numpy as np

from mlxq.walk.budget import Budget, Resources
from mlxq.walk.statistics import PRIOR_TOKENS, map_layer_stats
from mlxq.walk.walkable import InputRows, Linears


def test_an_expert_that_sees_no_token_has_the_hessian_of_all_tokens():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(4000, 32)) @ rng.normal(size=(32, 32))).astype(np.float32)
    every = InputRows(0, mx.array(x), None, None, slice(len(x)))
    linears = Linears(
        {"up": mx.ones((2, 8, 32))}, lambda *_: iter([[every]]), counts=[4000, 0], unrouted=every
    )
    (hessians,) = map_layer_stats(lambda stats: stats.hessian, linears, [0, 1], Resources(Budget(1 << 30)))
    expected = PRIOR_TOKENS * x.T @ x / len(x)
    assert np.linalg.norm(hessians[1] - expected) < 0.05 * np.linalg.norm(expected)

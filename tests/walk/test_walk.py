"""The walk shows each module the inputs that a plain forward pass gives it, whatever the budget."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from models import ARCHITECTURES, make_model

from mlxq.grid import Grid
from mlxq.methods.blockwise import calibrate
from mlxq.progress import silent
from mlxq.solvers.plain import round_plain
from mlxq.source.checkpoint import Source
from mlxq.walk.blocks import Walk
from mlxq.walk.budget import Budget, Resources, expert_bytes
from mlxq.walk.hooks import Site, intercepted
from mlxq.walk.language import EmbedAndHead, walkable_source
from mlxq.walk.schedule import schedule
from mlxq.walk.statistics import EXPERT_ERROR_WEIGHT, MAX_NORM_RATIO, PRIOR_TOKENS, map_layer_stats, shrunk
from mlxq.walk.walkable import Batch, Walkable

WINDOWS = mx.array(np.random.default_rng(0).integers(0, 320, (4, 24)))
BATCHES = [Batch(WINDOWS[:1]), Batch(WINDOWS[1:3]), Batch(WINDOWS[3:])]
AMPLE, SCANT = Resources(Budget(1 << 30)), Resources(Budget(100_000))
"""With `SCANT`, most states wait on disk, no activation is held, and weights are used in pieces."""


def plain_pass(source, rounded, paths):
    """The logits of mlx-lm's model in float32, and the calls of `paths`."""
    model, calls = source.load(), {}
    model.load_weights(
        [(f"{path}.weight", packed.decode()) for path, packed in rounded.items()], strict=False
    )
    model.set_dtype(mx.float32)
    modules = dict(model.named_modules())
    with intercepted(
        [Site(path, modules[path]) for path in paths], lambda p, c: calls.setdefault(p, c).run()
    ):
        return model(WINDOWS), calls


def flat(x):
    return np.asarray(x).reshape(-1, x.shape[-1])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_both_roles_equal_a_plain_forward_pass(tmp_path, architecture):
    source = Source(make_model(tmp_path, architecture))
    traced, weights = schedule(walkable_source(source)), source.weights()
    inside = [path for path in traced.first_with_input if traced.owners[path]]
    rounded = {path: round_plain(weights[f"{path}.weight"], Grid(4, 32))[0] for path in inside}
    dense = [path for path in inside if weights[f"{path}.weight"].ndim == 2]
    (logits, theirs), (_, ours) = plain_pass(source, {}, dense), plain_pass(source, rounded, dense)
    for resources in (AMPLE, SCANT):
        walk, seen = Walk(traced, BATCHES, resources, dense, compare=True), []
        ends = EmbedAndHead(walk.weights.model)
        with walk:
            walk.weights.rounded |= rounded
            for stop in (stop for _ in walk for stop in walk.linears()):
                rows = [part for piece in stop.rows([0], False) for part in piece]
                for path in stop.weights:
                    seen.append(path)
                    assert np.allclose(mx.concatenate([r.x for r in rows]), flat(ours[path].x), atol=2e-3)
                    assert np.allclose(
                        mx.concatenate([r.source for r in rows]), flat(theirs[path].x), atol=2e-3
                    )
            assert np.allclose(
                ends.logits(mx.concatenate([*map(ends.rows, walk.outputs())])), flat(logits), atol=2e-3
            )
            assert np.allclose(mx.concatenate(list(walk.results())), logits, atol=2e-3)
        assert sorted(seen) == sorted(dense)


def weighted_moments(x, source, weights):
    energy = (x * x).sum(1)
    weights = weights * np.minimum(1, MAX_NORM_RATIO * np.median(energy) / energy)
    return x.T @ (x * weights[:, None]), x.T @ ((source - x) * weights[:, None])


def test_an_experts_statistics_are_those_of_its_tokens_weighted_by_the_router(tmp_path):
    source = Source(make_model(tmp_path, "granitemoe"))
    moe, first = "model.layers.0.block_sparse_moe", "model.layers.0.self_attn.o_proj"
    gate, up, down = (f"{moe}.switch_mlp.{name}_proj" for name in ("gate", "up", "down"))
    weights = source.weights()
    rounded = {path: round_plain(weights[f"{path}.weight"], Grid(3, 32))[0] for path in (first, gate, up)}
    x0, x = (flat(plain_pass(source, own, [moe])[1][moe].x) for own in ({}, rounded))
    scores = x @ np.asarray(weights[f"{moe}.router.layer.weight"].astype(mx.float32)).T
    scores = np.where(scores >= np.sort(scores)[:, -2:-1], np.exp(scores), 0)
    scores *= 2 / scores.sum(1, keepdims=True)

    def neurons(x, gate, up):
        return x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T)

    with Walk(schedule(walkable_source(source)), BATCHES, SCANT, [down], compare=True) as walk:
        walk.weights.rounded |= rounded
        next(stages := iter(walk))
        (stop,) = walk.linears()
        found = map_layer_stats(lambda inputs: inputs, stop, range(4), SCANT)
        stages.close()
    assert list(stop.counts) == (scores > 0).sum(0).tolist() and len(found) == 4
    for e, inputs in enumerate(found):
        own = scores[:, e] > 0
        ours = neurons(x[own], *(np.asarray(rounded[p].decode()[e]) for p in (gate, up)))
        theirs = neurons(
            x0[own], *(np.asarray(weights[f"{p}.weight"][e].astype(mx.float32)) for p in (gate, up))
        )
        h, drift = weighted_moments(ours, theirs, scores[own, e])
        energy = np.diag(h) / scores[own, e].sum()
        assert np.allclose(
            inputs.hessian[0], h + PRIOR_TOKENS * np.diag(energy + energy.mean()) / 2, 1e-3, 1e-3
        )
        assert np.allclose(inputs.input_error[0], EXPERT_ERROR_WEIGHT * drift, 1e-3, 1e-3)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 800), nn.Linear(800, 32)

    def __call__(self, x):
        return self.second(nn.relu(self.first(x)))


def test_a_wide_modules_statistics_are_whole_in_a_model_without_blocks():
    def load():
        mx.random.seed(0)
        return Wide()

    rng, model = np.random.default_rng(0), load()
    x, weights = rng.normal(size=(50, 32)).astype(np.float32), rng.uniform(1, 2, 50).astype(np.float32)
    x[0] *= 100
    packed = round_plain(model.first.weight, Grid(3, 32))[0]
    traced = schedule(Walkable("wide", load, [], Wide.__call__, mx.array(x)))
    with Walk(traced, [Batch(mx.array(x), mx.array(weights))], AMPLE, ["second"], compare=True) as walk:
        walk.weights.rounded["first"] = packed
        (inputs,) = (
            map_layer_stats(lambda inputs: inputs, stop, [0], AMPLE)[0]
            for _ in walk
            for stop in walk.linears()
        )
    ours, theirs = (
        np.maximum(x @ np.asarray(w).T + model.first.bias, 0) for w in (packed.decode(), model.first.weight)
    )
    h, drift = weighted_moments(ours, theirs, weights)
    h, kept = map(np.asarray, shrunk(mx.array(h), float(weights.sum())))
    assert np.allclose(inputs.hessian[0], h, 1e-3, 1e-3) and 0 < kept < 1
    assert np.allclose(inputs.input_error[0], kept * drift @ np.asarray(model.second.weight).T, 1e-3, 1e-3)


def test_experts_are_solved_in_chunks_that_fit():
    budget = Budget(24 << 30)
    chunks = budget.chunks(range(256), 4096, 7168)
    assert [e for chunk in chunks for e in chunk] == list(range(256))
    assert budget.work / 2 < max(map(len, chunks)) * expert_bytes(4096, 7168) <= budget.work
    assert len(Budget(1).chunks(range(5), 4096, 7168)) == 5


@pytest.mark.parametrize("architecture", ["qwen2", "qwen2_moe"])
def test_a_walk_that_goes_on_from_finished_blocks_gives_the_same_codes(tmp_path, architecture):
    traced = schedule(walkable_source(Source(make_model(tmp_path, architecture))))
    grids = dict.fromkeys(traced.first_with_input, Grid(3, 32))

    def codes(done):
        steps = calibrate(traced, BATCHES, grids, done, AMPLE, silent)
        return [{path: found.packed for path, found in step.modules.items()} for step in steps]

    first, *rest = codes({})
    for whole, resumed in zip(rest, codes(first), strict=True):
        assert whole.keys() == resumed.keys()
        assert all(mx.array_equal(whole[path].decode(), resumed[path].decode()) for path in whole)

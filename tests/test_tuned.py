"""`--method tuned`: gradient steps on a block, and the check on windows that they did not train on."""

import json
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import pytest
from models import make_model

import mlxq
from mlxq.calibration.gradients import _Recorder
from mlxq.calibration.lockstep import Call
from mlxq.calibration.tuning import Target, Tuning, _Knobs, tune_block
from mlxq.grid import Grid
from mlxq.solvers.plain import round_plain


def plainly_rounded_block(grid):
    """A small MLP, its plainly rounded weights, and what the unrounded one returns for eight batches."""
    mx.random.seed(0)
    block = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    modules = {"first": block.layers[0], "last": block.layers[2]}
    inputs = mx.random.normal((8, 1, 256, 32))
    targets = [Target(Call(block, (x,), {}), block(x)) for x in inputs]
    return block, modules, {path: round_plain(m.weight, grid)[0] for path, m in modules.items()}, targets


def miss(modules, weights, target):
    for path, packed in weights.items():
        modules[path].weight = packed.decode()
    return mx.square(target.call.run() - target.output).sum()


@pytest.mark.parametrize("grid", [Grid(2, 32), Grid(2, 32, symmetric=True)])
def test_tuning_brings_a_block_closer_and_keeps_its_grid(grid):
    block, modules, start, targets = plainly_rounded_block(grid)
    tuned = tune_block(block, modules, start, targets, None, Tuning(40, 0.05, 0.01))
    assert miss(modules, tuned, targets[-1]) < 0.9 * miss(modules, start, targets[-1])
    assert all(packed.grid == grid for packed in tuned.values())
    assert not grid.symmetric or all(mx.allclose(p.biases, -2 * p.scales) for p in tuned.values())


def test_the_steps_do_not_shrink_a_weight_as_a_whole():
    block, modules, start, targets = plainly_rounded_block(Grid(4, 32))
    quieter = [Target(t.call, 0.8 * t.output) for t in targets]
    tuned = tune_block(block, modules, start, quieter, None, Tuning(20, 0.0, 0.01))
    assert abs((tuned["last"].scales / start["last"].scales).mean() - 1) < 1e-3


def test_what_is_worse_on_held_out_windows_is_thrown_away():
    block, modules, start, targets = plainly_rounded_block(Grid(4, 32))
    misleading = [Target(t.call, 2 * t.output) for t in targets[:-1]]
    assert tune_block(block, modules, start, [*misleading, targets[-1]], None, Tuning(20, 0.05, 0.01)) is None
    assert all(mx.array_equal(modules[path].weight, packed.decode()) for path, packed in start.items())


@pytest.mark.parametrize("iters", [16, 64])
def test_at_the_default_rates_noise_moves_almost_no_code(iters):
    block, modules, start, _ = plainly_rounded_block(Grid(2, 32))
    inputs = mx.random.normal((iters + iters // 4, 1, 64, 32))
    for path, packed in start.items():
        modules[path].weight = packed.decode()
    targets = [Target(Call(block, (x,), {}), block(x) + mx.random.normal(x.shape)) for x in inputs]

    def moved(settings):
        with patch.object(_Knobs, "packed", autospec=True, side_effect=_Knobs.packed) as packed:
            tune_block(block, modules, start, targets, None, settings)
        return sum(int((mx.abs(call.args[1]) > 0.5).sum()) for call in packed.call_args_list)

    assert moved(Tuning.of(iters)) <= 3 and moved(Tuning.of(iters, lr=0.2)) > 100


def test_a_covariance_is_not_ruled_by_one_token_and_is_damped_by_its_sample_size(tmp_path):
    mx.random.seed(0)
    gradients = mx.random.normal((320, 32))
    gradients[0] = 1000.0
    recorder = _Recorder(nn.Module(), len(gradients), True)
    recorder.add_covariance("block", gradients)
    recorder.save(tmp_path / "seen.safetensors")
    covariance = mx.load(str(tmp_path / "seen.safetensors"))["covariance:block"]
    assert mx.abs(covariance - (1 + 5 * 32 / 320) * mx.eye(32)).max() < 0.4


@pytest.mark.parametrize("architecture", ["llama", "qwen2_moe", "qwen3_next"])
def test_an_autoround_config_selects_it_and_supplies_its_settings(tmp_path, architecture, notices):
    source, config = make_model(tmp_path / "source", architecture), tmp_path / "config.json"
    settings = {"iters": 2, "lr": 0.01, "minmax_lr": 0.002}
    grid = {"quant_method": "auto-round", "bits": 3, "group_size": 32}
    config.write_text(json.dumps(grid | settings | {"nsamples": 2}))
    report = mlxq.quantize(source, config, tmp_path / "tuned")
    assert (report["method"], report["calibration"]["tokens"]) == ("tuned", 1024)
    assert json.loads((tmp_path / "tuned" / "mlxq-recipe.json").read_text())["$tuning"] == settings
    assert "of 2 blocks" in notices() and mlxq.verify(tmp_path / "tuned", source).findings == []

    assert mlxq.quantize(source, config, tmp_path / "plain", method="rtn")["bytes"] == report["bytes"]
    plain, tuned = mlxq.evaluate([tmp_path / "plain", tmp_path / "tuned"], source, windows=1)
    assert tuned["kl"] < 0.8 * plain["kl"]

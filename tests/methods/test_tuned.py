"""`--method tuned`: rounding that weighs errors by their effect on the logits."""

import json

import mlx.core as mx
import pytest
from models import make_model

import mlxq
from mlxq.walk.sensitivity import Recorder


def test_a_covariance_is_not_ruled_by_one_token_and_is_damped_by_its_sample_size(tmp_path):
    mx.random.seed(0)
    gradients = mx.random.normal((320, 32))
    gradients[0] = 1000.0
    recorder = Recorder(None, None, len(gradients), True)
    recorder._add_covariance("module", gradients)
    recorder.save(tmp_path / "seen.safetensors")
    covariance = mx.load(str(tmp_path / "seen.safetensors"))["module.covariance"]
    assert mx.abs(covariance - (1 + 5 * 32 / 320) * mx.eye(32)).max() < 0.4


@pytest.mark.parametrize("architecture", ["llama", "qwen2_moe", "qwen3_next"])
def test_an_autoround_config_selects_it_and_supplies_its_settings(tmp_path, architecture, notices):
    source, config = make_model(tmp_path / "source", architecture), tmp_path / "config.json"
    settings = {"iters": 2, "lr": 0.01, "minmax_lr": 0.002}
    grid = {"quant_method": "auto-round", "bits": 3, "group_size": 32}
    config.write_text(json.dumps(grid | settings | {"nsamples": 2}))
    report = mlxq.quantize(source, config, tmp_path / "tuned")
    assert (report["method"], report["calibration"]["tokens"]) == ("tuned", 1024)
    assert "does not use iters, lr, minmax_lr" in notices()
    assert mlxq.verify(tmp_path / "tuned", source).findings == []

    assert mlxq.quantize(source, config, tmp_path / "plain", method="rtn")["bytes"] == report["bytes"]
    plain, tuned = mlxq.evaluate([tmp_path / "plain", tmp_path / "tuned"], source, windows=1)
    assert tuned["kl"] < 0.8 * plain["kl"]

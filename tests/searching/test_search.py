"""Searching for a recipe."""

import json
import re

import pytest
from click.testing import CliRunner
from models import make_model

import mlxq
from mlxq.cli import main
from mlxq.grid import Grid

QUICK = {"calibration_tokens": 512}


def grids(plan):
    return {row.module.path: row.grid for row in plan.rows}


def one_loud_layer(weights):
    weights["model.layers.0.mlp.down_proj.weight"] *= 0.02
    weights["model.layers.1.mlp.down_proj.weight"] *= 12


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2", "qwen2_moe", "deepseek_v3", "qwen3_next"])
def test_the_target_is_met_and_the_prediction_holds(tmp_path, architecture):
    source = make_model(tmp_path / "source", architecture)
    found = mlxq.search(source, tmp_path / "r.json", target_bits=4.5, **QUICK)
    report = mlxq.quantize(source, tmp_path / "r.json", tmp_path / "out", **QUICK)
    assert 0.99 * 4.5 <= report["bits_per_weight"] <= 4.5 and report["bytes"] == found.plan.nbytes
    chosen = grids(found.plan)
    assert all(grid == chosen[path.replace("gate_proj", "up_proj")] for path, grid in chosen.items())
    assert all(row.grid is None for row in found.plan.rows if row.module.role == "router")
    assert 0.5 < found.predicted_kl / mlxq.evaluate(tmp_path / "out", source, windows=1)[0]["kl"] < 1.6
    predicted = [kl for _, kl in found.neighbours]
    assert predicted == sorted(predicted, reverse=True) and len(predicted) >= 4


def test_bits_go_where_they_matter(tmp_path, notices):
    source = make_model(tmp_path / "source", edit=one_loud_layer)
    size = mlxq.plan(source, {"*": 4}).nbytes
    mlxq.quantize(source, {"*": 4}, tmp_path / "even", **QUICK)
    report = mlxq.quantize(source, output=tmp_path / "searched", target_size=size, **QUICK)
    bits = [report["modules"][f"model.layers.{i}.mlp.down_proj"]["bits"] for i in range(2)]
    even, searched = mlxq.evaluate([tmp_path / "even", tmp_path / "searched"], source, windows=2)
    assert bits[0] == 2 and bits[1] >= 4 and searched["kl"] < 0.8 * even["kl"]

    stages = []
    found = mlxq.search(
        source,
        target_bits=5,
        recipe={"lm_head": 8, "*.0.mlp.up_proj": 6},
        progress=lambda *s: stages.append(s),
        **QUICK,
    )
    assert stages == [] and "an earlier search" in notices()
    assert [grids(found.plan)[path] for path in ("lm_head", "model.layers.0.mlp.gate_proj")] == [
        Grid(8),
        Grid(6),
    ]


def test_a_quantized_sources_own_grid_is_a_candidate(tmp_path):
    mlxq.quantize(make_model(tmp_path / "model"), "mxfp4", tmp_path / "packed", method="rtn")
    size = mlxq.plan(tmp_path / "packed").nbytes
    found = mlxq.search(tmp_path / "packed", target_size=size, method="rtn", calibration_tokens=256)
    assert found.predicted_kl == 0 and all(row.grid == row.module.stored for row in found.plan.rows)


def test_a_target_that_is_too_small_names_the_smallest_that_works(tmp_path):
    source = make_model(tmp_path / "source")
    with pytest.raises(mlxq.MlxqError, match="smallest size") as error:
        mlxq.search(source, target_bits=1)
    smallest = int(re.search(r"smallest size is ([\d,]+)", str(error.value))[1].replace(",", ""))
    assert mlxq.search(source, target_size=smallest, calibration_tokens=128).plan.nbytes == smallest
    for targets in ({}, {"target_bits": 4, "target_size": "1GB"}, {"target_bits": float("nan")}):
        with pytest.raises(mlxq.MlxqError, match="target_bits"):
            mlxq.search(source, **targets)


@pytest.mark.parametrize(("stage", "at"), [("Gradients", 4), ("Trying grids", 1)])
def test_a_stopped_search_goes_on_to_the_same_figures(tmp_path, monkeypatch, stage, at):
    def stop(name, done, total):
        if name == stage and done >= at:
            raise KeyboardInterrupt

    source, options = (
        make_model(tmp_path / "source", "mixtral"),
        {"target_bits": 4, "calibration_tokens": 128},
    )
    whole = mlxq.search(source, **options)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with pytest.raises(KeyboardInterrupt):
        mlxq.search(source, progress=stop, **options)
    assert mlxq.search(source, **options).harms == whole.harms


def test_a_damaged_cache_is_measured_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source, options = make_model(tmp_path / "source"), {"method": "rtn", "calibration_tokens": 128}
    whole = mlxq.search(source, target_bits=4, **options)
    (file,) = tmp_path.glob("cache/**/measurement.json")
    file.write_bytes(file.read_bytes()[:100])
    assert mlxq.search(source, target_bits=4, **options).harms == whole.harms


def test_the_command_writes_a_report_that_is_a_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = make_model(tmp_path / "source")
    arguments = (
        "search source --target-size 60kB -o r.json --report s.json --method rtn --calibration-tokens 128"
    )
    assert "predicted KL" in CliRunner().invoke(main, arguments.split(), catch_exceptions=False).stdout
    report, plan = json.loads((tmp_path / "s.json").read_text()), mlxq.plan(source, "r.json")
    assert (
        grids(mlxq.plan(source, "s.json")) == grids(plan) and report["achieved_bits"] <= report["target_bits"]
    )
    assert [block["params"] for block in report["blocks"]] == [row.module.size for row in plan.rows]
    assert all(block["saliency"] > 0 for block in report["blocks"])

"""Plans for a model whose experts stay on disk."""

import json
import re

import pytest
from click.testing import CliRunner
from models import make_model
from published import write

import mlxq
from mlxq.cli import main
from mlxq.routing import ExpertLayer, predicted_reads, share_slots
from mlxq.searching import machine

QUICK = {"calibration_tokens": 256, "context": 16}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("reads") / "source", "qwen3_moe", num_experts=16)


def test_slots_go_to_the_layer_that_gains_by_them():
    def layer(rate):
        return ExpertLayer(8, 2, 100, {"most_used": list(range(8)), "slots": [2, 8], "miss_rates": [rate, 0]})

    assert share_slots([layer(0.1), layer(0.6)], 1000) == [2, 8]
    assert share_slots(even := [ExpertLayer(8, 2, 100)] * 2, 800) == [4, 4]
    assert predicted_reads(even, [4, 4]) == 2 * 2 * 100 / 2 and share_slots(even, 0) == [1, 1]


def test_a_large_model_at_three_bits_runs_on_a_small_mac(tmp_path):
    write("Qwen3-235B-A22B", tmp_path / "qwen", layers=8, num_experts=32)
    command = ["plan", str(tmp_path / "qwen"), "--fit", "6GB", "--bits", "3", "--json"]
    plan = json.loads(CliRunner().invoke(main, command, catch_exceptions=False).stdout)
    fit, expert = plan["fit"], 3 * 4096 * 1536 * 3.5 / 8
    assert 0.25 < fit["resident_experts"] < 1 and 0 <= fit["usable"] - fit["margin"] - fit["total"] < expert
    assert fit["read_per_token"] == pytest.approx(8 * 8 * expert * (1 - fit["resident_experts"]))
    assert mlxq.plan(tmp_path / "qwen", bits=3, fit="6GB", gpu_memory="5.5GB").fit.read_per_token == 0
    with pytest.raises(mlxq.MlxqError, match="more than a Mac with 6 GB has"):
        mlxq.plan(tmp_path / "qwen", bits=3, fit="6GB", gpu_memory="7GB")


def test_the_refusal_names_reads_that_would_do_and_more_reads_buy_quality(source):
    with pytest.raises(mlxq.MlxqError, match="would run with experts on disk") as refusal:
        mlxq.plan(source, fit="440kB", **QUICK)
    least = re.search(r'max_read="(.+?)"', str(refusal.value))[1]
    found = [mlxq.search(source, fit="440kB", max_read=reads, **QUICK) for reads in (least, "25kB")]
    assert found[0].fit.read_per_token < found[1].fit.read_per_token <= 25_000
    assert found[1].predicted_kl < found[0].predicted_kl / 2 and all(one.fit.runs for one in found)
    with pytest.raises(mlxq.MlxqError, match=re.escape(least)):
        mlxq.plan(source, fit="440kB", max_read="0.1kB", **QUICK)
    sized = mlxq.plan(source, fit="440kB", target_size="250kB", **QUICK)
    assert 240_000 < sized.nbytes <= 250_000 and 0 < sized.fit.resident_experts < 1


def test_reads_are_refused_by_the_measured_routing_and_not_by_an_even_one(source):
    settings = {"fit": "440kB", **QUICK}
    even = mlxq.plan(source, max_read=2000, **settings).fit.read_per_token
    assert mlxq.search(source, max_read=2000, **settings).fit.read_per_token <= 2000 < even
    with pytest.raises(mlxq.MlxqError, match="Even at its smallest"):
        mlxq.search(source, max_read=even // 9, **settings)


def test_the_report_has_the_routing_and_the_card_each_mac(source, tmp_path, monkeypatch):
    sizes = {8: 300_000, 16: 5_000_000}
    monkeypatch.setattr(machine, "_MACS", (4, 8, 16))
    monkeypatch.setattr(machine, "CONTEXT", 16)
    monkeypatch.setattr(machine, "gpu_share", lambda memory: sizes.get(memory >> 30, 1000))
    report = mlxq.quantize(source, "4bit", tmp_path / "out", calibration_tokens=256)
    assert list(report["routing"]) == [f"model.layers.{layer}.mlp.switch_mlp" for layer in range(2)]
    for routing in report["routing"].values():
        assert sorted(routing["most_used"]) == list(range(16)) and routing["miss_rates"][-1] == 0
        assert routing["miss_rates"] == sorted(routing["miss_rates"], reverse=True)
    card = (tmp_path / "out" / "README.md").read_text()
    assert re.search(r"Under 8 GB \| No.*\n\| 8 GB \| With mlxq \| \d+% .*\n\| 16 GB or more \| Whole", card)

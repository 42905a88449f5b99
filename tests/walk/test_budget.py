"""`max_memory`, and the estimates that `plan` gives and `quantize` checks."""

import json
import re

import mlx.core as mx
import pytest
from click.testing import CliRunner
from models import contents, make_model

import mlxq
from mlxq.cli import main
from mlxq.walk.budget import Budget

FEW = {"calibration_tokens": 256}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("budget") / "source", "qwen3_moe", max_position_embeddings=128)


def test_plan_estimates_for_the_method_and_the_tokens_that_it_is_given(source):
    def estimate(flags):
        result = CliRunner().invoke(
            main, ["plan", str(source), "--json", *flags.split()], catch_exceptions=False
        )
        return json.loads(result.stdout)["estimate"]

    many = "--bits 4 --calibration-tokens 10000000"
    plain, usual, long = estimate("--bits 4 --method rtn"), estimate("--bits 4"), estimate(many)
    for key in ("peak_memory", "seconds"):
        assert 0 < plain[key] <= usual[key] < long[key]
    assert estimate("--bits 8")["peak_memory"] < usual["peak_memory"]
    assert estimate("--bits 4 --method tuned")["disk"] > usual["disk"]
    assert estimate(f"{many} --method rtn") == plain


def test_hidden_states_past_the_budget_count_as_disk(tmp_path):
    source, many = make_model(tmp_path / "source"), {"calibration_tokens": 10_000_000}
    roomy, tight = (mlxq.plan(source, "4bit", max_memory=size, **many).estimate for size in ("100GB", "2GB"))
    assert tight.peak_memory <= 2e9 < roomy.peak_memory
    assert tight.disk - roomy.disk > 2 * 4 * 64 * 10_000_000 - 2e9


@pytest.mark.parametrize("size", [{"recipe": "3bit"}, {"target_bits": 4}])
def test_too_small_a_budget_is_refused_first_with_the_least_that_would_do(source, tmp_path, size, notices):
    with pytest.raises(mlxq.MlxqError, match="needs at least") as error:
        mlxq.quantize(source, output=tmp_path / "out", max_memory="20MB", progress=pytest.fail, **size, **FEW)
    assert list(tmp_path.iterdir()) == []
    least = re.search(r'max_memory="(\w+)"', str(error.value))[1]
    planned = mlxq.plan(source, max_memory="20MB", **size, **FEW).estimate
    assert least in notices() and least == f"{planned.least_memory // 10**6}MB"
    limits = []

    def watch(*_):
        limits.append(mx.set_memory_limit(1 << 40))
        mx.set_memory_limit(limits[-1])

    mlxq.quantize(source, output=tmp_path / "out", max_memory=least, progress=watch, **size, **FEW)
    assert max(limits) <= planned.least_memory and not mlxq.verify(tmp_path / "out").findings


def test_a_search_checks_its_budget_too(source):
    with pytest.raises(mlxq.MlxqError, match="needs at least"):
        mlxq.search(source, target_bits=4, max_memory=1000, progress=pytest.fail, **FEW)


def test_a_machine_that_is_too_small_is_named(source, tmp_path, monkeypatch):
    monkeypatch.setattr(Budget, "default", lambda: Budget(30_000_000))
    with pytest.raises(mlxq.MlxqError, match=r"this machine has 40\.00 MB"):
        mlxq.quantize(source, "3bit", tmp_path / "out", **FEW)
    assert mlxq.quantize(source, "3bit", tmp_path / "out", method="rtn", max_memory="2GB")["modules"]


def test_after_running_out_of_memory_a_smaller_budget_goes_on_to_the_same_bytes(source, tmp_path, notices):
    def run_out(stage, done, total):
        if (stage, done) == ("Calibrating", 1):
            raise RuntimeError("[metal::malloc] Attempting to allocate 9000000000 bytes")

    with pytest.raises(mlxq.MlxqError, match="ran out of memory"):
        mlxq.quantize(source, "3bit", tmp_path / "out", progress=run_out, **FEW)
    journal = (tmp_path / ".out.mlxq-partial" / "journal").read_text()
    assert '"calibrated"' in journal
    least = mlxq.plan(source, "3bit", **FEW).estimate.least_memory
    mlxq.quantize(source, "3bit", tmp_path / "out", max_memory=least, **FEW)
    assert "Going on" in notices()
    mlxq.quantize(source, "3bit", tmp_path / "whole" / "out", **FEW)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole" / "out")


def test_verify_takes_a_budget(source, tmp_path):
    mlxq.quantize(source, "8bit", tmp_path / "out")
    refused = CliRunner().invoke(main, ["verify", str(tmp_path / "out"), "--max-memory", "20MB"])
    assert refused.exit_code == 1
    least = re.search(r"Give --max-memory (\w+) or more", refused.output)[1]
    assert not mlxq.verify(tmp_path / "out", max_memory=least).findings

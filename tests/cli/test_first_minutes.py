"""What a new user sees: help, first mistakes, the plan's notices, the check of quality and the card."""

import re
import subprocess
import sys

import pytest
from click.testing import CliRunner
from models import make_model

import mlxq
from mlxq.cli import main


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("first") / "dense", num_hidden_layers=5)


def output_of(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), prog_name="mlxq").output


def test_with_no_size_the_three_ways_to_give_one_are_named(dense, tmp_path):
    said = output_of("quantize", dense, "-o", tmp_path / "out")
    assert all(way in said for way in ("--fit 16GB", "--bits 4", "--recipe 2bit-moe"))


def test_help_has_whole_summaries_sections_and_examples():
    assert "..." not in output_of("--help").partition("Commands:")[2]
    headings = re.findall(r"^(\w[\w ]*):$", output_of("quantize", "--help"), re.MULTILINE)
    assert headings == ["Size", "Source", "Rounding", "Other options", "Examples"]


@pytest.mark.parametrize(
    ("theirs", "ours"), [("--hf-path", "--model"), ("--mlx-path=x", "--output"), ("-q", "--bits")]
)
def test_mlx_lm_s_flags_are_answered_with_mlxq_s(theirs, ours):
    assert re.search(f"is mlx-lm's flag.*{ours}", output_of("quantize", theirs))


def test_rules_that_overlap_in_part_are_named_with_the_winner(dense):
    (note,) = mlxq.plan(dense, {"*": 3, "*.down_proj": 4, "model.layers.[0,1,-2,-1].*": 6}).notes
    assert "'model.layers.[0,1,-2,-1].*' (6-bit)" in note and "'*.down_proj' wins" in note
    assert mlxq.plan(dense, {"*": 3, "*.down_proj": 4, "model.layers.0.mlp.down_proj": 6}).notes == ()


def test_a_rule_for_one_expert_says_what_it_costs(tmp_path):
    source = make_model(tmp_path, "qwen3_moe")
    plan = mlxq.plan(source, {"*": 2, "model.layers.0.mlp.experts.1.up_proj": 8})
    assert plan.nbytes - mlxq.plan(source, {"*": 2}).nbytes == 4 * 64 * 64 * 6 // 8
    assert any("(12,288 bytes) more" in note for note in plan.notes)


def sharp(weights):
    weights["lm_head.weight"] *= 8


def test_quantize_ends_with_a_kl_and_says_when_the_model_is_unusable(tmp_path):
    source = make_model(tmp_path / "source", edit=sharp)
    ruined, sound = (
        output_of("quantize", source, "--bits", bits, "--method", "rtn", "-o", tmp_path / str(bits))
        for bits in (2, 8)
    )
    assert "unusable" in ruined and "--method calibrated" in ruined
    assert "unusable" not in sound and float(re.search(r"KL ([\d.e-]+)", sound)[1]) < 0.05


def test_a_card_has_plain_rounding_a_mac_and_python_that_runs(dense, tmp_path):
    report = mlxq.quantize(dense, "3bit", out := tmp_path / "out", calibration_tokens=512)
    quality, card = report["quality"], (out / "README.md").read_text()
    assert f"| {quality['kl']:g} | {quality['plain_kl']:g} |" in card and quality["kl"] < quality["plain_kl"]
    assert "Mac with **8 GB**" in card and "router" not in card and "`mlxq chat .`" in card
    code = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace("prompt))", "prompt, max_tokens=2))")
    subprocess.run([sys.executable, "-c", code], cwd=out, check=True, capture_output=True)
    mlxq.quantize(dense, "3bit", tmp_path / "plain", method="rtn")
    ours, plain = mlxq.evaluate([out, tmp_path / "plain"], dense, windows=1, save=True)
    row = re.search(rf"\| {ours['kl']:.4f} ± [\d.]+ \| ([\d.]+) \|", (out / "README.md").read_text())
    assert float(row[1]) == pytest.approx(plain["kl"], rel=0.1)

"""Sizes as users ask for them: a machine, a target, or bits."""

import json
import re

import mlx.core as mx
import mlx_lm
import pytest
from click.testing import CliRunner
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from models import ARCHITECTURES, make_model

import mlxq
from mlxq.cli import main
from mlxq.grid import Grid

QUICK = {"calibration_tokens": 128, "method": "rtn"}


def grids(plan):
    return {row.module.path: row.grid for row in plan.rows}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("fit") / "source")


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"num_key_value_heads": 1}),
        ("gemma3_text", {"sliding_window": 100}),
        ("deepseek_v3", {}),
        ("deepseek_v32", {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 16}),
        ("qwen3_next", {}),
    ],
    ids=["plain", "sliding", "latent", "two a layer", "recurrent"],
)
def test_the_kv_figure_is_that_of_a_real_cache(tmp_path, architecture, settings):
    settings = ARCHITECTURES["deepseek_v3"] | settings if architecture == "deepseek_v32" else settings
    source = make_model(tmp_path / "source", architecture, dtype=mx.float32, **settings)
    model = mlx_lm.load(str(source))[0]
    cache = make_prompt_cache(model)
    for tokens in (299, 1):
        mx.eval(model(mx.ones((1, tokens), mx.int32), cache=cache))
    real = sum(a.nbytes for _, a in tree_flatten([c.state for c in cache]) if isinstance(a, mx.array))
    assert mlxq.plan(source, fit="8GB", context=300).fit.kv_cache == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize(
    ("memory", "usable"),
    [
        ("16GB", 11_453_246_122),
        ("24 gb", 16 << 30),
        ("24GiB", 16 << 30),
        ("64G", 48 << 30),
        (36 << 30, 27 << 30),
    ],
)
def test_a_macs_memory_counts_in_powers_of_two_and_its_gpu_gets_a_share(source, memory, usable):
    assert mlxq.plan(source, fit=memory).fit.usable == usable


def test_here_asks_the_gpu(source, monkeypatch):
    monkeypatch.setattr(mx, "gpu", mx.default_device())
    monkeypatch.setattr(
        mx, "device_info", lambda: {"max_recommended_working_set_size": 5 << 30, "memory_size": 8 << 30}
    )
    assert mlxq.plan(source, fit="here").fit.usable == 5 << 30


def test_where_8_bits_fit_nothing_is_searched(source, tmp_path, notices):
    stages = set()
    report = mlxq.quantize(
        source, output=tmp_path / "out", fit="8GB", progress=lambda stage, *_: stages.add(stage)
    )
    assert {module["bits"] for module in report["modules"].values()} == {8}
    assert stages == {"Quantizing", "Checking", "Scoring"} and "+ KV cache" in notices()
    assert "a Mac with 8 GB, with 1,024 tokens" in (tmp_path / "out" / "README.md").read_text()
    assert mlxq.search(source, fit="8GB").plan.nbytes == report["bytes"]
    assert grids(mlxq.plan(source, "3bit", fit="8GB")) == grids(mlxq.plan(source, "3bit"))
    mlxq.quantize(source, "mxfp4", tmp_path / "mxfp4")
    assert grids(mlxq.plan(tmp_path / "mxfp4", fit="8GB")) == grids(mlxq.plan(source, "mxfp4"))


def test_a_tight_machine_is_filled_and_plan_knows_it_first(source, tmp_path, notices):
    roomy = mlxq.plan(source, fit="1MB", context=16).fit
    memory = int(1.5 * (roomy.total - 0.45 * roomy.weights))
    guess = mlxq.plan(source, fit=memory, context=16, **QUICK)
    assert guess.guessed and "a guess" in notices() and guess.bits_per_weight < 7
    report = mlxq.quantize(source, output=tmp_path / "out", fit=memory, context=16, **QUICK)
    known = mlxq.plan(source, fit=memory, context=16, **QUICK)
    assert not known.guessed and known.nbytes == report["bytes"] == pytest.approx(guess.nbytes, rel=0.02)
    assert 0.94 * known.fit.usable < known.fit.total <= known.fit.usable - known.fit.margin
    assert mlxq.quantize(source, output=tmp_path / "out", fit=memory, context=16, **QUICK) == report


def test_if_nothing_fits_the_message_gives_the_smallest_size_and_the_longest_context(source):
    with pytest.raises(mlxq.MlxqError, match="needs a Mac with 8 GB") as error:
        mlxq.plan(source, fit="2MB")
    smallest = int(re.search(r"smallest size of ([\d,]+)", str(error.value))[1].replace(",", ""))
    context = int(re.search(r"context=(\d+)", str(error.value))[1])
    assert mlxq.plan(source, target_size=smallest).nbytes == smallest
    assert mlxq.plan(source, fit="2MB", context=context).fit.context == context
    for wrong in ({"fit": "2MB", "context": context + 1}, {"target_size": smallest - 1}):
        with pytest.raises(mlxq.MlxqError, match="smallest size"):
            mlxq.plan(source, **wrong)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fit 24", "needs a unit"),
        ("--fit 8GB --context 0", "--context is 0"),
        ("--bits 4 --max-read 1GB", "only with --fit"),
        ("--bits 4 --context 100", "only with --fit"),
        ("--target-size 8GB --target-bits 4", "Give one target"),
        ("--bits 7", "2, 3, 4, 5, 6, 8"),
        ("--bits 4 --recipe 4bit", "not both"),
        ("--bits 4 --target-bits 3", "pins every module"),
        ("--group-size 48", "32, 64, 128"),
    ],
)
def test_flags_that_make_no_sense_are_refused(source, flags, message):
    result = CliRunner().invoke(main, ["plan", str(source), *flags.split()], catch_exceptions=False)
    assert result.exit_code == 1 and message in result.stderr


def test_bits_and_group_size_are_the_bundled_recipes(source, tmp_path, notices):
    assert grids(mlxq.plan(source, bits=5)) == grids(mlxq.plan(source, "5bit"))
    assert set(grids(mlxq.plan(source, group_size=32)).values()) == {Grid(4, 32), Grid(8, 32)}
    arguments = ["plan", str(source), "--q-bits", "3", "--group-size", "128", "--json"]
    modules = json.loads(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout)["modules"]
    assert {(m["shape"][1], m["group_size"]) for m in modules} == {(64, 64), (128, 128)}
    assert "128 does not divide" in notices()
    with pytest.raises(mlxq.MlxqError, match="No model was given"):
        mlxq.plan(bits=4)


def test_a_search_may_keep_the_sources_own_float_grid(source, tmp_path):
    before = mlxq.quantize(source, "mxfp4", tmp_path / "mxfp4")
    found = mlxq.search(tmp_path / "mxfp4", target_size=before["bytes"], **QUICK)
    assert grids(found.plan) == grids(mlxq.plan(source, "mxfp4")) and found.predicted_kl == 0

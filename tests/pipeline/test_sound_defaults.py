"""Inputs on which the default flags must give the right result, and say truly what was done."""

import json
import signal
import subprocess
import sys
import tracemalloc

import mlx.core as mx
import mlx.nn as nn
import pytest
from mixed_models import make_mixed
from mlx_lm.models import gated_delta
from models import contents, make_model, make_own_model

import mlxq
from mlxq.corpus.documents import read_documents
from mlxq.device.gradients import with_gradients
from mlxq.source import facts
from mlxq.walk.cluster import rank_faults
from mlxq.walk.ranks import Ranks


@pytest.mark.parametrize("rows", [1, 8, 64, 256, 1024])
@pytest.mark.parametrize("mixing", [0, 0.05, 1])
def test_calibration_on_few_rows_is_no_worse_than_plain_rounding(rows, mixing):
    mx.random.seed(0)
    mix = mx.eye(256) + mixing * mx.random.normal((256, 256))
    seen, unseen = (mx.random.normal((count, 256)) @ mix for count in (rows, 2048))

    def error(method):
        mx.random.seed(1)
        model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 128))
        truth = model(unseen)
        mlxq.quantize_module(model, {"*": 4}, [seen[:0], seen], method=method)
        return mx.square(model(unseen) - truth).sum()

    assert error("calibrated") <= error("rtn")


def test_empty_batches_get_a_message():
    with pytest.raises(mlxq.MlxqError, match="no batches with rows"):
        mlxq.quantize_module(nn.Sequential(nn.Linear(64, 64)), {"*": 4}, [mx.zeros((0, 64))])


def test_nvfp4_does_not_turn_a_module_s_small_weights_into_zeros():
    model = nn.Sequential(nn.Linear(64, 64))
    model.layers[0].weight = mx.random.normal((64, 64), key=mx.random.key(0)) * 1e-3
    with pytest.raises(mlxq.MlxqError, match="would be lost"):
        mlxq.quantize_module(model, {"*": {"mode": "nvfp4"}}, method="rtn")


def test_a_target_keeps_a_recipe_s_distillation(tmp_path):
    recipe = {"$distillation": {"tokens": 4096, "routers": True}, "@embedding": 8}
    mlxq.plan(make_model(tmp_path / "m"), recipe, target_bits=6, save=tmp_path / "saved.json")
    assert json.loads((tmp_path / "saved.json").read_text())["$distillation"] == recipe["$distillation"]


def test_a_plan_says_what_rounding_again_costs(tmp_path):
    source = make_mixed(tmp_path, "gpt_oss", [{"bits": 4, "group_size": 32, "mode": "mxfp4"}])
    assert any(
        "(mxfp4), and to be rounded again" in n and "at 2 bits" in n
        for n in mlxq.plan(source, "2bit-moe").notes
    )


def test_the_report_and_card_claim_only_the_method_that_was_used(tmp_path):
    source = make_model(tmp_path / "m")
    assert mlxq.quantize(source, output=tmp_path / "roomy", fit="16GB")["method"] == "rtn"
    assert "calibrated" not in (tmp_path / "roomy/README.md").read_text()
    wide = make_model(tmp_path / "wide", intermediate_size=256)
    modules = mlxq.quantize(wide, "4bit", tmp_path / "tuned", method="tuned", calibration_tokens=64)[
        "modules"
    ]
    solvers = [modules[f"model.layers.0.mlp.{name}_proj"]["solver"] for name in ("up", "down")]
    assert solvers == ["calibrated", "tuned"]


def test_each_spelling_of_a_fact_is_read(tmp_path):
    configs = {"moe_topk": [3, 3]}, {"ffn_config": {"moe_top_k": 3}}, {"text_config": {"moe_k": 3}}
    assert [facts.experts_per_token(config) for config in configs] == [3, 3, 3]
    source = make_model(tmp_path, "gpt2", n_positions=256, n_ctx=256)
    config = json.loads((source / "config.json").read_text())
    del config["max_position_embeddings"]
    (source / "config.json").write_text(json.dumps(config))
    assert mlxq.plan(source, fit="16GB").fit.context == 256


@pytest.mark.parametrize("head", [72, 96])
def test_metal_holds_no_scores_for_these_heads(tmp_path, head):
    source = make_model(tmp_path, head_dim=head, num_attention_heads=32, max_position_embeddings=32768)
    assert mlxq.plan(source, fit="16GB", context=32768).fit.working_set < 1e9


def test_logits_of_minus_infinity_are_no_fault(tmp_path):
    def padded(code):
        return code + (
            "\n_call = Model.__call__\n"
            "Model.__call__ = lambda *a, **k: mx.where(mx.arange(320) < 300, _call(*a, **k), -mx.inf)\n"
        )

    source, trust = make_own_model(tmp_path / "m", padded), {"trust_remote_code": True}
    mlxq.quantize(source, "4bit", tmp_path / "out", method="rtn", **trust)
    assert 0 < mlxq.evaluate(tmp_path / "out", source, windows=1, **trust)[0]["kl"] < 1


def test_a_plan_of_a_tied_hub_model_with_a_head_downloads_no_weights(tmp_path, hub):
    source = make_model(tmp_path / "m")
    config = json.loads((source / "config.json").read_text()) | {"tie_word_embeddings": True}
    hub.repos["org/tied"] = contents(source) | {"config.json": json.dumps(config).encode()}
    mlxq.plan("org/tied", "4bit")
    assert not list((tmp_path / "hub-cache").rglob("*.safetensors"))


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_does_not_stop_a_cached_model(tmp_path, hub, status):
    hub.repos["org/tiny"] = contents(make_model(tmp_path / "m"))
    first = mlxq.generate("org/tiny", "hi", max_tokens=2)
    hub.faults["info"] = [status] * 9
    assert mlxq.generate("org/tiny", "hi", max_tokens=2).tokens == first.tokens


def test_a_second_search_waits_for_the_first_and_uses_its_measurement(tmp_path):
    source, second = make_model(tmp_path / "m"), []
    command = [
        sys.executable,
        "-m",
        "mlxq",
        "search",
        source,
        "--target-bits",
        "5",
        "--calibration-tokens",
        "64",
    ]

    def start_second(*_):
        if not second:
            second.append(
                subprocess.Popen([*command, "-o", tmp_path / "r.json"], stderr=subprocess.PIPE, text=True)
            )
            assert "Waiting" in second[0].stderr.readline()

    mlxq.search(source, target_bits=5, calibration_tokens=64, progress=start_second)
    assert "that an earlier search measured" in second[0].communicate()[1] and second[0].returncode == 0


@pytest.mark.parametrize("suffix", [".txt", ".jsonl", ".json"])
def test_a_large_text_is_sampled_from_end_to_end_in_little_memory(tmp_path, suffix):
    with (file := tmp_path / f"large{suffix}").open("w") as out:
        out.write("[" * (suffix == ".json"))
        out.writelines(
            f'{{"n": 0, "text": "<{n}> {"word " * 2000}"}}{"," * (suffix == ".json")}\n' for n in range(8000)
        )
        out.write('{"text": "end"}]' * (suffix == ".json"))
    tracemalloc.start()
    text = "".join(document["text"] for document in read_documents(file, tokens=16384))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * file.stat().st_size and len(text) < 5e6 and "<0>" in text and "<79" in text[-99999:]


@pytest.mark.parametrize("suffix", [".arrow", ".feather"])
def test_an_arrow_file_is_read(tmp_path, suffix):
    arrow, feather = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.feather")
    feather.write_feather(arrow.table({"text": ["one", "two"]}), file := tmp_path / f"text{suffix}")
    assert read_documents(file) == [{"text": "one"}, {"text": "two"}]


def test_a_failed_run_of_ranks_restores_the_handler_of_sigterm():
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(ValueError), rank_faults(Ranks()):
        raise ValueError
    assert signal.getsignal(signal.SIGTERM) is before


def test_gated_delta_layers_get_mlx_s_own_backward():
    mx.random.seed(0)
    q, k, v = (mx.random.normal((1, 6, heads, 32)) / 6 for heads in (2, 2, 4))
    g, beta = mx.random.uniform(shape=(2, 1, 6, 4))

    def gradient():
        return mx.grad(lambda k: gated_delta.gated_delta_ops(q, k, v, g, beta)[0].square().sum())(k)

    stock, looped = gated_delta.gated_delta_ops, gradient()
    with with_gradients():
        assert gated_delta.gated_delta_ops is not stock and mx.allclose(gradient(), looped, atol=1e-5)

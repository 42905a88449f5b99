"""Checkpoints as their makers save them. transformers writes each one, and gives the right logits."""

import json
import shutil

import foreign_checkpoints as make
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import transformers
from reference_models import TOKENS, save_reference

import mlxq
from mlxq.grid import Grid
from mlxq.source.checkpoint import Source

torch = pytest.importorskip("torch")

TIE = "tie_word_embeddings"
BY_LAYER = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 5e3},
}


def error(model, truth):
    logits = np.array(model(mx.array(TOKENS))[0].astype(mx.float32))
    return np.median(np.linalg.norm(logits - truth, axis=-1) / np.linalg.norm(truth, axis=-1))


def assert_right(folder, truth):
    # A random model amplifies rounding, which could hide a fault. So only one late module is rounded.
    mlxq.quantize(folder, {"*.layers.3.*.o_proj": 8}, folder.with_name("out"), method="rtn")
    assert error(mlx_lm.load(str(folder.with_name("out")))[0], truth) < 0.01


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("kind", "variant", "settings"),
    [
        pytest.param("gemma3_text", "as saved", {"rope_parameters": BY_LAYER}, id="no head, RoPE by layer"),
        pytest.param("gemma4_text", "as saved", {}, id="per_layer_config"),
        pytest.param("gpt_oss", "as saved", {"intermediate_size": 128}, id="square, interleaved experts"),
        pytest.param("granitemoehybrid", "as saved", {}, id="renamed layer types"),
        pytest.param("qwen3_5_text", "as saved", {}, id="the text model of a wrapper"),
        pytest.param("qwen3_moe", "other head", {}, id="fused experts where mlx-lm expects them one by one"),
    ],
)
def test_a_saved_model_gives_transformers_logits(tmp_path, kind, variant, settings):
    assert_right(tmp_path / "m", save_reference(kind, variant, tmp_path / "m", **settings))


def test_granite_4_with_no_experts_is_calibrated(tmp_path):
    dense = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 256}
    truth = save_reference("granitemoehybrid", "as saved", tmp_path / "m", **dense)
    mlxq.quantize(tmp_path / "m", {"*.layers.3.*.o_proj": 6}, tmp_path / "out", calibration_tokens=64)
    assert error(mlx_lm.load(str(tmp_path / "out"))[0], truth) < 0.02


def test_a_tie_is_read_at_the_top_level_too(tmp_path):
    truth = save_reference("qwen3_vl", "as saved", tmp_path / "m")
    edit_config(tmp_path / "m", lambda config: config["text_config"].pop(TIE, None))
    assert error(Source(tmp_path / "m").load(), truth) < 3e-3


def test_a_trained_head_outranks_the_flag(tmp_path, notices):
    truth = save_reference("qwen3", "as saved", tmp_path / "m")
    edit_config(tmp_path / "m", lambda config: config.update({TIE: True}))
    assert_right(tmp_path / "m", truth)
    assert "lm_head.weight differs from the embedding" in notices()


def test_an_absent_setting_has_transformers_default(tmp_path):
    truth = save_reference("qwen2", "as saved", tmp_path / "m")
    edit_config(tmp_path / "m", lambda config: [config.pop(key) for key in ("rope_parameters", TIE)])
    assert error(Source(tmp_path / "m").load(), truth) < 3e-3


def test_olmo_is_calibrated_without_the_package_of_its_older_format(tmp_path, capsys):
    truth = save_reference("olmo", "as saved", tmp_path / "m")
    mlxq.quantize(tmp_path / "m", "8bit", tmp_path / "out", calibration_tokens=128)
    assert error(mlx_lm.load(str(tmp_path / "out"))[0], truth) < 0.03
    assert not capsys.readouterr().out


def test_nemotrons_latent_projections_belong_to_its_mlp(tmp_path):
    save_reference("nemotron_h", "as saved", tmp_path / "m")
    roles = {m.path.rpartition(".")[2]: m.role for m in mlxq.plan(tmp_path / "m", "4bit").layout.modules}
    assert [roles[f"{name}_proj"] for name in ("fc1_latent", "fc2_latent", "q")] == [
        "mlp",
        "mlp",
        "attention",
    ]


@pytest.mark.parametrize("kind", ["deepseek_v32", "gemma3n_text"])
def test_search_prices_sparse_attention_and_per_layer_embeddings(tmp_path, kind):
    save_reference(kind, "as saved", tmp_path / "m")
    found = mlxq.search(tmp_path / "m", target_bits=12, method="rtn", calibration_tokens=128)
    embeddings = [m.path for m in found.plan.layout.modules if m.role == "embedding"]
    assert len(embeddings) == 1 + kind.startswith("gemma")
    assert all(found.harms[path][Grid(2, 32)] > found.harms[path][Grid(8, 32)] > 0 for path in embeddings)


def test_generate_reads_a_source_as_quantize_does(tmp_path):
    save_reference("gemma3_text", "other head", tmp_path / "m", rope_parameters=BY_LAYER, vocab_size=256)
    truth = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "m")
    prompt = "The quick brown fox jumps over the lazy dog. " * 2
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "m")(prompt, return_tensors="pt").input_ids
    expected = truth.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :].tolist()
    assert mlxq.generate(tmp_path / "m", prompt, ignore_chat_template=True, max_tokens=8).tokens == tuple(
        expected
    )


def test_fp8_experts_one_by_one_mean_what_the_fused_ones_do(tmp_path):
    """transformers writes the model. Its experts are then rounded to FP8, and stored in both layouts."""
    rng, config = np.random.default_rng(0), {"quant_method": "fp8", "weight_block_size": [32, 32]}
    save_reference("qwen3_5_moe", "other head", fused := tmp_path / "fused")
    single = shutil.copytree(fused, tmp_path / "single")
    floats = {name: np.array(array) for name, array in mx.load(fused / "model.safetensors").items()}
    codes = {name: array for name, array in floats.items() if ".experts." not in name}
    for name in sorted(floats.keys() - codes.keys()):
        module, _, kind = name.rpartition(".")
        for expert, weight in enumerate(floats[name]):
            projections = ["down_proj"] if kind == "down_proj" else ["gate_proj", "up_proj"]
            for projection, rows in zip(projections, np.split(weight, len(projections)), strict=True):
                parts, rows[:] = make.fp8(rng, rows.shape, (32, 32))
                codes |= {f"{module}.{expert}.{projection}{suffix}": part for suffix, part in parts.items()}
    make.save(fused / "model.safetensors", floats)
    make.save(single / "model.safetensors", codes)
    make.set_config(single, quantization_config=config)
    truth = transformers.AutoModelForImageTextToText.from_pretrained(fused)(torch.tensor(TOKENS)).logits
    assert error(Source(single).load(), truth[0].detach().numpy()) < 3e-3

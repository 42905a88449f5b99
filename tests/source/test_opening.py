"""Every command opens a model through the same readers and translation."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from foreign_checkpoints import awq, compressed, fp8, make_pair, set_config
from mixed_models import make_mixed
from mlx_lm.utils import load_model
from models import contents, make_model

import mlxq
from mlxq.source.opening import open_model

TOKENS = mx.arange(40)[None] * 7
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
W8A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {
                "num_bits": 8,
                "type": "int",
                "symmetric": True,
                "strategy": "group",
                "group_size": 32,
            },
        }
    },
}
UE8M0 = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
SOURCES = {
    "AWQ": (
        {"quant_method": "awq", "bits": 4, "group_size": 32},
        lambda rng, _, shape: awq(rng, shape),
        True,
    ),
    "W8A16": (W8A16, lambda rng, _, shape: compressed(rng, shape, bits=8), True),
    "FP8 by powers of two": (UE8M0, lambda rng, _, shape: fp8(rng, shape, (32, 32), powers=True), True),
    "FP8 that only claims them": (UE8M0, lambda rng, _, shape: fp8(rng, shape, (32, 32)), False),
}


def logits(model):
    model.set_dtype(mx.float32)
    return np.array(model(TOKENS))[0]


def error(ours, truth):
    return np.median(np.linalg.norm(ours - truth, axis=-1) / np.linalg.norm(truth, axis=-1))


def resave_rope(folder):
    """As transformers 5 writes it, which mlx-lm's Qwen2 does not read."""
    config = json.loads((folder / "config.json").read_text())
    del config["rope_theta"]
    (folder / "config.json").write_text(json.dumps(config | ROPE))


@pytest.mark.parametrize("kind", SOURCES)
def test_a_foreign_source_runs_rightly_and_packed_where_mlx_has_its_grid(tmp_path, kind):
    settings, encode, packed = SOURCES[kind]
    source, plain = make_pair(tmp_path, settings, encode, "qwen2", rope_theta=50.0)
    resave_rope(source)
    model, truth = open_model(source, None, False).lazy.load(), logits(load_model(plain)[0])
    assert ("scales" in model.layers[0].mlp.up_proj) == packed and error(logits(model), truth) < 0.01
    assert mlxq.generate(source, "hi", max_tokens=2).tokens == mlxq.generate(plain, "hi", max_tokens=2).tokens
    mlxq.quantize(source, None if packed else "8bit", tmp_path / "out", method="rtn")
    assert error(logits(load_model(tmp_path / "out")[0]), truth) < 0.05


def test_eval_translates_a_16_bit_folder(tmp_path):
    source = make_model(tmp_path / "source", "qwen2", rope_theta=50.0)
    resave_rope(resaved := shutil.copytree(source, tmp_path / "resaved"))
    assert mlxq.evaluate(resaved, source, windows=1)[0]["kl"] < 1e-6


def test_an_unknown_setting_is_refused_but_an_mlx_folder_still_runs(tmp_path):
    settings, encode, _ = SOURCES["AWQ"]
    source, _ = make_pair(tmp_path, settings | {"twist": 3}, encode)
    with pytest.raises(mlxq.MlxqError, match="`twist`, which may change"):
        mlxq.generate(source, "hi")
    folder = make_mixed(tmp_path / "mlx")
    set_config(
        folder, quantization=json.loads((folder / "config.json").read_text())["quantization"] | {"twist": 3}
    )
    set_config(folder, hidden_act="relu")
    assert len(mlxq.generate(folder, "hi", max_tokens=2).tokens) == 2


def test_eval_refuses_another_checkpoint_of_the_same_shapes(tmp_path):
    def tuned(weights):
        weights["model.layers.1.mlp.up_proj.weight"] *= 1.02

    mlxq.quantize(source := make_model(tmp_path / "source"), "4bit", out := tmp_path / "out", method="rtn")
    before = contents(out)
    for other in (make_model(tmp_path / "tuned", edit=tuned), make_model(tmp_path / "theta", rope_theta=5.0)):
        with pytest.raises(mlxq.MlxqError, match="was not made from"):
            mlxq.evaluate(out, other, windows=1, save=True)
    assert contents(out) == before
    same = mlxq.evaluate(out, make_model(tmp_path / "resharded", shards=2), windows=1)
    assert same[0]["kl"] == mlxq.evaluate(out, source, windows=1)[0]["kl"]


def test_a_prompt_beyond_the_context_is_refused_before_any_weight_is_read(tmp_path):
    source, stages = make_model(tmp_path, max_position_embeddings=32), []
    with pytest.raises(mlxq.MlxqError, match=r"context of .* is 32"):
        mlxq.generate(source, "word " * 20, progress=lambda *stage: stages.append(stage))
    assert stages == []
    with pytest.raises(mlxq.MlxqError, match=r"context of .* is 32"):
        mlxq.chat(source).say("word " * 20)
    reply = mlxq.generate(source, "word " * 5, max_tokens=-1)
    assert reply.prompt_tokens + len(reply.tokens) <= 32


@pytest.mark.parametrize("sizes", [(320, 384), (384, 320)])
def test_a_draft_may_pad_its_vocabulary_differently(tmp_path, sizes):
    model, draft = (make_model(tmp_path / str(n), dtype=mx.float32, vocab_size=n) for n in sizes)
    options = {"max_tokens": 24, "repetition_penalty": 1.5}
    assert (
        mlxq.generate(model, "hi", draft_model=draft, **options).tokens
        == mlxq.generate(model, "hi", **options).tokens
    )

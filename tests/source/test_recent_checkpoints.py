"""Checkpoints as publishers save them: each is read as the model reads it, or refused for its true cause."""

import json
import re

import foreign_checkpoints as make
import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm import load
from models import ARCHITECTURES, BASE, make_model, write_tokenizer
from tokenizers import Tokenizer

import mlxq
from mlxq import MlxqError
from mlxq.corpus.chat import chat_text
from mlxq.source.architecture import load_tokenizer
from mlxq.source.checkpoint import Source

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
TOKENS = mx.array(np.random.default_rng(0).integers(0, 256, (1, 40)))
SPARSE = ARCHITECTURES["deepseek_v3"] | {"index_head_dim": 64, "index_n_heads": 2, "qk_rope_head_dim": 32}


def assert_same_weights(quantized, plain):
    found, expected = Source(quantized).weights(), Source(plain).weights()
    assert found.keys() == expected.keys()
    assert [name for name in found if not mx.array_equal(found[name], expected[name])] == []


def change_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def with_marks(folder, *marks):
    """Give the tokenizer these tokens in place of spare ones."""
    text = (folder / "tokenizer.json").read_text()
    for number, mark in enumerate(marks):
        text = text.replace(f'"<{number}>"', json.dumps(mark, ensure_ascii=False))
    (folder / "tokenizer.json").write_text(text)
    return [Tokenizer.from_str(text).token_to_id(mark) for mark in marks]


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3_moe"])
@pytest.mark.parametrize("value", [0, 0.5])
def test_autogptqs_biases_on_layers_that_have_none_are_dropped_if_they_are_zero(
    tmp_path, architecture, value
):
    def encode(rng, module, shape):
        parts, values = make.gptq(rng, shape)
        is_real = architecture == "qwen2" and re.search("[qkv]_proj", module)
        return parts | ({} if is_real else {".bias": np.full(shape[0], value, np.float16)}), values

    quantized, plain = make.make_pair(tmp_path, GPTQ, encode, architecture)
    if value:
        with pytest.raises(MlxqError, match="bias is not zero"):
            Source(quantized)
    else:
        assert_same_weights(quantized, plain)
        assert "model.layers.0.self_attn.o_proj.bias" in Source(quantized).dropped


def test_deepseeks_4_bit_experts_beside_fp8_keep_their_codes(tmp_path):
    def encode(rng, module, shape):
        if ".experts." not in module:
            return make.fp8(rng, shape, (32, 32), ".scale", powers=True)
        parts, values = make.mxfp4(rng, shape, (".weight", ".scale"))
        return parts | {".weight": parts[".weight"].view(np.int8)}, values

    settings = {"quant_method": "fp8", "weight_block_size": [32, 32], "expert_dtype": "fp4"}
    assert_same_weights(*(pair := make.make_pair(tmp_path, settings, encode, "qwen3_moe")))
    assert Source(pair[0]).stored_grids["model.layers.0.mlp.switch_mlp.up_proj"].mode == "mxfp4"


def test_mimos_keys_and_values_share_their_blocks_by_head(tmp_path):
    heads, keys, values, block = 2, 48, 32, 32
    joined = [
        make.fp8(np.random.default_rng(head), (keys + values, 64), (block, block)) for head in range(heads)
    ]

    def encode(rng, module, shape):
        if not module.endswith(("k_proj", "v_proj")):
            return None
        rows, blocks = (slice(keys), slice(2)) if "k_proj" in module else (slice(keys, None), slice(2, None))
        codes = np.concatenate([parts[".weight"].codes[rows] for parts, _ in joined])
        scales = np.concatenate([parts[".weight_scale_inv"][blocks] for parts, _ in joined])
        meant = np.concatenate([floats[rows] for _, floats in joined])
        return {".weight": make.Fp8(codes), ".weight_scale_inv": scales}, meant

    sizes = {"head_dim": keys, "v_head_dim": values, "num_attention_heads": 2, "num_key_value_heads": heads}
    config = {
        **sizes,
        **{f"swa_{key}": size for key, size in sizes.items()},
        **{"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 0], "sliding_window_size": 8},
        **{"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_group": 1},
        **{
            "n_shared_experts": None,
            "routed_scaling_factor": None,
            "topk_method": "noaux_tc",
            "topk_group": 1,
        },
        **{"scoring_func": "sigmoid", "norm_topk_prob": True, "layernorm_epsilon": 1e-5},
        **{"swa_rope_theta": 1e4, "partial_rotary_factor": 0.5},
    }
    settings = {"quant_method": "fp8", "weight_block_size": [block, block]}
    assert_same_weights(*make.make_pair(tmp_path, settings, encode, "mimo_v2_flash", **config))


def _compressed_nvfp4(rng, shape):
    parts, _ = make.modelopt(rng, shape)
    codes = np.stack([parts[".weight"] & 15, parts[".weight"] >> 4], -1).reshape(shape)
    values = make.E2M1[codes] * np.repeat(make.e4m3(parts[".weight_scale"].codes), 16, -1) / 4096
    packed = {".weight_packed": parts[".weight"], ".weight_scale": parts[".weight_scale"]}
    return packed | {".weight_global_scale": np.array([4096], np.float32)}, values


MIXED = {
    "modelopt": (
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4", "group_size": 16}},
        },
        make.modelopt,
    ),
    "compressed-tensors": (
        {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision",
            "config_groups": {
                "group_0": {
                    "format": "float-quantized",
                    "targets": ["re:.*self_attn.*"],
                    "weights": {"num_bits": 8, "type": "float", "strategy": "channel"},
                },
                "group_1": {
                    "format": "nvfp4-pack-quantized",
                    "targets": ["re:.*mlp.*"],
                    "weights": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
                },
            },
        },
        _compressed_nvfp4,
    ),
}


@pytest.mark.parametrize("writer", MIXED)
def test_fp8_attention_beside_nvfp4_layers(tmp_path, writer):
    settings, nvfp4 = MIXED[writer]

    def encode(rng, module, shape):
        return nvfp4(rng, shape) if ".mlp." in module else make.fp8(rng, shape, (1, 999), ".weight_scale")

    assert_same_weights(*make.make_pair(tmp_path, settings, encode))


def test_scales_in_an_unknown_encoding_are_refused_by_name(tmp_path):
    layers = {"a": {"quant_algo": "NVFP4", "weight_scale_encoding": "csf_32x2_v1"}}
    settings = MIXED["modelopt"][0] | {"quantized_layers": layers}
    quantized, _ = make.make_pair(tmp_path, settings, lambda rng, module, shape: make.modelopt(rng, shape))
    with pytest.raises(MlxqError, match="weight_scale_encoding"):
        Source(quantized)


def _without(pattern):
    return lambda weights: [weights.pop(name) for name in list(weights) if re.search(pattern, name)]


@pytest.mark.parametrize(
    ("architecture", "edit", "config", "words"),
    [
        (
            "deepseek_v32",
            r"1\.self_attn\.indexer",
            {"indexer_types": ["full", "shared"]},
            '"indexer_types".*shared',
        ),
        ("qwen3_moe", r"[qk]_norm", {}, "variant of 'qwen3_moe' that mlx-lm cannot build"),
        ("llama", "^$", {"intermediate_size": 256, "dense_mlp_size": 128}, 'ignores "dense_mlp_size"'),
        ("llama", r"1\.mlp\.up_proj", {}, "same model"),
        ("llama", "^$", {"num_hidden_layers": 3}, "same model"),
        ("llama", "^$", {"intermediate_size": 256}, "same model"),
    ],
)
def test_only_a_damaged_download_is_blamed(tmp_path, architecture, edit, config, words):
    make_model(tmp_path, architecture, edit=_without(edit), **(SPARSE if "deepseek" in architecture else {}))
    make.set_config(tmp_path, **config)
    with pytest.raises(MlxqError, match=words) as refusal:
        Source(tmp_path)
    assert ("same model" in str(refusal.value)) == (words == "same model")


def test_unknown_names_are_not_blamed_on_the_download(tmp_path):
    make_model(
        tmp_path, edit=lambda weights: weights.update({"model.last.weight": weights.pop("model.norm.weight")})
    )
    with pytest.raises(MlxqError, match="variant of 'llama' that mlx-lm cannot build"):
        Source(tmp_path)


@pytest.mark.parametrize("gain", [48, 1])
def test_a_float16_model_that_overflows_computes_in_float32(tmp_path, gain):
    def massive(weights):
        weights["model.embed_tokens.weight"][:, 0] = 0
        weights["model.embed_tokens.weight"][258] = mx.eye(64)[0]  # <|user|>
        weights["model.layers.0.self_attn.o_proj.weight"] *= 0
        for name in ("gate_proj", "up_proj"):
            weights[f"model.layers.0.mlp.{name}.weight"][0] = gain * mx.eye(64)[0]

    source, out = make_model(tmp_path / "source", dtype=mx.float16, edit=massive), tmp_path / "out"
    chat = mx.concatenate([mx.array([[258]]), TOKENS[:, :7]], 1)
    assert mx.isfinite(load(str(source))[0](chat)).all() == (gain == 1)
    report = mlxq.quantize(source, "8bit", out, method="rtn")
    logits = (model := load(str(out))[0])(chat)
    assert mx.isfinite(logits).all() and logits.dtype == (mx.float16 if gain == 1 else mx.float32)
    assert any("float16" in note for note in report["notes"]) == (gain > 1)
    assert report["bytes"] == sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    assert mlxq.verify(out, source=source).findings == []


def test_deepseek_v32_gets_its_chat_format_in_stock_mlx_lm(tmp_path):
    source, out = make_model(tmp_path / "source", "deepseek_v32", **SPARSE), tmp_path / "out"
    with_marks(source, "\uff5cDSML\uff5c")
    change_json(source / "tokenizer_config.json", chat_template=None)
    mlxq.quantize(source, "8bit", out, method="rtn")
    for tokenizer in (load(str(out))[1], load_tokenizer(source)):
        assert "<\uff5cUser\uff5c>Hi<\uff5cAssistant" in chat_text(
            tokenizer, [{"role": "user", "content": "Hi"}]
        )


def test_stock_mlx_lm_stops_at_every_end_of_the_harmony_format(tmp_path):
    source, out = make_model(tmp_path / "source", "gpt_oss"), tmp_path / "out"
    ends = with_marks(source, "<|return|>", "<|call|>", "<|start|>", "<|channel|>", "<|message|>")[:2]
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": ends[0], "top_k": 3}))
    mlxq.quantize(source, "8bit", out, method="rtn")
    assert load(str(out))[1].eos_token_ids >= set(ends)
    assert json.loads((out / "generation_config.json").read_text()) == {"eos_token_id": ends, "top_k": 3}


@pytest.mark.parametrize("rule", ["{{ raise_exception('A system message must be first') }}", ""])
def test_system_messages_that_a_template_has_no_place_for_are_kept(tmp_path, rule):
    tokenizer = load_tokenizer(make_model(tmp_path))
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}" + rule + "{% else %}"
        "[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
    )
    turns = [("developer", "a"), ("developer", "b"), ("user", "c"), ("system", "d")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert chat_text(tokenizer, messages) == "[system]a\n\nb[user]c[user]d"


@pytest.mark.parametrize("architecture", ["youtu", "qwen2_vl"])
def test_yarn_does_not_keep_stock_mlx_lm_from_the_tokenizer(tmp_path, architecture):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 1e4}
    source, out = tmp_path / "source", tmp_path / "out"
    if architecture == "youtu":
        sizes = {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32}
        make_model(source, "youtu_llm", dtype=mx.float32, v_head_dim=32, num_key_value_heads=2, **sizes)
        make.set_config(source, model_type="youtu", rope_parameters=rope)
    else:
        make_model(source, architecture, dtype=mx.float32)
        text = BASE | {"model_type": "qwen2_vl_text", "rope_parameters": rope | {"mrope_section": [4, 6, 6]}}
        make.set_config(source, text_config=text)
    mlxq.quantize(source, {"*": 16, "*.0.mlp.up_proj": 8}, out, method="rtn")
    expected = Source(source).load()(TOKENS)
    for model in (load(str(out))[0], Source(out).load()):
        assert mx.abs(model(TOKENS) - expected).max() < 0.03 * expected.std()


def test_a_text_model_that_only_mlx_vlm_knows_is_calibrated(tmp_path):
    from mlx_vlm.models.deepseek_v4 import Model, ModelConfig
    from mlx_vlm.utils import load_model

    config = {
        **{"model_type": "deepseek_v4", "vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 1},
        **{
            "num_attention_heads": 2,
            "head_dim": 128,
            "q_lora_rank": 64,
            "qk_rope_head_dim": 64,
            "o_groups": 2,
        },
        **{"o_lora_rank": 64, "moe_intermediate_size": 64, "n_routed_experts": 4, "num_experts_per_tok": 4},
        **{"num_hash_layers": 0, "compress_ratios": [0], "num_nextn_predict_layers": 0},
    }
    (source := tmp_path / "source").mkdir()
    mx.random.seed(0)
    weights = {
        name: mx.random.normal(w.shape) * w.shape[-1] ** -0.5 if w.ndim > 1 else w
        for name, w in tree_flatten(Model(ModelConfig.from_dict(config)).parameters())
    }
    mx.save_safetensors(str(source / "model.safetensors"), weights)
    (source / "config.json").write_text(json.dumps(config))
    write_tokenizer(source)
    report = mlxq.quantize(source, "6bit", out := tmp_path / "out", calibration_tokens=512)
    solvers = {path.rpartition(".0.")[2]: module["solver"] for path, module in report["modules"].items()}
    assert solvers["attn.wq_b"] == solvers["ffn.switch_mlp.down_proj"] == "calibrated"
    expected, found = (load_model(folder).language_model(TOKENS).logits for folder in (source, out))
    assert mx.linalg.norm(found - expected) < 0.15 * mx.linalg.norm(expected)

"""A PEFT adapter given as the model. The right logits are those of peft's own, unmerged, forward pass."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from models import BASE, MOE, contents, write_tokenizer

import mlxq
from mlxq.source.checkpoint import Source

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

TOKENS = np.random.default_rng(0).integers(0, 320, (1, 24))
TIED = {"tie_word_embeddings": True}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
SQUARE = {"intermediate_size": 64, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}

CASES = {
    "all linear": ("llama", {}, {"target_modules": "all-linear"}),
    "rsLoRA and patterns": (
        "llama",
        {},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.self_attn\.q_proj": 3}},
    ),
    "DoRA": ("llama", {}, {"use_dora": True, "target_modules": ["down_proj", "embed_tokens"]}),
    "biases": ("qwen2", {}, {"bias": "all", "lora_bias": True}),
    "tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "kept tied": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved modules": ("llama", TIED, {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "saved and tied": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "trained tokens": ("llama", TIED, {"trainable_token_indices": [*map(int, np.unique(TOKENS))]}),
    "Conv1D": ("gpt2", TIED, {"target_modules": ["c_attn", "c_proj"]}),
    "experts one by one": ("qwen3_moe", MOE | {"moe_intermediate_size": 32}, EXPERTS),
    "renamed experts": ("mixtral", LOCAL, EXPERTS),
    "transposed square experts": ("gpt_oss", LOCAL | SQUARE, EXPERTS),
}


def train(folder, kind="llama", sizes=None, settings=None, tokens=None):
    """Save a base and an adapter with random values in all that it trains, and return peft's logits."""
    torch.manual_seed(0)
    known = transformers.AutoConfig.for_model(kind)
    sizes = {key: value for key, value in (BASE | (sizes or {})).items() if hasattr(known, key)}
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
    write_tokenizer(folder / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings or {})).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1 * parameter.requires_grad)
        model.save_pretrained(folder / "adapter")
        return model(torch.tensor(TOKENS)).logits.numpy()


def error(model, truth):
    return np.linalg.norm(np.array(model(mx.array(TOKENS))) - truth) / np.linalg.norm(truth)


def edit(folder, **settings):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_gives_pefts_logits(tmp_path, case):
    truth = train(tmp_path, *CASES[case])
    assert (
        error(Source(tmp_path / "adapter").load(), truth)
        < 2e-3
        < 0.02
        < error(Source(tmp_path / "base").load(), truth)
    )


@pytest.mark.filterwarnings("ignore")
def test_added_tokens_and_the_adapters_template_reach_the_folder(tmp_path):
    truth, adapter = train(tmp_path, tokens=352), tmp_path / "adapter"
    (tmp_path / "base" / "chat_template.jinja").write_text("the base's")
    write_tokenizer(adapter)
    edit(adapter, base_model_name_or_path="base")
    report = mlxq.quantize(adapter, "8bit", tmp_path / "out")
    model, tokenizer = mlx_lm.load(str(tmp_path / "out"))
    assert error(model, truth) < 0.03 and "<|assistant|>" in tokenizer.chat_template
    assert "merged into its base" in report["notes"][0] and str(tmp_path) not in json.dumps(report)
    assert not mlxq.verify(tmp_path / "out", adapter).findings
    with pytest.raises(mlxq.MlxqError, match="holds the source"):
        mlxq.quantize(adapter, "8bit", tmp_path / "base", force=True)


def test_an_adapter_on_the_hub_is_planned_without_its_bases_weights(hub, tmp_path):
    truth = train(tmp_path)
    edit(tmp_path / "adapter", base_model_name_or_path="org/base")
    hub.repos |= {f"org/{name}": contents(tmp_path / name) for name in ("base", "adapter")}
    mlxq.plan("org/adapter", "4bit")
    assert not list((tmp_path / "hub-cache").rglob("model.safetensors"))
    assert error(Source("org/adapter").load(), truth) < 2e-3


def test_a_quantized_base_keeps_the_codes_of_what_the_adapter_leaves(tmp_path):
    truth = train(tmp_path)
    mlxq.quantize(tmp_path / "base", "8bit", tmp_path / "packed")
    edit(tmp_path / "adapter", base_model_name_or_path=str(tmp_path / "packed"))
    source = Source(tmp_path / "adapter")
    assert error(source.load(), truth) < 0.03
    assert {"k_proj", "v_proj"} & {path.rpartition(".")[2] for path in source.stored_grids} == {"k_proj"}


def test_what_cannot_be_merged_is_refused_by_name(tmp_path):
    train(tmp_path)
    train(tmp_path / "other", sizes={"hidden_size": 32})
    saved = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    for settings, message in [
        ({"peft_type": "PROMPT_TUNING"}, "only LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"alpha_pattern": {"(": 1}}, "malformed"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": str(tmp_path / "gone")}, "Set base_model_name_or_path"),
        ({"base_model_name_or_path": str(tmp_path / "other" / "base")}, "does not fit its base"),
    ]:
        edit(tmp_path / "adapter", **saved | settings)
        with pytest.raises(mlxq.MlxqError, match=message):
            Source(tmp_path / "adapter")

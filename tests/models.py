"""Small random models, saved as real checkpoints with a real tokenizer."""

import json
import re
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from mlxq.source.architecture import model_builder

VOCABULARY = 320
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

BASE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCABULARY,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}
MOE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}

ARCHITECTURES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "phi3": {},
    "gemma3_text": {"sliding_window": 8, "sliding_window_pattern": 2},
    "gpt2": {
        "n_ctx": 1024,
        "n_embd": 64,
        "n_head": 2,
        "n_layer": 2,
        "n_positions": 1024,
        "layer_norm_epsilon": 1e-5,
    },
    "mixtral": LOCAL,
    "qwen3_moe": MOE,
    "qwen2_moe": MOE | {"shared_expert_intermediate_size": 64, "norm_topk_prob": False},
    "granitemoe": LOCAL
    | {
        "logits_scaling": 1.0,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.5,
        "attention_bias": False,
        "tie_word_embeddings": True,
    },
    "gpt_oss": LOCAL | SLIDING,
    "deepseek_v3": {
        "moe_intermediate_size": 64,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 32,
        "q_lora_rank": 64,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
    "qwen3_next": MOE
    | {
        "shared_expert_intermediate_size": 64,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "partial_rotary_factor": 0.5,
        "full_attention_interval": 2,
    },
    "qwen2_vl": {"text_config": BASE | {"model_type": "qwen2"}, "vision_config": {"depth": 1}},
}


def write_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({character: i for i, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"])
    tokenizer.add_tokens([f"<{i}>" for i in range(VOCABULARY - tokenizer.get_vocab_size())])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _one_by_one(weights):
    """Experts as Hugging Face checkpoints store them."""
    for name, array in weights.items():
        if "switch_mlp" in name:
            yield from ((name.replace("switch_mlp", f"experts.{e}"), w) for e, w in enumerate(array))
        else:
            yield name, array


def make_model(folder, architecture="llama", *, dtype=mx.bfloat16, edit=None, shards=1, seed=0, **settings):
    """Save a random model. `edit(weights)` may change the tensors in place, under mlx-lm's names."""
    folder.mkdir(parents=True, exist_ok=True)
    config = BASE | {"model_type": architecture} | ARCHITECTURES.get(architecture, {}) | settings
    model = model_builder(folder, config, trust_remote_code=True)(config)
    mx.random.seed(seed)
    weights = {}
    for name, array in tree_flatten(model.parameters()):
        if array.ndim > 1:
            array = mx.random.normal(array.shape, stream=mx.cpu) * array.shape[-1] ** -0.5
        elif re.search(r"A_log|bias|sinks", name):
            array = mx.random.normal(array.shape, stream=mx.cpu) * 0.1
        weights[name] = array.astype(dtype)
    if edit:
        edit(weights)
    if architecture in ("qwen3_moe", "qwen2_moe", "deepseek_v3"):
        weights = dict(_one_by_one(weights))
    if "vision_config" in config:
        weights["visual.blocks.0.attn.qkv.weight"] = mx.ones((8, 64), dtype)
    files = {
        name: f"model-{i % shards + 1:05d}-of-{shards:05d}.safetensors" for i, name in enumerate(weights)
    }
    if shards == 1:
        files = dict.fromkeys(weights, "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        mx.save_safetensors(str(folder / file), {n: w for n, w in weights.items() if files[n] == file})
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def make_own_model(folder, change=lambda code: code, **settings):
    """A model whose architecture is `fused_moe.py`, after `change` to that file's text."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "fused_moe.py").write_text(change(Path(__file__).with_name("fused_moe.py").read_text()))
    return make_model(folder, "fused_moe", model_file="fused_moe.py", **settings)


def ternary(weights):
    """An `edit`: every projection gets rows of -a, 0 and a, with zeros of either sign."""
    for name, array in weights.items():
        if name.endswith("_proj.weight"):
            scale = mx.random.uniform(0.05, 0.15, (*array.shape[:-1], 1))
            weights[name] = (mx.clip(mx.round(array * 10), -1, 1) * scale).astype(array.dtype)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

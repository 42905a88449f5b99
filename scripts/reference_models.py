"""Small random models of every architecture, built, saved and run by transformers. Needs torch."""

import copy
import dataclasses
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx_lm.models
import numpy as np
from mlx_lm.utils import MODEL_REMAPPING
from published import write_tokenizer
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

Config = dict[str, Any]

VARIANTS = ("as saved", "other head", "YaRN")
"""The second ties a head that is untied by default, or unties it. It also keeps the names and the fused
experts that transformers has in memory, where the first is saved in the layout of the published models."""

WINDOW = 16
TOKENS = np.random.default_rng(0).integers(3, 256, (1, 3 * WINDOW))

_SIZES = {
    1: "n_shared_experts num_shared_experts first_k_dense_replace num_dense_layers topk_group "
    "mamba_n_groups n_groups attn_layer_offset",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts n_group "
    "num_expert_group linear_num_key_heads zero_expert_num attn_layer_period max_window_layers num_layers",
    4: "num_hidden_layers n_layer n_layers num_attention_heads n_head n_heads linear_num_value_heads "
    "linear_num_heads index_n_heads num_sliding_attention_heads layer_group_size",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads "
    "num_heads",
    WINDOW: "sliding_window attention_window_size attention_chunk_size chunk_size mamba_chunk_size",
    32: "head_dim kv_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim "
    "linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim mamba_d_state ssm_state_size "
    "state_size time_step_rank mamba_dt_rank hidden_size_per_layer_input laurel_rank block_multiple_of",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size index_head_dim global_head_dim "
    "moe_hidden_size",
    128: "hidden_size n_embd d_model lru_width",
    256: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_hidden_size mamba_d_ssm",
    320: "vocab_size vocab_size_per_layer_input",
}
SMALL: Config = {name: size for size, names in _SIZES.items() for name in names.split()}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
"""Given to each config class that has the field. Everything else keeps transformers' default."""

_TOWER_SIZES = {
    1: "depth num_hidden_layers conf_num_hidden_layers",
    2: "num_heads num_attention_heads num_key_value_heads",
    32: "hidden_size embed_dim intermediate_size out_hidden_size",
}
SMALL_TOWER = {name: size for size, names in _TOWER_SIZES.items() for name in names.split()}

_ALTERNATE = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_CONV = {"layer_types": ["conv", "full_attention"] * 2}
_LATENT = {"num_key_value_heads": 4}
_GRANITE = {"attention_multiplier": 0.125}
_GEMMA4 = _ALTERNATE | {"global_head_dim": 64, "num_global_key_value_heads": 1, "attention_k_eq_v": True}


def _mrope(theta: float, sections: list[int], **more: object) -> Config:
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": theta, "mrope_section": sections, **more}
    }


TRAITS: dict[str, Config] = {
    **dict.fromkeys(["deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "minicpm3"], _LATENT),
    **dict.fromkeys(["longcat_flash", "mistral4", "bailing_hybrid", "youtu"], _LATENT),
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text"], _mrope(1e6, [4, 6, 6])),
    **dict.fromkeys(["qwen3_vl_text", "qwen3_vl_moe_text"], _mrope(5e6, [6, 5, 5])),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], _HYBRID | _mrope(1e7, [2, 1, 1])),
    "cohere2": _ALTERNATE,
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 128, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": _LATENT | {"n_group": 1},
    "gemma3_text": _ALTERNATE,
    "gemma3n_text": _ALTERNATE
    | {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _GEMMA4 | {"enable_moe_block": True},
    "gemma4_unified_text": _GEMMA4,
    "gpt_neox": {"intermediate_size": 512},
    "llama4_text": {"num_experts_per_tok": 1},
    "minimax_m3_vl_text": {"rotary_dim": 32},
    "ministral": _ALTERNATE,
    "recurrent_gemma": {"num_key_value_heads": 1},
    "gptj": {"rotary_dim": 16},
    **dict.fromkeys(["granite", "granitemoe"], _GRANITE),
    "granitemoehybrid": _HYBRID | _GRANITE,
    "kimi_linear": _LATENT | _HYBRID,
    "lfm2": _CONV,
    "lfm2_moe": _CONV,
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "moe_latent_size": 64},
    "qwen3_next": _HYBRID,
}
"""By the text model's type: what makes a model this small whole, with every kind of its layers."""

TOWERS: dict[str, Config] = {
    "llama4": {
        "vision_config": SMALL_TOWER | dict.fromkeys(["projector_input_dim", "projector_output_dim"], 32)
    },
    "muse_glimmer": {"out_hidden_size": 32, "projector_hidden_size": 32},
    "muse_spark": {
        "audio_config": {"hidden_sizes": [32] * 4, "out_hidden_size": 128},
        "out_hidden_size": 128,
        "projector_hidden_size": 32,
    },
}
"""Where a wrapper needs more than `SMALL_TOWER`."""

_TRAINING = r"drop|init|loss|cache|^output_|jitter|kernels|^_|^is_|^tie_|^return|mambapy|fp32|^time_step_m"

ALSO = ("gemma3n_text", "gemma4_unified_text", "ministral", "qwen3_5_moe_text", "qwen3_5_text", "youtu")
"""Types that mlx-lm has under another name."""

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": WINDOW}


def model_types() -> list[str]:
    """Those of the language models that both transformers and mlx-lm have."""
    known = {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)} | {
        *MODEL_REMAPPING,
        *ALSO,
    }
    return sorted(known & {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *_wrappers()})


def _wrappers() -> dict[str, str]:
    return modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def _shrunk(config: Any, sizes: Config) -> Config:
    fields = {field.name for field in dataclasses.fields(config)}
    return {key: size for key, size in sizes.items() if key in fields} | {"model_type": config.model_type}


def small_config(model_type: str, variant: str, **changes: object) -> Any:
    """A small config with the one trait of `variant`, or None if the type cannot have it."""
    default = CONFIG_MAPPING[model_type]()
    text = default.get_text_config()
    settings = _shrunk(text, SMALL) | copy.deepcopy(TRAITS.get(text.model_type, {}))
    if not getattr(text, "sliding_window", None) and "sliding_attention" not in settings.get(
        "layer_types", ()
    ):
        settings.pop("sliding_window", None)
    tied = getattr(default, "tie_word_embeddings", False) != (variant == "other head")
    settings["tie_word_embeddings"] = tied
    settings |= changes
    if variant == "YaRN":
        rope = settings.get("rope_parameters") or copy.deepcopy(getattr(text, "rope_parameters", None)) or {}
        if not (scaled := rope.get("full_attention", rope)) or scaled["rope_type"] != "default":
            return None
        scaled.update(YARN)
        settings["rope_parameters"] = rope
    if text is default:
        del settings["model_type"]
        return type(default)(**settings)
    towers = {
        key: _shrunk(tower, SMALL_TOWER) for key in default.sub_configs if (tower := getattr(default, key))
    }
    towers |= TOWERS.get(model_type, {})
    return type(default)(**towers | {"text_config": settings, "tie_word_embeddings": tied})


def other_settings(model_type: str) -> Iterator[Config]:
    """Changes of one setting each: every flag, factor, bound and activation but those of training."""
    text = small_config(model_type, VARIANTS[0]).get_text_config()
    for field in dataclasses.fields(text):
        if re.search(_TRAINING, name := field.name) or name in SMALL:
            continue
        if isinstance(value := text.__dict__.get(name), bool):
            yield {name: not value}
        elif isinstance(value, float) or re.search("multiplier|scal(ar|e_|ing_f)|softcap|clip|limit$", name):
            if value is None or isinstance(value, int | float):
                yield {name: 0.1 if "eps" in name else value / 2 if value else 0.5}
        elif isinstance(value, str) and "act" in name:
            yield {name: "relu"}
    if not getattr(text, "sliding_window", WINDOW):
        yield {"sliding_window": WINDOW, "use_sliding_window": True}
    if (rope := getattr(text, "rope_parameters", None)) and "rope_theta" in rope:
        yield {"rope_parameters": rope | {"rope_theta": 100.0}}


def save_reference(model_type: str, variant: str, folder: Path, **changes: object) -> np.ndarray | None:
    """Save a random float32 model in `folder`. Returns transformers' logits [tokens, vocabulary] for it.

    `changes` are settings of the language model. The logits are kept beside the folder for a later call.
    """
    if (saved := folder.with_name(f"{folder.name}.npy")).exists():
        return np.load(saved)
    import torch
    import transformers

    transformers.logging.disable_progress_bar()

    if not (config := small_config(model_type, variant, **changes)):
        return None
    name = _wrappers().get(model_type) or modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
    torch.manual_seed(0)
    model = getattr(transformers, name)._from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for key, tensor in model.state_dict(keep_vars=True).items():
            if tensor.ndim > 1 and "A_log" not in key:
                tensor.normal_(std=tensor.shape[-1] ** -0.5)
            elif tensor.requires_grad or "bias" in key:
                tensor.add_(torch.randn_like(tensor) * 0.1)
            # Gemma 3n and 4 do not scale attention scores. Scores that large would amplify any rounding.
            if re.match("gemma(3n|4)", model_type) and key.endswith("q_norm.weight"):
                tensor.mul_(0.125)
        logits = model(input_ids=torch.tensor(TOKENS), use_cache=False).logits[0].numpy()
    model.save_pretrained(folder, save_original_format=variant != "other head")
    write_tokenizer(folder)
    np.save(saved, logits)
    return logits

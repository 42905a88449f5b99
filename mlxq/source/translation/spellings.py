"""How each setting that mlx-lm reads follows from transformers' settings of the same model.

A rule is listed under mlx-lm's name and serves every architecture that reads that name. It raises
LookupError where the config has nothing to make the value from.
"""

import math
from collections.abc import Callable
from dataclasses import Field
from typing import Any

from mlxq.errors import MlxqError
from mlxq.source.facts import Config

Derivation = Callable[[Config], Any]


def rope_of(c: Config, layer_type: str = "full_attention") -> Config:
    """The RoPE parameters of one kind of layer, with `rope_type` always there."""
    rope = c["rope_parameters"] or {}
    rope = rope.get(layer_type, rope)
    if not rope or "rope_theta" not in rope:
        raise KeyError("rope_theta")
    return rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def _rope_scaling(c: Config) -> Config | None:
    rope = rope_of(c)
    if rope["rope_type"] in ("default", "mrope"):
        if c["model_type"] in (
            "deepseek_v2",
            "minicpm3",
        ):  # mlx-lm insists on a scaling, so this one does nothing
            length = c["max_position_embeddings"]
            return {"type": "default", "factor": 1.0, "original_max_position_embeddings": length}
        # Text needs no sections, but mlx-vlm reads them here.
        return c.get("rope_scaling") if "mrope_section" in rope else None
    scaling = {key: value for key, value in rope.items() if key != "rope_theta" and value is not None}
    scaling["type"] = rope["rope_type"]
    if rope["rope_type"] == "yarn":
        if "factor" not in scaling:
            scaling["factor"] = c["max_position_embeddings"] / scaling["original_max_position_embeddings"]
        # mlx-lm scales queries and keys by (1 + slope * mscale) / (1 + slope * mscale_all_dim).
        if "attention_factor" in scaling and (slope := 0.1 * math.log(scaling["factor"])) > 0:
            wanted = scaling["attention_factor"] * (1 + slope * scaling.get("mscale_all_dim", 0))
            if not math.isclose(wanted, 1 + slope * scaling.get("mscale", 1), rel_tol=1e-6):
                scaling["mscale"] = (wanted - 1) / slope
    return scaling


def _rope_parameters(c: Config) -> Config | None:
    scaling = _rope_scaling(c) if rope_of(c)["rope_type"] == "yarn" else None
    return (
        c["rope_parameters"] | (scaling or {})
        if "rope_theta" in c["rope_parameters"]
        else c["rope_parameters"]
    )


def _layers(c: Config, kind: str, key: str = "layer_types") -> list[bool]:
    if not c[key]:
        raise KeyError(key)
    return [name == kind for name in c[key]]


def _period(c: Config) -> int:
    """N, for a model whose every Nth layer is full attention."""
    full = _layers(c, "full_attention")
    period = full.index(True) + 1 if any(full) else len(full) + 1
    if full != [(index + 1) % period == 0 for index in range(len(full))]:
        raise MlxqError(
            "mlx-lm runs this architecture only with full attention at a fixed interval, and layer_types "
            "in config.json has none. It cannot run this model rightly: use another runtime."
        )
    return period


def _window_pattern(c: Config) -> int | str | None:
    if c["model_type"] != "exaone4":
        return _period(c)
    full = _layers(c, "full_attention")
    pattern = "".join("G" if is_full else "L" for is_full in full)
    return None if all(full) else pattern[: (pattern * 2).index(pattern, 1)]


def _layer_types(c: Config) -> list[str] | None:
    if all(_layers(c, "sliding_attention")) and c["model_type"] in ("mistral", "ministral"):
        return None  # mlx-lm needs a layer of full attention
    older = {"linear_attention": "mamba", "full_attention": "attention"}
    return [older.get(k, k) if c["model_type"] == "granitemoehybrid" else k for k in c["layer_types"]]


def _of_full_layers(key: str) -> Derivation:
    def rule(c: Config) -> Any:
        layers = {int(index): settings for index, settings in c["per_layer_config"].items()}
        return layers.get(len(c["layer_types"]) - 1, {}).get(key, c[key])

    return rule


def _dense_layers(c: Config) -> int:
    sparse = _layers(c, "sparse", "mlp_layer_types")
    return sparse.index(True) if any(sparse) else len(sparse)


def _head_dim(c: Config) -> int:
    return c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]


def _linear_attention(c: Config) -> Config:
    full = _layers(c, "full_attention")
    return {
        "full_attn_layers": [index + 1 for index, is_full in enumerate(full) if is_full],
        "kda_layers": [index + 1 for index, is_full in enumerate(full) if not is_full],
        "head_dim": c["linear_head_dim"],
        "num_heads": c["linear_num_heads"],
        "short_conv_kernel_size": c["linear_conv_kernel_dim"],
    }


OVERRIDING: dict[str, Derivation] = {
    "rope_theta": lambda c: rope_of(c)["rope_theta"],
    "rotary_emb_base": lambda c: rope_of(c)["rope_theta"],
    "rope_local_base_freq": lambda c: rope_of(c, "sliding_attention")["rope_theta"],
    "swa_rope_theta": lambda c: rope_of(c, "sliding_attention")["rope_theta"],
    "partial_rotary_factor": lambda c: c["rope_parameters"]["partial_rotary_factor"],
    "rotary_pct": lambda c: rope_of(c)["partial_rotary_factor"],
    "rotary_dim": lambda c: int(_head_dim(c) * rope_of(c)["partial_rotary_factor"]),
    "rope_scaling": _rope_scaling,
    "rope_parameters": _rope_parameters,
    "layer_types": _layer_types,
    "sliding_window_pattern": _window_pattern,
    "full_attention_interval": _period,
    "sliding_window_size": lambda c: max(c["sliding_window"], c.get("sliding_window_size", 0)),
    "position_embedding_type": lambda c: c["position_embedding_type"] or "nope",
    "global_head_dim": _of_full_layers("head_dim"),
    "num_global_key_value_heads": _of_full_layers("num_key_value_heads"),
}
"""These win over a key of that name in the file, since transformers computes by the newer spelling."""

FILLING: dict[str, Derivation] = {
    "head_dim": _head_dim,
    "partial_rotary_factor": lambda c: rope_of(c).get("partial_rotary_factor", 1.0),
    "first_k_dense_replace": _dense_layers,
    "moe_shared_expert_intermediate_size": lambda c: c["moe_intermediate_size"],
    "hidden_size_per_layer_input": lambda c: 0,
}
"""For a key that neither the file nor transformers has, and whose default in mlx-lm may be wrong."""

_REQUIRED: dict[str, Derivation] = {
    "rotary_dim": _head_dim,
    "is_moe_layer": lambda c: _layers(c, "sparse", "mlp_layer_types"),
    "hybrid_layer_pattern": lambda c: [int(sliding) for sliding in _layers(c, "sliding_attention")],
    "linear_attn_config": _linear_attention,
    "intermediate_size": lambda c: int(c.get("expand", 0) * c["hidden_size"]),
    "block_dim": lambda c: c["hidden_size"],
    "n_ctx": lambda c: c["n_positions"],
    "n_inner": lambda c: 4 * c["n_embd"],
    "num_layers": lambda c: c["num_hidden_layers"],
    "model_max_length": lambda c: c["max_position_embeddings"],
    "layernorm_epsilon": lambda c: c["rms_norm_eps"],
    "layer_norm_epsilon": lambda c: c["rms_norm_eps"],
    "swa_num_attention_heads": lambda c: c["num_attention_heads"],
    "swa_num_key_value_heads": lambda c: 2 * c["num_key_value_heads"],
    "swa_head_dim": _head_dim,
    "swa_v_head_dim": lambda c: c["v_head_dim"],
}
_BUILT_IN: Config = {
    **dict.fromkeys(["mlp_bias", "post_norm", "use_qkv_bias", "add_full_attention_sink_bias"], False),
    **dict.fromkeys(["qk_norm", "norm_topk_prob", "add_swa_attention_sink_bias"], True),
    **dict.fromkeys(["mla_scale_q_lora", "mla_scale_kv_lora"], True),
    **dict.fromkeys(["first_k_dense_replace", "shared_intermediate_size"], 0),
    **dict.fromkeys(["rope_scaling", "n_shared_experts", "sliding_window_pattern"], None),
    "attention_method": "MLA",
    "zero_expert_type": "identity",
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "layer_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}


def required_value(field: Field[Any], c: Config) -> Any:
    """The value of a key that mlx-lm requires, and that transformers derives or has built into its code."""
    if field.name == "moe_layer_freq":
        return 1 if field.type is int else [int(sparse) for sparse in _layers(c, "sparse", "mlp_layer_types")]
    if field.name in _REQUIRED:
        return _REQUIRED[field.name](c)
    return c[field.name] if field.name in c else _BUILT_IN[field.name]

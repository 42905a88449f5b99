"""The names that checkpoints, mlx-lm and other tools give to one part of a model."""

import re
from functools import lru_cache

_SAME_VALUES = {
    r"\b_(orig_mod|(checkpoint|fsdp)_wrapped_module)\.": "",
    r"\b(embeddings?|word_embeddings|wte)\b": "embed_tokens",
    r"\battention\.dense\b": "attention.o_proj",
    r"\battn\.c_([qkv])\b": r"self_attn.\1_proj",
    r"\battn\.c_proj\b": "self_attn.o_proj",
    r"\bmlp\.c_fc\b": "mlp.fc1",
    r"\bmlp\.c_proj\b": "mlp.fc2",
    r"\b(block_sparse_moe|feed_forward)\b": "mlp",
    r"\bmlp\.input_linear": "mlp.experts.gate_up_proj",
    r"\bmlp\.output_linear": "mlp.experts.down_proj",
    r"\b(experts\.switch_glu|switch_mlp)\b": "experts",
    r"\b(router(\.layer|\.gate)?|gate\.(gate_)?proj)(?=$|\.weight|\.bias)": "gate",
    r"\b(gate|experts|moe_statics)\.(?=e_score)": "",
    r"\bw1\b": "gate_proj",
    r"\b(w3|(?<=experts\.)fc1)\b": "up_proj",
    r"\b(w2|(?<=experts\.)fc2)\b": "down_proj",
    r"\battention_layer_norm\b": "input_layernorm",
    r"\bfeedforward_layer_norm\b": "post_attention_layernorm",
}
"""A tensor of one name can be loaded under the other."""

_SAME_PURPOSE = {
    r"\b(tok_embeddings|embed_in|embed_tokens\.embed_tokens)$": "embed_tokens",
    r"^model\.(output|output_layer|embed_out|head)$": "model.lm_head",
    r"^model\.(h|blocks)\.": "model.layers.",
    r"^model\.(visual|vision_model|vision_tower\.vision_model)\.": "model.vision_tower.",
    r"(?<=\.)(attn|attention|self_attention)(?=\.)": "self_attn",
    r"(?<=\.)ffn(?=\.)": "mlp",
    r"(?<=\.)shared_expert(?=\.)": "shared_experts",
    r"\bmlp\.router\.proj$": "mlp.gate",
    r"\binput_linear$": "gate_up_proj",
    r"\boutput_linear$": "down_proj",
    r"\bw([qkvo])$": r"\1_proj",
    r"self_attn\.(out_proj|dense|c_proj)$": "self_attn.o_proj",
    r"\b(query_key_value|c_attn|[Ww]qkv|W_pack|qkv)$": "qkv_proj",
    r"\bup_gate_proj$": "gate_up_proj",
}
"""Enough for a recipe to name a module, but not to load it: the rows of `wq`, say, are in another order."""


def _rewritten(name: str, table: dict[str, str]) -> str:
    for spellings, common in table.items():
        name = re.sub(spellings, common, name)
    return name


@lru_cache(4096)
def common_name(name: str) -> str:
    """The name by which a tensor of a checkpoint is compared with those of a model."""
    return _rewritten(name, _SAME_VALUES)


def common_path(path: str) -> str:
    """The name by which a recipe's key is compared with a module. `path` starts with `model.` or `*`."""
    return _rewritten(common_name(path), _SAME_PURPOSE)

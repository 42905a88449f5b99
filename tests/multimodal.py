"""Small random multimodal models, saved by transformers."""

import json

import numpy as np
from models import VOCABULARY, write_tokenizer

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1024,
}
VIT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_VIT = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 64}
QWEN3_VIT = QWEN_VIT | {"patch_size": 8, "num_position_embeddings": 16}
QWEN_TOKENS = {
    "image_token_id": 300,
    "video_token_id": 301,
    "vision_start_token_id": 302,
    "vision_end_token_id": 303,
}
LAYER_TYPES = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}


def _mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, **more}}


FAMILIES = {
    "gemma3": {
        "text_config": TEXT | LAYER_TYPES | {"query_pre_attn_scalar": 32, "sliding_window_pattern": 2},
        "vision_config": VIT | {"image_size": 32, "patch_size": 8},
        "mm_tokens_per_image": 4,
        "image_token_index": 300,
    },
    "gemma4": {
        "text_config": TEXT
        | LAYER_TYPES
        | {
            "global_head_dim": 32,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 32,
        },
        "vision_config": VIT
        | {
            "num_key_value_heads": 2,
            "head_dim": 32,
            "position_embedding_size": 16,
            "use_clipped_linears": True,
        },
        "audio_config": {
            "hidden_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "output_proj_dims": 64,
        },
        "image_token_id": 300,
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral"},
        "vision_config": VIT
        | {"model_type": "pixtral", "hidden_act": "silu", "head_dim": 32, "image_size": 32, "patch_size": 8},
        "image_token_index": 300,
    },
    "qwen2_5_vl": {
        "text_config": TEXT | _mrope(4, 6, 6),
        "vision_config": QWEN_VIT | {"patch_size": 8, "fullatt_block_indexes": [1], "window_size": 32},
        **QWEN_TOKENS,
    },
    "qwen3_vl": {
        "text_config": TEXT | _mrope(6, 5, 5, mrope_interleaved=True),
        "vision_config": QWEN3_VIT | {"deepstack_visual_indexes": [0]},
        **QWEN_TOKENS,
    },
    "qwen3_5": {
        "text_config": TEXT
        | _mrope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.25)
        | {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
        | {"linear_num_value_heads": 2, "linear_num_key_heads": 2}
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
        "vision_config": QWEN3_VIT,
        **QWEN_TOKENS,
    },
}
SMOLVLM = {
    "text_config": TEXT | {"model_type": "llama", "rope_theta": 1e4, "pad_token_id": 0},
    "vision_config": VIT | {"image_size": 64, "patch_size": 8},
    "scale_factor": 2,
    "image_token_id": 300,
}
"""An architecture that only mlx-vlm has."""

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def picture_inputs(family):
    """What the family's processor would make of a short prompt around one picture, which takes 4 tokens."""
    random = np.random.default_rng(0)
    ids = np.array([[5, 302, 300, 300, 300, 300, 303, 7, 8]])
    inputs = {"input_ids": ids, "pixel_values": random.normal(size=(1, 3, 32, 32))}
    if family.startswith("qwen"):
        inputs |= {
            "pixel_values": random.normal(size=(16, 3 * 2 * 8 * 8)),
            "image_grid_thw": np.array([[1, 4, 4]]),
        }
        inputs["mm_token_type_ids"] = (ids == 300).astype(int)
    elif family == "gemma4":
        positions = np.array([[(x, y) for y in range(6) for x in range(6)]])
        inputs |= {"pixel_values": random.uniform(size=(1, 36, 3 * 16 * 16)), "image_position_ids": positions}
    elif family == "mistral3":
        inputs["image_sizes"] = np.array([[32, 32]])
    elif family == "gemma3":
        inputs["token_type_ids"] = (ids == 300).astype(int)
    return inputs | {"pixel_values": inputs["pixel_values"].astype(np.float32)}


def save_with_transformers(folder, family):
    """Save a random model in bfloat16, and return it in float32."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **(FAMILIES | {"idefics3": SMOLVLM})[family])
    model = AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data.normal_(std=weight.shape[1] ** -0.5)
    model.to(torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder)
    return model.float().eval()


def save_smolvlm(folder):
    """A random SmolVLM with its processor, in whose prompts a picture takes 16 tokens."""
    model = save_with_transformers(folder, "idefics3")
    text = (folder / "tokenizer.json").read_text()
    for i, mark in enumerate(("image", "fake_token_around_image", "global-img", "end_of_utterance"), 40):
        text = text.replace(f'"<{i}>"', f'"<{mark}>"')
    (folder / "tokenizer.json").write_text(text)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    side, processor = {"longest_edge": 64}, {"processor_class": "Idefics3Processor"}
    images = {"image_processor_type": "Idefics3ImageProcessor", "do_image_splitting": False}
    images |= {"size": side, "max_image_size": side}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | images))
    (folder / "processor_config.json").write_text(json.dumps(processor | {"image_seq_len": 16}))
    return model

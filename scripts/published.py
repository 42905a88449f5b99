"""Write a checkpoint with the config, tensor names, shapes and dtypes of a published model.

Its files have real headers and a hole for the data, so 700 GB take a few megabytes of disk. That is enough
for `mlxq plan`. With `--random` the data is written too, for a run at full width:

    python scripts/published.py Qwen3-30B-A3B /tmp/qwen --layers 3 --random
"""

import argparse
import copy
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

SHARD_BYTES = 4_300_000_000
ITEM_BYTES = {"BF16": 2, "F32": 4, "F8_E4M3": 1, "U8": 1}

Config = dict[str, Any]


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str = "BF16"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def linear(path: str, outputs: int, inputs: int, bias: bool = False, fp8: bool = False) -> Iterator[Tensor]:
    yield Tensor(f"{path}.weight", (outputs, inputs), "F8_E4M3" if fp8 else "BF16")
    if fp8:
        yield Tensor(f"{path}.weight_scale_inv", (-(-outputs // 128), -(-inputs // 128)), "F32")
    if bias:
        yield Tensor(f"{path}.bias", (outputs,))


def norms(path: str, names: str, width: int) -> Iterator[Tensor]:
    return (Tensor(f"{path}.{name}.weight", (width,)) for name in names.split())


def mlp(path: str, width: int, inner: int, fp8: bool = False) -> Iterator[Tensor]:
    yield from linear(f"{path}.gate_proj", inner, width, fp8=fp8)
    yield from linear(f"{path}.up_proj", inner, width, fp8=fp8)
    yield from linear(f"{path}.down_proj", width, inner, fp8=fp8)


def attention(path: str, c: Config, bias: bool = False) -> Iterator[Tensor]:
    queries, keys = c["num_attention_heads"] * c["head_dim"], c["num_key_value_heads"] * c["head_dim"]
    for name, outputs in ("q", queries), ("k", keys), ("v", keys):
        yield from linear(f"{path}.self_attn.{name}_proj", outputs, c["hidden_size"], bias)
    yield from linear(f"{path}.self_attn.o_proj", c["hidden_size"], queries, bias)


def decoder(c: Config, block: Callable[[str, int], Iterator[Tensor]], root: str = "") -> Iterator[Tensor]:
    """Everything but the head: the embedding, each block with its two norms, and the last norm."""
    yield Tensor(f"{root}model.embed_tokens.weight", (c["vocab_size"], c["hidden_size"]))
    for layer in range(c["num_hidden_layers"] + c.get("num_nextn_predict_layers", 0)):
        path = f"{root}model.layers.{layer}"
        yield from norms(path, "input_layernorm post_attention_layernorm", c["hidden_size"])
        yield from block(path, layer)
    yield from norms(f"{root}model", "norm", c["hidden_size"])


def llama(c: Config) -> Iterator[Tensor]:
    def block(path: str, layer: int) -> Iterator[Tensor]:
        yield from attention(path, c)
        yield from mlp(f"{path}.mlp", c["hidden_size"], c["intermediate_size"])

    yield from decoder(c, block)
    yield from linear("lm_head", c["vocab_size"], c["hidden_size"])


def qwen3_moe(c: Config) -> Iterator[Tensor]:
    def block(path: str, layer: int) -> Iterator[Tensor]:
        yield from attention(path, c)
        yield from norms(f"{path}.self_attn", "q_norm k_norm", c["head_dim"])
        yield from linear(f"{path}.mlp.gate", c["num_experts"], c["hidden_size"])
        for expert in range(c["num_experts"]):
            yield from mlp(f"{path}.mlp.experts.{expert}", c["hidden_size"], c["moe_intermediate_size"])

    yield from decoder(c, block)
    yield from linear("lm_head", c["vocab_size"], c["hidden_size"])


def deepseek_v3(c: Config) -> Iterator[Tensor]:
    width, heads, experts = c["hidden_size"], c["num_attention_heads"], c["n_routed_experts"]
    rope, nope, values = c["qk_rope_head_dim"], c["qk_nope_head_dim"], c["v_head_dim"]

    def block(path: str, layer: int) -> Iterator[Tensor]:
        for name, outputs, inputs in (
            ("q_a_proj", c["q_lora_rank"], width),
            ("q_b_proj", heads * (nope + rope), c["q_lora_rank"]),
            ("kv_a_proj_with_mqa", c["kv_lora_rank"] + rope, width),
            ("kv_b_proj", heads * (nope + values), c["kv_lora_rank"]),
            ("o_proj", width, heads * values),
        ):
            yield from linear(f"{path}.self_attn.{name}", outputs, inputs, fp8=True)
        yield from norms(f"{path}.self_attn", "q_a_layernorm", c["q_lora_rank"])
        yield from norms(f"{path}.self_attn", "kv_a_layernorm", c["kv_lora_rank"])
        if layer < c["first_k_dense_replace"]:
            yield from mlp(f"{path}.mlp", width, c["intermediate_size"], fp8=True)
            return
        yield from linear(f"{path}.mlp.gate", experts, width)
        yield Tensor(f"{path}.mlp.gate.e_score_correction_bias", (experts,), "F32")
        for name in ("shared_experts", *(f"experts.{expert}" for expert in range(experts))):
            yield from mlp(f"{path}.mlp.{name}", width, c["moe_intermediate_size"], fp8=True)
        if layer >= c["num_hidden_layers"]:  # the multi-token prediction block
            yield from norms(path, "enorm hnorm shared_head.norm", width)
            yield from linear(f"{path}.eh_proj", width, 2 * width)
            yield from linear(f"{path}.embed_tokens", c["vocab_size"], width)
            yield from linear(f"{path}.shared_head.head", c["vocab_size"], width)

    yield from decoder(c, block)
    yield from linear("lm_head", c["vocab_size"], width)


def gpt_oss(c: Config) -> Iterator[Tensor]:
    width, inner, experts = c["hidden_size"], c["intermediate_size"], c["num_local_experts"]

    def block(path: str, layer: int) -> Iterator[Tensor]:
        yield from attention(path, c, bias=True)
        yield Tensor(f"{path}.self_attn.sinks", (c["num_attention_heads"],))
        yield from linear(f"{path}.mlp.router", experts, width, bias=True)
        for name, outputs, inputs in ("gate_up_proj", 2 * inner, width), ("down_proj", width, inner):
            yield Tensor(f"{path}.mlp.experts.{name}_blocks", (experts, outputs, inputs // 32, 16), "U8")
            yield Tensor(f"{path}.mlp.experts.{name}_scales", (experts, outputs, inputs // 32), "U8")
            yield Tensor(f"{path}.mlp.experts.{name}_bias", (experts, outputs))

    yield from decoder(c, block)
    yield from linear("lm_head", c["vocab_size"], width)


def gemma3(config: Config) -> Iterator[Tensor]:
    c = config["text_config"] | {"vocab_size": 262208}  # the published config leaves it to the default
    vision, tower = config["vision_config"], "vision_tower.vision_model"
    width, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]

    def block(path: str, layer: int) -> Iterator[Tensor]:
        yield from attention(path, c)
        yield from norms(f"{path}.self_attn", "q_norm k_norm", c["head_dim"])
        yield from norms(path, "pre_feedforward_layernorm post_feedforward_layernorm", c["hidden_size"])
        yield from mlp(f"{path}.mlp", c["hidden_size"], c["intermediate_size"])

    def layer_norm(path: str) -> Iterator[Tensor]:
        return (Tensor(f"{path}.{part}", (width,)) for part in ("weight", "bias"))

    yield from decoder(c, block, "language_model.")
    yield Tensor("multi_modal_projector.mm_input_projection_weight", (width, c["hidden_size"]))
    yield from norms("multi_modal_projector", "mm_soft_emb_norm", width)
    yield Tensor(f"{tower}.embeddings.patch_embedding.weight", (width, 3, patch, patch))
    yield Tensor(f"{tower}.embeddings.patch_embedding.bias", (width,))
    yield Tensor(
        f"{tower}.embeddings.position_embedding.weight", ((vision["image_size"] // patch) ** 2, width)
    )
    for layer in range(vision["num_hidden_layers"]):
        path = f"{tower}.encoder.layers.{layer}"
        for name in "q", "k", "v", "out":
            yield from linear(f"{path}.self_attn.{name}_proj", width, width, bias=True)
        yield from linear(f"{path}.mlp.fc1", inner, width, bias=True)
        yield from linear(f"{path}.mlp.fc2", width, inner, bias=True)
        yield from layer_norm(f"{path}.layer_norm1")
        yield from layer_norm(f"{path}.layer_norm2")
    yield from layer_norm(f"{tower}.post_layernorm")


def sizes(layers: int, width: int, inner: int, heads: int, kv_heads: int) -> Config:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


UNTIED = {"tie_word_embeddings": False, "torch_dtype": "bfloat16", "hidden_act": "silu"}
LLAMA = UNTIED | {
    "model_type": "llama",
    "vocab_size": 128256,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
QWEN3_MOE = UNTIED | {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}
YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 4096}
DEEPSEEK_V3 = UNTIED | {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": YARN | {"type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
}
GPT_OSS = UNTIED | {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": YARN | {"rope_type": "yarn", "factor": 32.0, "truncate": False},
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}
GEMMA3 = {
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": sizes(62, 5376, 21504, 32, 16)
    | {
        "model_type": "gemma3_text",
        "head_dim": 128,
        "query_pre_attn_scalar": 168,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "vision_config": sizes(27, 1152, 4304, 16, 16)
    | {"model_type": "siglip_vision_model", "image_size": 896, "patch_size": 14, "vision_use_head": False},
}
MODELS: dict[str, tuple[Callable[[Config], Iterator[Tensor]], Config]] = {
    "Llama-3.1-8B": (llama, LLAMA | sizes(32, 4096, 14336, 32, 8)),
    "Gemma-3-27B": (gemma3, GEMMA3),
    "Qwen3-30B-A3B": (qwen3_moe, QWEN3_MOE | sizes(48, 2048, 6144, 32, 4) | {"moe_intermediate_size": 768}),
    "Llama-3.3-70B": (llama, LLAMA | sizes(80, 8192, 28672, 64, 8)),
    "gpt-oss-120b": (gpt_oss, GPT_OSS | sizes(36, 2880, 2880, 64, 8)),
    "Qwen3-235B-A22B": (
        qwen3_moe,
        QWEN3_MOE | sizes(94, 4096, 12288, 64, 4) | {"moe_intermediate_size": 1536},
    ),
    "DeepSeek-V3": (deepseek_v3, DEEPSEEK_V3 | sizes(61, 7168, 18432, 128, 128)),
}


def write_tokenizer(folder: Path) -> None:
    """A tokenizer of 256 bytes and an end token, with a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _random_bytes(tensor: Tensor, seed: int) -> Iterator[bytes]:
    """Ones for a norm, and uniform values of variance 1 / inputs for a matrix, as bfloat16."""
    import numpy as np

    generator, size = np.random.default_rng(seed), math.prod(tensor.shape)
    for start in range(0, size, 1 << 24):
        values = generator.random(min(1 << 24, size - start), np.float32)
        values = values * 0 + 1 if "norm" in tensor.name else (values - 0.5) * (12 / tensor.shape[-1]) ** 0.5
        yield values.view(np.uint16)[1::2].tobytes()


def write(
    name: str, folder: Path, layers: int | None = None, random: bool = False, **changes: int
) -> list[Tensor]:
    """Write the model `name` of `MODELS` into a new folder, and return its tensors."""
    list_tensors, published = MODELS[name]
    config: dict[str, Any] = copy.deepcopy(published) | changes
    if layers:
        config.get("text_config", config)["num_hidden_layers"] = layers
    tensors = list(list_tensors(config))
    if random and "quantization_config" in config:
        raise SystemExit(f"{name} is published quantized, and --random writes only bfloat16.")
    shards: list[list[Tensor]] = [[]]
    filled = 0
    for tensor in tensors:
        if shards[-1] and filled + tensor.nbytes > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += tensor.nbytes
    folder.mkdir(parents=True)
    index: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        header, end = {}, 0
        for tensor in shard:
            offsets = [end, end := end + tensor.nbytes]
            header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        path = folder / f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for seed, tensor in enumerate(shard if random else (), len(index)):
                file.writelines(_random_bytes(tensor, seed))
            file.truncate(8 + len(text) + end)
        index |= dict.fromkeys(header, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    write_tokenizer(folder)
    return tensors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="fewer blocks than the published model has")
    parser.add_argument("--random", action="store_true", help="write random weights")
    written = write(**vars(parser.parse_args()))
    print(f"{len(written):,} tensors, {sum(tensor.nbytes for tensor in written) / 1e9:.1f} GB")

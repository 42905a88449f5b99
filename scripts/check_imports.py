"""Check mlxq's readers against checkpoints that the real tools write, and those tools' own dequantization.

The tools need PyTorch, so the two steps may run in different environments:

    python scripts/check_imports.py write DIR      # needs torch, auto-round and compressed-tensors
    python scripts/check_imports.py compare DIR    # needs mlxq

`write` makes, for each case, DIR/CASE/checkpoint and DIR/CASE/reference: the same small random model,
quantized, and dequantized by the tool.
"""

import argparse
import re
import shutil
import sys
from pathlib import Path
from typing import Any

MIXED = {"self_attn": {"bits": 8, "group_size": 32}, "model.layers.1.mlp.down_proj": {"bits": 2}}
AUTO_ROUND: dict[str, dict[str, Any]] = {
    **{f"gptq-{bits}": {"format": "auto_gptq", "bits": bits} for bits in (2, 3, 4, 8)},
    "gptq-asym": {"format": "auto_gptq", "sym": False},
    "gptq-per-row": {"format": "auto_gptq", "group_size": -1},
    "awq": {"format": "auto_awq", "sym": False},
    "auto-round-gptq": {"format": "auto_round:auto_gptq"},
    "auto-round-awq": {"format": "auto_round:auto_awq", "sym": False},
    "auto-round-plain": {"format": "auto_round", "bits": 3, "sym": False},
    "auto-round-mixed": {"format": "auto_round", "layer_config": MIXED},
    "auto-round-moe": {"format": "auto_round:auto_gptq", "moe": True},
}
COMPRESSED = (
    *("W3A16", "W4A16", "W4A16_ASYM", "W8A16", "W8A8"),
    *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4A16", "MXFP8A16", "NVFP4A16"),
)


def random_model(folder: Path, moe: bool) -> tuple[Any, Any]:
    """A small bfloat16 model and its tokenizer, saved in `folder`."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 256}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128} if moe else {}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_moe" if moe else "qwen2", **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    core = Tokenizer(
        models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def save_reference(folder: Path, dequantized: dict[str, Any]) -> None:
    from safetensors.torch import load_file, save_file

    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    assert dequantized and dequantized.keys() <= weights.keys(), dequantized.keys() - weights.keys()
    weights |= {name: tensor.detach().float().contiguous() for name, tensor in dequantized.items()}
    save_file(weights, folder / "model.safetensors")


def write_auto_round(folder: Path, format: str, moe: bool = False, **settings: Any) -> None:
    import torch
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from safetensors.torch import load_file

    model, tokenizer = random_model(folder / "reference", moe)
    settings = {"bits": 4, "group_size": 64, "sym": True} | settings
    tool = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    packed, _ = tool.quantize_and_save(str(folder / "saved"), format=format)
    shutil.move(next((folder / "saved").rglob("config.json")).parent, folder / "checkpoint")
    # The tool frees each layer as it saves it, so its layers are filled again from the file.
    for shard in (folder / "checkpoint").glob("*.safetensors"):
        packed.load_state_dict(load_file(shard), strict=False, assign=True)
    dequantized = {}
    for name, layer in packed.named_modules():
        if not hasattr(layer, "qweight"):
            continue
        if hasattr(layer, "w_bit"):
            weight = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, layer.group_size)
        else:
            # With a g_idx, which is in order here, the tool's forward pass takes only square weights.
            layer._buffers.pop("g_idx", None)
            layer.scales, layer.bias = layer.scales.float(), None
            weight = layer(torch.eye(layer.infeatures))
        dequantized[f"{name}.weight"] = weight.T
    save_reference(folder / "reference", dequantized)


def observe(layer: Any) -> None:
    """Set a layer's scales from the extremes of its weight: llm-compressor's job, at its simplest."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, arguments = layer.weight.data, layer.quantization_scheme.weights
    rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    if (overall := getattr(layer, "weight_global_scale", None)) is not None:
        overall.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, overall)
    for name, value in (("weight_scale", scale), ("weight_zero_point", zero)):
        if (parameter := getattr(layer, name, None)) is not None:
            parameter.data = value.reshape(parameter.shape).to(parameter.dtype)


def write_compressed(folder: Path, preset: str) -> None:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model, tokenizer = random_model(folder / "reference", moe=False)
    apply_quantization_config(
        model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    )
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        observe(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder / "checkpoint")
    tokenizer.save_pretrained(folder / "checkpoint")
    compressor.update_config(str(folder / "checkpoint"))
    compressor.decompress_model(model)
    save_reference(folder / "reference", {f"{name}.weight": layer.weight for name, layer in layers.items()})


def write(root: Path, only: str) -> None:
    for case in filter(re.compile(only).search, [*AUTO_ROUND, *COMPRESSED]):
        if (root / case).exists():
            sys.exit(f"{root / case} exists. Give an empty folder.")
        if case in AUTO_ROUND:
            write_auto_round(root / case, **AUTO_ROUND[case])
        else:
            write_compressed(root / case, case)


def compare(root: Path, only: str) -> None:
    """Errors are in units of 2^-7 of a module's largest weight. A bfloat16 rounding is at most 0.5."""
    import mlx.core as mx

    import mlxq
    from mlxq.source.checkpoint import Source

    def error(found: mx.array, expected: mx.array) -> float:
        worst = mx.abs(found.astype(mx.float32) - expected).max() / (mx.abs(expected).max() * 2**-7)
        return mx.nan_to_num(worst, nan=float("inf")).item()

    failed = False
    print(f"{'case':18}{'floats':>7}{'codes':>7}{'carried':>9}  widths")
    for folder in sorted(path for path in root.iterdir() if re.search(only, path.name)):
        source, expected = Source(folder / "checkpoint"), Source(folder / "reference").weights()
        floats = max(error(a, expected[name]) for name, a in source.weights().items() if expected[name].any())
        carried = {path: source.stored(path, grid) for path, grid in source.stored_grids.items()}
        codes = max(
            (error(p.decode(), expected[f"{path}.weight"]) for path, p in carried.items() if p), default=0
        )
        widths = [label for label in mlxq.inspect(folder / "checkpoint")["widths"] if "float" not in label]
        print(f"{folder.name:18}{floats:7.2f}{codes:7.2f}{len(carried):9}  {', '.join(widths)}")
        # Floats are rounded once by each side. Carried codes have a rounded scale and a rounded bias.
        failed |= not (floats <= 1 and codes <= 1.5 and all(carried.values()))
    sys.exit("Some weights differ by more than rounding." if failed else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["write", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run")
    given = parser.parse_args()
    {"write": write, "compare": compare}[given.step](given.folder, given.only)

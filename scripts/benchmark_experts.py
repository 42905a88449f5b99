"""Speed, hit rate and reads of a MoE whose experts stay on disk, against the share of them in memory.

    python scripts/benchmark_experts.py FOLDER [--vlm]
    python scripts/benchmark_experts.py --large

The replies are greedy, to questions that calibration has not seen. With a cold cache, Linux drops the
folder's pages after each token; macOS drops all pages before each reply, for which it asks for a password.
`--large` measures the peak memory of `mlxq generate` on random models of many gigabytes.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from statistics import harmonic_mean, mean
from typing import Any
from unittest.mock import patch

from measuring import check, measure

QUESTIONS = (
    "Write a long story about a lighthouse keeper.",
    "Write a Python class for a priority queue, and explain each method.",
    "Erkläre ausführlich, wie ein Kühlschrank funktioniert.",
)
REPLY_TOKENS = 96
LARGE = {"1GB": (9, False), "6GB": (89, True)}
"""By limit: how many of Qwen3-30B-A3B's layers, of 340 MB each, and whether the experts are a sparse file."""


def drop_pages(folder: Path) -> None:
    for file in folder.glob("*.safetensors") if sys.platform == "linux" else ():
        with file.open("rb") as shard:
            os.posix_fadvise(shard.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def replies(chat: Any, each_token: Callable[[str], None] = lambda text: None) -> list[Any]:
    found = []
    for question in QUESTIONS:
        chat.reset()
        found.append(chat.say(question, on_text=each_token))
    return found


def measure_share(folder: Path, share: float, resident: list[Any]) -> list[Any]:
    """Print a row of the table. Returns the replies."""
    import mlxq
    from mlxq.routing import predicted_reads, slot_bytes
    from mlxq.runtime.memory import Demand, Memory

    def plan(name: str, models: Any, settings: Any, tokens: Any, find_experts: Any) -> Memory:
        disk.append(find_experts())
        room = (demand := Demand.of(models, settings))(2048, 2048)
        return Memory(int(share * slot_bytes(disk[0].sizes)) + room, False, demand, room, disk[0])

    disk: list[Any] = []
    with patch("mlxq.runtime.loading.plan_memory", plan) if share < 1 else nullcontext():
        chat = mlxq.chat(folder, max_tokens=REPLY_TOKENS, temp=0)
    chat.say("Hello")
    warm = replies(chat)
    row = [f"{share:.0%}", f"{harmonic_mean(reply.tokens_per_second for reply in warm):.1f}"]
    if disk:
        if sys.platform == "darwin":
            subprocess.run(["sudo", "purge"], check=True)
        cold, experts = replies(chat, lambda _: drop_pages(folder)), disk[0]
        row += [
            f"{harmonic_mean(reply.tokens_per_second for reply in cold):.1f}",
            f"{mean(reply.expert_hit_rate for reply in warm):.2f}",
            f"{mean(reply.read_per_token for reply in warm) / 1e6:.1f} MB",
            f"{predicted_reads(experts.sizes, experts.counts) / 1e6:.1f} MB",
            "yes" if [r.tokens for r in warm] == [r.tokens for r in resident] else "NO",
        ]
    print(f"| {' | '.join(row)} |", flush=True)
    return warm


def measure_vlm(folder: Path, share: float) -> None:
    """mlx-vlm's offload, from its repacked copy of the folder, with a warm cache."""
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_vlm import moe_offload, utils

    weights = [item for file in folder.glob("*.safetensors") for item in mx.load(str(file)).items()]  # type: ignore[union-attr]
    gigabytes = share * sum(array.nbytes for name, array in weights if ".switch_" in name) / 1e9
    with tempfile.TemporaryDirectory() as scratch:
        moe_offload.repack(str(folder), copy := f"{scratch}/copy")
        model = utils.load_model(Path(copy), expert_cache_gb=gigabytes).language_model
        token, cache, times = mx.array([[1]]), make_prompt_cache(model), []
        for _ in range(9):
            mx.eval(token := model(token, cache=cache).logits.argmax(-1))
            times.append(time.perf_counter())
    print(f"mlx-vlm, with {share:.0%} in memory: {8 / (times[-1] - times[0]):.1f} tokens a second")


def write_large(folder: Path, layers: int, sparse: bool) -> None:
    """A 4-bit model with random codes."""
    import mlx.core as mx
    import mlx.nn as nn
    from mlx.utils import tree_flatten
    from mlx_lm.models.qwen3_moe import Model, ModelArgs
    from published import MODELS, write_tokenizer

    from mlxq.output.shards import raw_bytes, write_empty_shards
    from mlxq.source.tensors import entry_of, tensor_offsets

    config = MODELS["Qwen3-30B-A3B"][1] | {"num_hidden_layers": layers, "vocab_size": 32_000}
    (model := Model(ModelArgs.from_dict(config))).set_dtype(mx.bfloat16)
    nn.quantize(model)
    arrays = dict(tree_flatten(model.parameters()))
    write_empty_shards(folder, {name: entry_of(array) for name, array in arrays.items()})
    (folder / "config.json").write_text(json.dumps(config | {"quantization": {"bits": 4, "group_size": 64}}))
    write_tokenizer(folder)
    for file in folder.glob("*.safetensors"):
        with file.open("r+b") as shard:
            for name, (start, end) in tensor_offsets(file).items():
                if not (sparse and ".switch_mlp." in name):
                    value = {"scales": 0.004, "biases": -0.03}.get(name.rpartition(".")[2], 1)
                    same = bytes(raw_bytes(mx.full(1, value, mx.bfloat16))) * ((end - start) // 2)
                    shard.seek(start)
                    shard.write(os.urandom(end - start) if arrays[name].dtype == mx.uint32 else same)


def measure_large() -> int:
    ratios = {}
    for limit, (layers, sparse) in LARGE.items():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, __file__, folder, "--write", limit], check=True)
            command = "-m", "mlxq", "generate", folder, "--prompt", QUESTIONS[0], "--max-tokens", 8
            label = f"{layers * 0.34:.0f} GB of {'sparse' if sparse else 'random'} experts"
            peak = measure(label, *command, "--max-memory", limit).megabytes
        ratios[f"peak over {limit}"] = peak / (1000 * int(limit[:-2])), 1.0
    return check(ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", help="an MLX folder with experts and a chat template")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.75, 0.5, 0.25])
    parser.add_argument("--vlm", action="store_true", help="also time mlx-vlm's offload, at a half")
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--write", choices=LARGE, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        write_large(options.folder, *LARGE[options.write])
        return 0
    if options.large:
        return measure_large()
    logging.getLogger("mlxq").setLevel(logging.ERROR)
    print("| in memory | tokens/s, warm | cold | hit rate | read a token | predicted | same replies |")
    resident = measure_share(options.folder, 1, [])
    for share in options.shares:
        measure_share(options.folder, share, resident)
    if options.vlm:
        measure_vlm(options.folder, 0.5)
    return 0


if __name__ == "__main__":
    sys.exit(main())

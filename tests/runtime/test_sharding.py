"""`generate` under `mlx.launch`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from mixed_models import FORMATS, make_mixed
from ports import two_free_ports

import mlxq
from mlxq.runtime.sharding import shard
from mlxq.source.architecture import load_stock
from mlxq.source.opening import open_model

WIDE_GROUPS = [{"bits": 4, "group_size": 64, "mode": "affine"}]
PROMPT = "a prompt that is long enough to sort the experts' rows"

RANK = """
import json, sys
import mlx.core as mx
import mlxq
from mlxq.cli import main

for folder, settings in json.loads(sys.argv[1]):
    tokens = mlxq.generate(folder, sys.argv[2], **settings).tokens
    with open(f"rank{mx.distributed.init().rank()}.jsonl", "a") as file:
        print(json.dumps(tokens), file=file)
main(["generate", folder, "--prompt", "hi", "--max-tokens", "8"])
"""


def test_two_ranks_generate_the_same_tokens_as_one(tmp_path):
    dense = str(make_mixed(tmp_path / "dense", dtype=mx.float32, attention_bias=True))
    moe = str(make_mixed(tmp_path / "moe", "qwen3_moe", dtype=mx.float32))
    latent = str(make_mixed(tmp_path / "latent", "deepseek_v3", FORMATS[:6], dtype=mx.float32))
    uncuttable = str(make_mixed(tmp_path / "uncuttable", "qwen2", WIDE_GROUPS, dtype=mx.float32))
    greedy = {"max_tokens": 8}
    runs = [(moe, greedy | {"temp": 1}), (moe, greedy), (moe, greedy | {"pipeline": True})]
    runs += [(latent, greedy), (uncuttable, greedy), (dense, greedy)]
    launch = [
        shutil.which("mlx.launch", path=Path(sys.executable).parent) or "mlx.launch",
        "--backend",
        "ring",
        "--hosts",
        "127.0.0.1",
        "-n",
        "2",
    ]
    (tmp_path / "rank.py").write_text(RANK)
    idle, writer = os.pipe()  # mlx.launch spins on an input that has ended
    result = subprocess.run(
        [
            *launch,
            "--starting-port",
            str(two_free_ports()),
            "--",
            sys.executable,
            "rank.py",
            json.dumps(runs),
            PROMPT,
        ],
        cwd=tmp_path,
        stdin=idle,
        capture_output=True,
        timeout=300,
    )
    os.close(idle)
    os.close(writer)
    assert b"Each rank takes whole layers of uncuttable" in result.stderr, result.stderr.decode()
    first, second = ((tmp_path / f"rank{rank}.jsonl").read_text().splitlines() for rank in (0, 1))
    assert first == second
    assert first[1:] == [json.dumps(mlxq.generate(folder, PROMPT, **greedy).tokens) for folder, _ in runs[1:]]
    assert result.stdout.decode() == mlxq.generate(dense, "hi", max_tokens=8).text + "\n"


class TwoRanks:
    """Enough of a group to cut weights, but not to talk."""

    def size(self):
        return 2

    def rank(self):
        return 0


@pytest.mark.parametrize(
    ("architecture", "settings", "pipeline", "message"),
    [
        ("gpt2", {}, False, "any number of ranks.*without mlx.launch"),
        ("llama", {}, True, "no pipeline for its architecture. Leave out pipeline=True"),
        (
            "llama",
            {"num_attention_heads": 3, "num_key_value_heads": 3},
            False,
            "3 attention heads do not divide",
        ),
        (
            "llama",
            {"formats": WIDE_GROUPS},
            False,
            r"0.self_attn.o_proj would have 32 inputs.*group_size of 32",
        ),
        ("qwen2", {"num_hidden_layers": 1}, True, "only 1 layers"),
    ],
)
def test_a_model_that_cannot_be_split(tmp_path, monkeypatch, architecture, settings, pipeline, message):
    monkeypatch.setattr(mx.distributed, "all_sum", lambda x, group: x)
    model = load_stock(make_mixed(tmp_path, architecture, **settings))
    with pytest.raises(mlxq.MlxqError, match=message):
        shard(open_model(tmp_path, None, False), model, TwoRanks(), pipeline=pipeline)

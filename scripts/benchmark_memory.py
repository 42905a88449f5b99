"""Peak memory against tokens, vocabulary and width, and how close the estimates of `mlxq plan` come.

Models have random weights. On a GPU, the peak is that of MLX's arrays plus the process as it starts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from measuring import Cost, check, measure
from published import sizes

SMALL_VOCABULARY = {"vocab_size": 512}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "wide-mlp": ("Llama-3.1-8B", sizes(1, 256, 4096, 2, 2) | SMALL_VOCABULARY),
    "wide-vocabulary": ("Llama-3.1-8B", sizes(1, 256, 512, 2, 2) | {"vocab_size": 250_000}),
    "dense": ("Llama-3.1-8B", sizes(2, 1024, 4096, 8, 2) | {"vocab_size": 32_000}),
    "moe": (
        "Qwen3-30B-A3B",
        sizes(1, 1024, 4096, 8, 2) | {"num_experts": 32, "moe_intermediate_size": 512, "vocab_size": 32_000},
    ),
    "8B-block": ("Llama-3.1-8B", {"num_hidden_layers": 1} | SMALL_VOCABULARY),
    # With one block the peak is half that of a deeper MoE.
    "30B-A3B-blocks": ("Qwen3-30B-A3B", {"num_hidden_layers": 2} | SMALL_VOCABULARY),
}
"""A published model, and what differs from it."""

WRITE = """
import json, pathlib, sys
from published import MODELS, write
name, folder, changes = sys.argv[1:]
MODELS[name][1].update(json.loads(changes))
write(name, pathlib.Path(folder), random=changes != "{}")
"""

RUN = """
import pathlib, sys
import mlx.core as mx, psutil
from mlxq.cli import hide_torch
from mlxq.cli import main
hide_torch(sys.argv[2:])
import mlxq.api.quantize
start = psutil.Process().memory_info().rss
main(sys.argv[2:], standalone_mode=False)
on_gpu = mx.default_device() == mx.gpu
pathlib.Path(sys.argv[1]).write_text(str(start + mx.get_peak_memory() if on_gpu else 0))
"""


@dataclass
class Bench:
    scratch: Path
    flags: list[str]
    targets: dict[str, tuple[float, float]] = field(default_factory=dict)
    runs: int = 0

    def model(self, name: str) -> Path:
        """Written by a child, since a later child's peak starts from this process's size."""
        if not (folder := self.scratch / name).exists():
            published, changes = SHAPES.get(name, (name, {}))
            command = [sys.executable, "-c", WRITE, published, str(folder), json.dumps(changes)]
            subprocess.run(command, check=True, cwd=Path(__file__).parent)
        return folder

    def run(self, label: str, *arguments: object) -> Cost:
        self.runs += 1
        os.environ["XDG_CACHE_HOME"] = str(self.scratch / f"cache-{self.runs}")
        cost = measure(label, "-c", RUN, peak := self.scratch / "peak", *arguments)
        return cost._replace(megabytes=int(peak.read_text()) / 1e6 or cost.megabytes)

    def estimate(self, name: str, *flags: object) -> dict[str, float]:
        command = [sys.executable, "-m", "mlxq", "plan", self.model(name), "--json", *flags, *self.flags]
        printed = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout
        return dict(json.loads(printed)["estimate"])

    def make(self, command: str, name: str, tokens: int, *more: object) -> float:
        """The peak in MB of `quantize` or `search`, which is also held against the estimate."""
        size = ("--recipe", "4bit") if command == "quantize" else ("--target-bits", 4.5)
        flags = *size, "--calibration-tokens", tokens, *more
        expected = self.estimate(name, *flags)
        label = " ".join(map(str, [command, name, tokens, *more]))
        output = self.scratch / f"output-{self.runs}"
        cost = self.run(label, command, self.model(name), "-o", output, *flags, *self.flags)
        megabytes = expected["peak_memory"] / 1e6
        print(
            f"{'  estimated':32}{expected['seconds']:8.1f} s{megabytes:8.0f} MB, for {cost.megabytes:.0f} MB"
        )
        if command == "quantize":
            self.targets[f"estimate over peak, {label}"] = megabytes / cost.megabytes, 1.4
            self.targets[f"peak over estimate, {label}"] = cost.megabytes / megabytes, 1.25
        return cost.megabytes


def tokens(bench: Bench) -> None:
    for command in ("quantize", "search"):
        few, many = (bench.make(command, "wide-mlp", count) for count in (3072, 30720))
        bench.targets[f"{command}, ten times the tokens"] = many / few, 1.3


def vocabulary(bench: Bench) -> None:
    model, output = bench.model("wide-vocabulary"), bench.scratch / "scored"
    bench.run("quantize --method rtn", "quantize", model, "-r", "4bit", "--method", "rtn", "-o", output)
    budget = "--windows", 2, "--max-memory", "1GB"
    scoring = bench.run("eval wide-vocabulary", "eval", output, "--source", model, *budget)
    bench.targets["eval with 250,000 words, GB"] = scoring.megabytes / 1e3, 1
    bench.targets["search with 250,000 words, GB"] = bench.make("search", "wide-vocabulary", 16384) / 1e3, 1.2


def estimates(bench: Bench) -> None:
    for name in ("dense", "moe"):
        bench.make("quantize", name, 4096)
        bench.make("quantize", name, 4096, "--method", "rtn")


def blocks(bench: Bench) -> None:
    bench.targets["a block of an 8B model, GB"] = bench.make("quantize", "8B-block", 16384) / 1e3, 5
    bench.make("quantize", "30B-A3B-blocks", 16384)


def published(bench: Bench) -> None:
    for name in ("Llama-3.1-8B", "Gemma-3-27B", "Qwen3-30B-A3B", "Llama-3.3-70B", "Qwen3-235B-A22B"):
        found = bench.estimate(name, "--recipe", "4bit")
        peak, least, disk = (found[key] / 1e9 for key in ("peak_memory", "least_memory", "disk"))
        print(
            f"{name:20}{peak:6.1f} GB, at least {least:4.1f}; disk {disk:5.1f} GB; {found['seconds']:,.0f} s"
        )
    bench.targets[f"estimate for {name}, GB"] = peak, 24


PARTS: dict[str, Callable[[Bench], None]] = {
    part.__name__: part for part in (tokens, vocabulary, estimates, blocks, published)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `quantize` and `search`.")
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), flags)
        for name in arguments.only or PARTS:
            PARTS[name](bench)
    return check(bench.targets)


if __name__ == "__main__":
    sys.exit(main())

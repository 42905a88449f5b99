"""Time `mlxq generate` against `mlx_lm.generate`: whole commands, on the same folder and prompt.

On a CPU the target is at most a third of mlx-lm's time, and a miss exits with 1.
"""

import argparse
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mlxq
from mlxq.device import on_cpu

PROMPT = "Write a long story about a lighthouse keeper."
TARGET = 1 / 3


def timed(package: str, folder: Path, tokens: int) -> tuple[float, float, float]:
    """Seconds from start to exit, and the tokens a second and peak gigabytes that the command reports."""
    command = [sys.executable, "-m", package, "generate", "--model", str(folder), "--prompt", PROMPT]
    start = time.perf_counter()
    result = subprocess.run([*command, "--max-tokens", str(tokens)], capture_output=True, text=True)
    seconds, output = time.perf_counter() - start, result.stdout + result.stderr
    figures = re.search(
        r"(?:Generation|Reply): (\d+) tokens, ([\d.]+).*Peak memory: ([\d.]+)", output, re.DOTALL
    )
    if not figures:
        sys.exit(f"{package} failed:\n{output}")
    if int(figures[1]) != tokens:
        sys.exit(f"{package} stopped after {figures[1]} tokens, so the times do not compare. Lower --tokens.")
    return seconds, float(figures[2]), float(figures[3])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", default="4bit")
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        mlxq.quantize(arguments.model, arguments.recipe, folder, method="rtn")
        # mlx-lm compiles kernels on its first run, which should not count against it.
        timed("mlx_lm", folder, 1)
        results = {package: timed(package, folder, arguments.tokens) for package in ("mlx_lm", "mlxq")}
    print(f"{arguments.tokens} tokens from {arguments.model}, recipe {arguments.recipe}", end=", ")
    print(f"on the {'CPU' if on_cpu() else 'GPU'} of {platform.system()} {platform.machine()}")
    print(f"{'':8}{'seconds':>10}{'tokens/s':>10}{'peak GB':>10}")
    for package, (seconds, rate, memory) in results.items():
        print(f"{package:8}{seconds:10.1f}{rate:10.1f}{memory:10.2f}")
    ratio = results["mlxq"][0] / results["mlx_lm"][0]
    print(f"time ratio: {ratio:.2f}" + (f" (target: at most {TARGET:.2f})" if on_cpu() else ""))
    return int(on_cpu() and ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())

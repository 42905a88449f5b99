"""Speed and memory of `mlxq generate` beside llama.cpp, with the same cores, prompt length and reply length.

    python scripts/benchmark_generate.py FOLDER --gguf FILE --llama-bench PROGRAM
    python scripts/benchmark_generate.py FOLDER --checkout OLDER_MLXQ

docs/benchmarks.md says how to get llama.cpp and the GGUF file. Each figure is the median of `--runs` whole
commands, after one that fills the caches. The runners take turns, so that they meet the same machine.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

PROMPT_TOKENS, REPLY_TOKENS = 512, 128
STORY = "Write a long story about a lighthouse keeper."

Figures = dict[str, float]


def run(command: list[object], **environment: str) -> tuple[str, float, float]:
    """A command's output, the seconds until its first byte, and its peak resident megabytes."""
    start = time.perf_counter()
    child = subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | environment,
    )
    assert child.stdout
    output, first = child.stdout.read(1), time.perf_counter() - start
    output += child.stdout.read()
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    return output.decode(), first, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def of_mlxq(folder: Path, checkout: Path) -> Figures:
    python, path = [sys.executable, "-P"], str(checkout)
    command = [*python, "-m", "mlxq", "generate", folder, "--prompt", STORY, "--max-tokens", REPLY_TOKENS]
    _, first, megabytes = run(command, PYTHONPATH=path)
    speeds = json.loads(run([*python, __file__, folder, "--speeds"], PYTHONPATH=path)[0])
    return speeds | {"peak MB": megabytes, "first token, s": first}


def speeds_here(folder: Path) -> Figures:
    """As llama-bench measures: a reply to a short prompt and then a long prompt, in a warm process."""
    from mlx_lm.utils import load_tokenizer

    import mlxq

    chat = mlxq.chat(folder, max_tokens=REPLY_TOKENS)
    chat.say("Hello")
    chat.reset()
    reply = chat.say(STORY)
    if len(reply.tokens) < REPLY_TOKENS // 2:
        sys.exit(f"The model stopped after {len(reply.tokens)} tokens, which is too few to time.")
    chat.reset()
    words = (Path(__file__).parents[1] / "docs/recipes.md").read_text().split()
    tokenizer = load_tokenizer(folder)
    prompt = tokenizer.decode(tokenizer.encode(" ".join(words))[: PROMPT_TOKENS - 8])
    return {
        "reply, tokens/s": reply.tokens_per_second,
        "prompt, tokens/s": chat.say(prompt).prompt_tokens_per_second,
    }


def of_llama_cpp(program: Path, gguf: Path, threads: int) -> Figures:
    command: list[object] = [program, "-m", gguf, "-t", threads, "-r", 1, "-o", "json"]
    reply, _, megabytes = run([*command, "-p", 0, "-n", REPLY_TOKENS])
    prompt, *_ = run([*command, "-p", PROMPT_TOKENS, "-n", 0])
    rates = (json.loads(output)[0]["avg_ts"] for output in (reply, prompt))
    return dict(zip(("reply, tokens/s", "prompt, tokens/s"), rates, strict=True)) | {"peak MB": megabytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="an MLX folder with a chat template")
    parser.add_argument("--gguf", type=Path, help="the same model for llama.cpp, at about the same size")
    parser.add_argument("--llama-bench", type=Path, default="llama-bench")
    parser.add_argument("--checkout", type=Path, help="another checkout of mlxq to run too")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--speeds", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.speeds:
        print(json.dumps(speeds_here(options.folder)))
        return
    threads = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    size = sum(file.stat().st_size for file in options.folder.glob("*.safetensors"))
    runners: dict[str, tuple[int, Callable[[], Figures]]] = {
        "mlxq": (size, partial(of_mlxq, options.folder, Path(__file__).parents[1]))
    }
    if options.checkout:
        runners["other mlxq"] = size, partial(of_mlxq, options.folder, options.checkout)
    if options.gguf:
        llama = partial(of_llama_cpp, options.llama_bench, options.gguf, threads)
        runners["llama.cpp"] = options.gguf.stat().st_size, llama
    rounds = [{name: runner() for name, (_, runner) in runners.items()} for _ in range(options.runs + 1)][1:]
    print(f"{threads} threads")
    for name, (nbytes, _) in runners.items():
        figures = (f"{key} {median(found[name][key] for found in rounds):.1f}" for key in rounds[0][name])
        print(f"{name:12}{nbytes / 1e6:.0f} MB on disk; {'; '.join(figures)}")


if __name__ == "__main__":
    main()

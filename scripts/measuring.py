"""What the benchmarks share: timed commands, models of any depth, and the table of targets."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

DENSE = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """Peak resident memory."""
    cpu_seconds: float


def measure(label: str, *arguments: object, python: str = sys.executable) -> Cost:
    """Run Python with `arguments`, and print its cost.

    A child's peak starts from its parent's size, so call this before loading anything large.
    """
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        child = subprocess.Popen([python, *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - start, status
        if status:
            log.seek(0)
            sys.exit(f"{label} failed:\n{log.read()[-3000:]}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    cost = Cost(seconds, megabytes, usage.ru_utime + usage.ru_stime)
    print(f"{label:32}{seconds:8.1f} s{megabytes:8.0f} MB{cost.cpu_seconds:8.1f} s of CPU", flush=True)
    return cost


def local_copy(model: str) -> Path:
    """The folder of a model, downloaded first so that no timing includes that."""
    from mlxq.source.location import locate

    location = locate(model)
    location.fetch([name for name in location.files if name.endswith(".safetensors")])
    return location.folder


def cost_by_depth(scratch: Path, layers: int, *options: object) -> tuple[Cost, Cost]:
    """Quantize random models as wide as `DENSE`, of `layers` layers and of ten times as many."""
    costs = []
    for depth in (layers, 10 * layers):
        folder = scratch / f"depth-{depth}"
        subprocess.run([sys.executable, __file__, folder, str(depth)], check=True)
        command = "-m", "mlxq", "quantize", folder, "-r", "4bit", "-o", f"{folder}-out", *options
        costs.append(measure(f"mlxq, {depth} random layers", *command))
    return costs[0], costs[1]


def check(ratios: dict[str, tuple[float, float]]) -> int:
    """Print each ratio beside its target. Returns the exit status: 1 if any is missed."""
    for name, (ratio, target) in ratios.items():
        print(f"{name:40}{ratio:6.2f}  (target: at most {target}){'  MISSED' * (ratio > target)}")
    return int(any(ratio > target for ratio, target in ratios.values()))


def _write_random_model(folder: Path, layers: int) -> None:
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.models.llama import Model, ModelArgs

    original = local_copy(DENSE)
    folder.mkdir()
    for file in original.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((original / "config.json").read_text()) | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    mx.random.seed(0)
    model = Model(ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))


if __name__ == "__main__":
    _write_random_model(Path(sys.argv[1]), int(sys.argv[2]))

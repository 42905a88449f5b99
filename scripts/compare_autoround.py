"""`--method tuned` against AutoRound at 3 bits, on the same calibration tokens.

AutoRound needs PyTorch, so it may live in another environment:

    python scripts/compare_autoround.py DIR --python other-venv/bin/python

DIR keeps both results. AutoRound's is scored as it dequantizes it, with an unquantized embedding.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

from measuring import DENSE, check, local_copy, measure


def run_autoround(folder: Path, windows: list[list[int]], output: Path, steps: int, batch: int) -> None:
    import torch
    from auto_round import AutoRound
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    data = {"dataset": list(torch.tensor(windows).split(batch)), "nsamples": len(windows)}
    grid = {"bits": 3, "group_size": 64, "sym": False}
    effort = {"iters": steps, "batch_size": batch, "seqlen": len(windows[0])}
    # Without `amp=False` it computes in bfloat16, which most CPUs do far more slowly.
    machine = {"amp": False, "device_map": "cpu", "low_cpu_mem_usage": False, "enable_torch_compile": False}
    tool = AutoRound(model, AutoTokenizer.from_pretrained(folder), **data, **grid, **effort, **machine)
    tuned = tool.quantize()[0].state_dict()
    shutil.copytree(folder, output, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    names = [name for shard in folder.glob("*.safetensors") for name in load_file(shard)]
    save_file({name: tuned[name].float().contiguous() for name in names}, output / "model.safetensors")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--python", default=sys.executable, help="a Python that has auto-round")
    parser.add_argument("--model", default=DENSE)
    parser.add_argument("--steps", type=int, default=200, help="AutoRound's steps a block")
    parser.add_argument("--batch", type=int, default=1, help="AutoRound's windows a step")
    parser.add_argument("--text", nargs="+", default=(), help="files to score on")
    parser.add_argument("--autoround-only", action="store_true", help="run it on DIR/windows.json, and stop")
    arguments = parser.parse_args()
    model, folder = local_copy(arguments.model), arguments.folder
    outputs, tokens = (folder / "autoround", folder / "tuned"), folder / "windows.json"
    if arguments.autoround_only:
        run_autoround(model, json.loads(tokens.read_text()), outputs[0], arguments.steps, arguments.batch)
        return 0

    import mlxq
    from mlxq.checkpoint.source import Source
    from mlxq.jobs.inputs import calibration_text

    folder.mkdir(parents=True, exist_ok=True)
    windows = calibration_text(Source(model), (), None, {}).given
    assert windows is not None
    tokens.write_text(json.dumps(windows.tolist()))
    theirs = measure("AutoRound", __file__, *sys.argv[1:], "--autoround-only", python=arguments.python)
    options = "--method", "tuned", "--calibration-tokens", windows.size, "--force", "-o", outputs[1]
    ours = measure("mlxq, tuned", "-m", "mlxq", "quantize", model, "-r", "3bit", *options)
    their_kl, our_kl = (result["kl"] for result in mlxq.evaluate(outputs, model, text=arguments.text))
    print(f"KL: {their_kl:.4f} for AutoRound, {our_kl:.4f} for mlxq")
    return check(
        {
            "KL, over AutoRound's": (our_kl / their_kl, 0.7),
            "time, over AutoRound's": (ours.seconds / theirs.seconds, 1.0),
        }
    )


if __name__ == "__main__":
    sys.exit(main())

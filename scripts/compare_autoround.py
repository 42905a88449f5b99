"""mlxq against AutoRound at 3 bits, asymmetric, on the same calibration tokens.

AutoRound needs PyTorch, so it may live in another environment:

    python scripts/compare_autoround.py DIR --python other-venv/bin/python

DIR keeps AutoRound's checkpoint, which a second run reuses, and mlxq's results: exports on the same grid,
and an MLX folder, which has free biases and an 8-bit embedding.
"""

import argparse
import json
import sys
from pathlib import Path

from measuring import DENSE, check, local_copy, measure

RUNS = {
    "export": ("export --format auto-round", 0.9),
    "export-tuned": ("export --format auto-round --method tuned", 0.9),
    "mlx-tuned": ("quantize --method tuned", 0.7),
}
"""Each command of mlxq's, and the share of AutoRound's KL that it may have."""


def run_autoround(folder: Path, windows: list[list[int]], output: Path, options: argparse.Namespace) -> None:
    import torch
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto" if options.amp else torch.float32)
    data = {"dataset": list(torch.tensor(windows).split(options.batch)), "nsamples": len(windows)}
    grid = {"bits": 3, "group_size": 64, "sym": False}
    effort = {"iters": options.steps, "batch_size": options.batch, "seqlen": len(windows[0])}
    machine = {"device_map": options.device, "low_cpu_mem_usage": False, "enable_torch_compile": False}
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tool = AutoRound(model, tokenizer, amp=options.amp, **data, **grid, **effort, **machine)
    tool.quantize_and_save(str(output), format="auto_round")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--python", default=sys.executable, help="a Python that has auto-round")
    parser.add_argument("--model", default=DENSE)
    parser.add_argument("--steps", type=int, default=200, help="AutoRound's steps a block")
    parser.add_argument("--batch", type=int, default=1, help="AutoRound's windows a step")
    parser.add_argument("--device", default="cpu", help="AutoRound's, such as cuda")
    parser.add_argument(
        "--amp", action="store_true", help="AutoRound in 16 bits, which most CPUs are slow at"
    )
    parser.add_argument("--runs", nargs="+", choices=list(RUNS), default=list(RUNS))
    parser.add_argument("--text", nargs="+", default=(), help="files to score on")
    parser.add_argument("--autoround-only", action="store_true", help="run it on DIR/windows.json, and stop")
    arguments = parser.parse_args()
    model, folder = local_copy(arguments.model), arguments.folder
    saved, tokens = folder / "autoround", folder / "windows.json"
    if arguments.autoround_only:
        run_autoround(model, json.loads(tokens.read_text()), saved, arguments)
        return 0

    import mlxq
    from mlxq.corpus.calibration import calibration_text
    from mlxq.source.checkpoint import Source

    folder.mkdir(parents=True, exist_ok=True)
    windows = calibration_text(Source(model), (), None, {}).given
    assert windows is not None
    tokens.write_text(json.dumps(windows.tolist()))
    if not saved.exists():
        measure("AutoRound", __file__, *sys.argv[1:], "--autoround-only", python=arguments.python)
    outputs = {"AutoRound": next(saved.rglob("config.json")).parent}
    for name in arguments.runs:
        outputs[name] = folder / name
        options = "-r", "3bit", "--calibration-tokens", windows.size, "-o", outputs[name]
        measure(name, "-m", "mlxq", *RUNS[name][0].split(), model, *options)
    results = mlxq.evaluate(list(outputs.values()), model, text=arguments.text)
    kl = {name: result["kl"] for name, result in zip(outputs, results, strict=True)}
    print("KL:", ", ".join(f"{value:.4f} for {name}" for name, value in kl.items()))
    return check({f"{n}, KL over AutoRound's": (kl[n] / kl["AutoRound"], RUNS[n][1]) for n in arguments.runs})


if __name__ == "__main__":
    sys.exit(main())

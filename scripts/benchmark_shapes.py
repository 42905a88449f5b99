"""Calibrated rounding beside mlx-lm's GPTQ, at 4 bits and on the same tokens, on this machine's device.

By default the models are three blocks of the 8B and 30B-A3B shapes, with random weights and a small
vocabulary. With --model, a real one is quantized whole, and both results are scored.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import published
from measuring import check, local_copy, measure

SHAPES = {"8B": "Llama-3.1-8B", "30B-A3B": "Qwen3-30B-A3B"}


def run_gptq(source: Path, output: Path, tokens: int) -> dict[str, float]:
    """On mlxq's windows, and with an 8-bit embedding as in `4bit`."""
    import mlx.core as mx
    from mlx_lm.quant.gptq import gptq_quantize
    from mlx_lm.utils import load, save

    from mlxq.corpus.calibration import calibration_text
    from mlxq.device import on_cpu
    from mlxq.source.checkpoint import Source
    from mlxq.upstream.blas import use_openblas

    windows = calibration_text(Source(source), (), tokens, {}).given
    model, tokenizer, config = load(str(source), return_config=True)
    if on_cpu():  # 16-bit products never reach BLAS there, and would take hours
        use_openblas()
        model.set_dtype(mx.float32)
    start = time.perf_counter()
    model, config["quantization"] = gptq_quantize(model, windows, 4, 64, 8, 64)
    block = (time.perf_counter() - start) / len(model.layers)
    model.set_dtype(mx.bfloat16)
    save(output, source, model, tokenizer, config)
    return {"block": block, "peak": mx.get_peak_memory()}


def run_mlxq(source: Path, output: Path, tokens: int) -> dict[str, float]:
    """A block's time is from the end of one to the end of the next. The first also compiles the kernels."""
    import mlx.core as mx

    import mlxq

    ends = {}

    def note(stage: str, done: float, total: float) -> None:
        if stage == "Calibrating" and 0 < done < total:
            ends[done] = time.perf_counter()

    mlxq.quantize(source, "4bit", output, calibration_tokens=tokens, progress=note)
    return {"block": statistics.mean(b - a for a, b in pairwise(ends.values())), "peak": mx.get_peak_memory()}


METHODS = {"mlxq": run_mlxq, "gptq": run_gptq}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--model", help="a real model, in place of the shapes")
    parser.add_argument("--text", nargs="+", default=(), help="files to score it on")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        method, source, output = arguments.child
        figures = METHODS[method](Path(source), Path(output), arguments.tokens)
        Path(f"{output}.json").write_text(json.dumps(figures))
        return 0

    ratios = {}
    for name in [arguments.model] if arguments.model else arguments.shapes:
        with tempfile.TemporaryDirectory() as scratch:
            source = local_copy(name) if arguments.model else Path(scratch, "source")
            if not arguments.model:
                published.write(SHAPES[name], source, layers=3, random=True, vocab_size=512)
            outputs, costs = {method: Path(scratch, method) for method in arguments.methods}, {}
            for method, output in outputs.items():
                child = "--tokens", arguments.tokens, "--child", method, source, output
                costs[method] = measure(f"{method}, {Path(name).name}", __file__, *child)
                figures = json.loads(Path(f"{output}.json").read_text())
                print(
                    f"  {figures['block']:.1f} s a block, {figures['peak'] / 1e9:.1f} GB of arrays",
                    flush=True,
                )
            if len(costs) == len(METHODS):
                ratios[f"time over GPTQ's, {Path(name).name}"] = (
                    costs["mlxq"].seconds / costs["gptq"].seconds,
                    1.0,
                )
            if arguments.model:
                import mlxq

                for method, result in zip(
                    outputs, mlxq.evaluate([*outputs.values()], source, text=arguments.text), strict=True
                ):
                    print(f"KL of {method}: {result['kl']:.4f}")
    return check(ratios)


if __name__ == "__main__":
    sys.exit(main())

"""Calibrated rounding against mlx-lm's GPTQ at 4 bits, on the same tokens and BLAS, and against depth."""

import argparse
import sys
import tempfile
from pathlib import Path

from measuring import DENSE, check, cost_by_depth, local_copy, measure


def run_gptq(folder: Path, output: Path) -> None:
    """mlx-lm's GPTQ on the windows that mlxq uses by default, with an 8-bit embedding as in `4bit`."""
    import mlx.core as mx
    from mlx_lm.quant.gptq import gptq_quantize
    from mlx_lm.utils import load, save

    from mlxq.checkpoint.source import Source
    from mlxq.device.blas import use_openblas
    from mlxq.jobs.inputs import calibration_text

    use_openblas()
    windows = calibration_text(Source(folder), (), None, {}).given
    model, tokenizer, config = load(str(folder), return_config=True)
    model.set_dtype(mx.float32)  # 16-bit products never reach BLAS, and would take hours on a CPU
    model, config["quantization"] = gptq_quantize(model, windows, 4, 64, 8, 64)
    model.set_dtype(mx.bfloat16)
    save(output, folder, model, tokenizer, config)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DENSE)
    parser.add_argument("--text", nargs="+", default=(), help="files to score on")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep both results in DIR")
    parser.add_argument("--gptq-only", type=Path, metavar="DIR", help="only write mlx-lm's result to DIR")
    arguments = parser.parse_args()
    model = local_copy(arguments.model)
    if arguments.gptq_only:
        run_gptq(model, arguments.gptq_only)
        return 0
    with tempfile.TemporaryDirectory() as name:
        folders = Path(arguments.keep or name, "gptq"), Path(arguments.keep or name, "mlxq")
        theirs = measure("mlx-lm's GPTQ", __file__, "--model", model, "--gptq-only", folders[0])
        ours = measure("mlxq quantize", "-m", "mlxq", "quantize", model, "-r", "4bit", "-o", folders[1])
        shallow, deep = cost_by_depth(Path(name), 2, "--calibration-tokens", 4096)
        import mlxq

        their_kl, our_kl = (result["kl"] for result in mlxq.evaluate(folders, model, text=arguments.text))
    print(f"KL: {their_kl:.4f} for mlx-lm's GPTQ, {our_kl:.4f} for mlxq")
    return check(
        {
            "KL, over GPTQ's": (our_kl / their_kl, 0.5),
            "time, over GPTQ's": (ours.seconds / theirs.seconds, 1.5),
            "memory at ten times the layers": (deep.megabytes / shallow.megabytes, 1.25),
            "time at ten times the layers": (deep.seconds / shallow.seconds, 12),
        }
    )


if __name__ == "__main__":
    sys.exit(main())

"""Distil a model with mlxq and with mlx-lm's DWQ, on the same tokens and at the same widths.

    python scripts/compare_dwq.py MODEL RECIPE DIR [--tokens N] [--rates 1e-6 1e-5 1e-4]

It writes DIR/distilled, and DIR/dwq-RATE for each learning rate, to be scored with `mlxq eval`. DWQ starts
from plain rounding, takes two windows a step, and keeps its other defaults. On a CPU, where MLX's 16-bit and
quantized products never reach BLAS, it computes in float32 on dequantized weights.
"""

import argparse
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Adam
from mlx.utils import tree_flatten
from mlx_lm.quant.dwq import dwq_quantize
from mlx_lm.utils import load_model

import mlxq
from mlxq.device import on_cpu
from mlxq.device.kernels import cpu_kernels
from mlxq.output.report import RECIPE, REPORT, Report
from mlxq.packing import unpack
from mlxq.source.location import locate

BATCH = 2  # At DWQ's own 4, a model of 135M weights takes 21 GB on a CPU.


def distil(model: str, recipe: str, tokens: int | None, folder: Path) -> Report:
    """Make folder/distilled, and keep a copy of the text that the run writes for itself."""

    def keep_text(stage: str, done: float, total: float) -> None:
        if stage == "Labelling" and not done:
            shutil.copy(next(folder.glob(".distilled.*/distillation-*/share-of-1/text.safetensors")), folder)

    output = folder / "distilled"
    return mlxq.quantize(model, recipe, output, method="distilled", distil_tokens=tokens, progress=keep_text)


def dequantized_product(
    x: mx.array, w: mx.array, scales: mx.array, biases: mx.array, transpose: bool, **grid: Any
) -> mx.array:
    """`mx.quantized_matmul`, by BLAS and with gradients at the scales and biases."""
    codes = mx.unflatten(unpack(mx.stop_gradient(w), grid["bits"]), -1, (-1, grid["group_size"]))
    weight = (mx.stop_gradient(codes.astype(mx.float32)) * scales[..., None] + biases[..., None]).flatten(-2)
    return x @ weight.T


def dwq(model: str, report: Report, windows: mx.array, rate: float, like: Path, output: Path) -> None:
    """Train on `windows`, and save the result with the config and the tokenizer of the folder `like`."""
    source = locate(model, None).folder
    (teacher, _), (student, _) = load_model(source), load_model(source)
    grids = {p: {key: m[key] for key in ("bits", "group_size", "mode")} for p, m in report["modules"].items()}  # type: ignore[literal-required]
    nn.quantize(student, class_predicate=lambda path, _: grids.get(path, False))
    data, length = [(window, 0) for window in windows.tolist()], windows.shape[1]  # type: ignore[union-attr]
    held_out = report["distillation"]["held_out_tokens"] // length
    optimizer = Adam(learning_rate=rate, bias_correction=True)
    training, validation = data[held_out:], data[:held_out]
    dtypes = {name: array.dtype for name, array in tree_flatten(student.parameters())}
    with ExitStack() as stack:
        if on_cpu():
            teacher.set_dtype(mx.float32)
            student.set_dtype(mx.float32)
            stack.enter_context(cpu_kernels())
            stack.enter_context(patch.object(mx, "quantized_matmul", dequantized_product))
        dtype = mx.float32 if on_cpu() else mx.bfloat16
        targets = lambda batch, *_, **__: teacher(batch)  # noqa: E731
        dwq_quantize(student, targets, optimizer, training, validation, BATCH, length, 123, dtype)
    tensors = {name: array.astype(dtypes[name]) for name, array in tree_flatten(student.parameters())}
    ours = shutil.ignore_patterns("*.safetensors*", "*.png", "README.md", RECIPE, REPORT)
    shutil.copytree(like, output, ignore=ours, dirs_exist_ok=True)
    mx.save_safetensors(str(output / "model.safetensors"), tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("recipe")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--rates", type=float, nargs="*", default=[1e-6, 1e-5, 1e-4])
    args = parser.parse_args()
    start = time.monotonic()
    report = distil(args.model, args.recipe, args.tokens, args.folder)
    print(f"distilled: {time.monotonic() - start:.0f} s")
    windows = mx.load(str(args.folder / "text.safetensors"))["windows"]  # type: ignore[call-overload]
    for rate in args.rates:
        start = time.monotonic()
        dwq(args.model, report, windows, rate, args.folder / "distilled", args.folder / f"dwq-{rate:g}")
        print(f"dwq at {rate:g}: {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()

"""`quantize_module` against `nn.quantize` at 3 bits: squared output error on inputs that it has not seen.

Whisper needs mlx-audio and the program espeak-ng.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from measuring import check
from mlx_lm.utils import dequantize_model

import mlxq
from mlxq.device.kernels import cpu_kernels
from mlxq.walk.modules import shared_copy

BITS = 3


def compare(name: str, model: nn.Module, forward: Callable[..., mx.array], seen: list, unseen: list) -> float:
    """Print both errors, over the output's energy, and return their ratio."""
    plain, ours = shared_copy(model), shared_copy(model)
    nn.quantize(plain, 64, BITS)
    mlxq.quantize_module(ours, {"*": BITS}, seen, forward=forward)
    outputs = []
    for each in (model, plain, ours):
        dequantize_model(each).set_dtype(mx.float32)
        with cpu_kernels():
            outputs.append(mx.concatenate([forward(each, batch).flatten() for batch in unseen]))
            mx.eval(outputs)
    errors = [(mx.square(y - outputs[0]).sum() / mx.square(outputs[0]).sum()).item() for y in outputs[1:]]
    print(f"{name:32}plain {errors[0]:.5f}   mlxq {errors[1]:.5f}", flush=True)
    return errors[1] / errors[0]


def encoder(name: str, decay: float) -> float:
    """Random weights, on Gaussian inputs whose k-th principal direction has deviation k ** -decay."""
    mx.random.seed(0)
    model = nn.TransformerEncoder(num_layers=4, dims=256, num_heads=4).eval()
    deviations = mx.arange(1, 257) ** -decay
    basis = mx.linalg.qr(mx.random.normal((256, 256)), stream=mx.cpu)[0]
    mixing = deviations[:, None] / mx.square(deviations).mean().sqrt() * basis
    batches = [mx.random.normal((8, 128, 256)) @ mixing for _ in range(12)]
    return compare(name, model, lambda m, x: m(x, None), batches[:8], batches[8:])


def whisper(name: str) -> float:
    """The logits of the transcript's tokens."""
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import quantize_whisper as example

    model = example.load_model(example.download(), model_type="whisper")
    with tempfile.TemporaryDirectory() as scratch:
        batches = [example.make_batch(model, file) for file in example.speak(Path(scratch), 16)]
    return compare(name, model, example.forward, batches[:12], batches[12:])


CASES: dict[str, Callable[[str], Any]] = {
    "encoder-white": lambda name: encoder(name, 0.0),
    "encoder-correlated": lambda name: encoder(name, 1.0),
    "whisper": whisper,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    sys.exit(check({name: (CASES[name](name), 0.5) for name in parser.parse_args().only}))

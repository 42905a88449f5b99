"""Whether the search ranks modules as real trials do: quantize one module alone, and measure the KL."""

import argparse
import random
import statistics
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np
from measuring import DENSE

import mlxq
from mlxq.corpus.batches import calibration_batches
from mlxq.corpus.calibration import calibration_text
from mlxq.corpus.documents import read_documents
from mlxq.corpus.tokens import EVALUATION_FILE, to_windows
from mlxq.device.kernels import cpu_kernels, probabilities
from mlxq.grid import Grid
from mlxq.methods.blockwise import calibrate
from mlxq.progress import silent
from mlxq.solvers import calibrated
from mlxq.source.architecture import load_tokenizer
from mlxq.source.checkpoint import Source
from mlxq.source.facts import WINDOW
from mlxq.walk.budget import Budget, Resources
from mlxq.walk.language import walkable_source
from mlxq.walk.schedule import schedule

TARGET = 0.8


def solve_alone(source: Source, grids: dict[str, Grid]) -> dict[str, mx.array]:
    """Each module as `quantize` would round it if it were the only one, all in one walk.

    A module that is alone has no error in its inputs to repair.
    """
    calibrated.REPAIR = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        windows = calibration_text(source, (), None, {}).windows(
            source, Resources(Budget.default(), Path(scratch)), silent
        )
    traced = schedule(walkable_source(source))
    batches = calibration_batches(source, windows, traced.batch_tokens)
    steps = calibrate(traced, batches, grids, {}, Resources(Budget.default()), silent)
    return {path: found.packed.decode() for step in steps for path, found in step.modules.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DENSE)
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--bits", type=int, default=3, help="the same in every trial")
    arguments = parser.parse_args()
    source, grid = Source(arguments.model), Grid(arguments.bits)
    harms, blocks = mlxq.search(arguments.model, target_bits=4.5).harms, schedule(walkable_source(source))
    inside = [path for path in harms if blocks.owners[path] and path not in blocks.excluded]
    paths = random.Random(0).sample(inside, arguments.trials)
    weights = solve_alone(source, dict.fromkeys(paths, grid))

    model = source.load()
    model.set_dtype(mx.float32)
    modules, tokenizer = dict(model.named_modules()), load_tokenizer(source.folder, False)
    windows = to_windows([read_documents(EVALUATION_FILE)], tokenizer, 2 * WINDOW, WINDOW)
    figures = []
    with cpu_kernels():
        p, log_p = probabilities(model(windows))
        for path in paths:
            original, modules[path].weight = modules[path].weight, weights[path]
            kl = float((p * (log_p - probabilities(model(windows))[1])).sum(-1).mean())
            modules[path].weight = original
            figures.append((harms[path][grid], kl))
            print(f"{path:48} predicted {figures[-1][0]:.5f}  measured {kl:.5f}", flush=True)
    spearman = statistics.correlation(*np.argsort(np.argsort(figures, 0), 0).T.tolist())
    print(f"Spearman over {len(paths)} trials: {spearman:.2f} (target: at least {TARGET})")
    return int(spearman < TARGET)


if __name__ == "__main__":
    sys.exit(main())

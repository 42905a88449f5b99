"""How much the model's final output depends on each module's: a backward pass, one block at a time.

The logits are given a random gradient whose covariance is their Fisher matrix. A small error e in a
module's output then costs ½ (g · e)² of KL in expectation, where g is the gradient that reaches it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.device.gradients import with_gradients
from mlxq.device.kernels import cpu_kernels, probabilities
from mlxq.errors import SourceError
from mlxq.progress import Progress
from mlxq.walk import store
from mlxq.walk.blocks import Walk
from mlxq.walk.budget import Resources
from mlxq.walk.hooks import Call, Site, arrays_in, hidden, map_arrays, product_site
from mlxq.walk.language import EmbedAndHead, split_windows
from mlxq.walk.ranks import Ranks
from mlxq.walk.schedule import Schedule
from mlxq.walk.sensitivity import HEAD, LOOKUPS, Recorder
from mlxq.walk.statistics import outlier_token_weights
from mlxq.walk.walkable import Batch
from mlxq.walk.weights import Weights, rows_of
from mlxq.wording import argument, summary

GRADIENT_TOKENS = 16384
"""The most tokens of a backward pass that guides rounding."""

_PIECE_LOGITS = 1 << 23

_MAX_GRADIENT_RATIO = 100.0
"""Between blocks, no token's squared gradient exceeds this many times the median one's. On the way to an
attention sink it is far larger, but the sink saturates, so such a slope holds only for tiny errors."""


def _streams(call: Call) -> list[mx.array]:
    """A block's hidden states, and any other input with a row for each token, such as its own embedding."""
    x, *others = arrays_in((call.args, call.kwargs))
    shapes = {x.shape[:2], x.shape[-3:-1]}
    return [x, *(a for a in others if a.ndim == 3 and a.shape[:2] in shapes and a.dtype == mx.float32)]


def _rerun(call: Call, *streams: mx.array) -> list[mx.array]:
    call = call.copy()
    new = {id(old): mx.contiguous(array) for old, array in zip(_streams(call), streams, strict=True)}
    call.args, call.kwargs = map_arrays(lambda a: new.get(id(a), a), (call.args, call.kwargs))
    return [hidden(call.run())]


def _at_the_head(
    recorder: Recorder, ends: EmbedAndHead, states: mx.array, sites: list[Site], seed: int
) -> mx.array:
    """The gradient at the last block's output, from the logits of a few tokens at a time."""
    rows, step, parts = ends.rows(states), max(1, _PIECE_LOGITS // ends.vocabulary), []
    bits = np.random.default_rng(seed).integers(0, 2, (min(step, len(rows)), ends.vocabulary), np.int8)
    signs = mx.array(bits * 2 - 1)
    for start in range(0, len(rows), step):
        p, _ = probabilities(ends.logits(piece := rows[start : start + step]))
        noise = mx.sqrt(p) * mx.roll(signs[: len(piece)], start, 1)
        noise = noise - p * noise.sum(-1, keepdims=True)
        parts += recorder.vjp(lambda rows: [ends.logits(rows)], [piece], [noise], sites)
    return recorder.vjp(lambda states: [ends.rows(states)], [states], [mx.concatenate(parts)], sites)[0]


@dataclass
class _Backward:
    """The backward pass. Block inputs, and the gradients between blocks, are kept in `folder`."""

    schedule: Schedule
    weights: Weights
    recorder: Recorder
    folder: Path

    def _file(self, kind: str, block: int, batch: int) -> Path:
        return store.file_of(self.folder, f"{kind}-{block}-{batch}")

    def _is_done(self, name: str) -> bool:
        return store.file_of(self.folder, name).exists()

    def _outside(self) -> list[tuple[str, nn.Module]]:
        return [(p, self.weights.modules[p]) for p, owner in self.schedule.owners.items() if owner is None]

    def keep(self, index: int, calls: Iterable[Call]) -> list[Call]:
        kept = []
        for number, call in enumerate(calls):
            kept.append(call.copy())
            store.park(kept[-1].x, self._file("inputs", index, number))
        return kept

    def head(self, ends: EmbedAndHead, outputs: Iterable[mx.array]) -> None:
        if self._is_done(HEAD):
            return
        sites = [product_site(*item) for item in self._outside()]
        with cpu_kernels():
            for number, states in enumerate(outputs):
                g = _at_the_head(self.recorder, ends, states, sites, number)
                store.save_named(self._file("gradients", len(self.schedule.blocks), number), {"0": g})
        self.recorder.save(store.file_of(self.folder, HEAD))

    def _through(self, index: int, number: int, call: Call, sites: list[Site]) -> None:
        store.unpark(call.x, self._file("inputs", index, number))
        after = store.load_named(self._file("gradients", index + 1, number))["0"]
        g, *others = self.recorder.vjp(partial(_rerun, call), _streams(call), [after], sites)
        g = g * mx.sqrt(outlier_token_weights(rows_of(g), _MAX_GRADIENT_RATIO)).reshape(*g.shape[:-1], 1)
        store.save_named(self._file("gradients", index, number), {"0": g})
        store.save_named(self._file("others", index, number), {f"{i:03}": a for i, a in enumerate(others)})
        call.x[:] = mx.zeros((), call.x.dtype)

    def block(self, index: int, calls: list[Call]) -> None:
        path, weights = self.schedule.blocks[index], self.weights
        if not self._is_done(path):
            inner = [p for p in [*weights.modules, *self.schedule.moe_top_k] if p.startswith(f"{path}.")]
            with cpu_kernels():
                weights.load(path)
                for number, call in enumerate(calls):
                    self._through(index, number, call, [Site(p, weights.named[p]) for p in inner])
            weights.release(path)
            self.recorder.save(store.file_of(self.folder, path))
        for number in range(len(calls)):
            self._file("inputs", index, number).unlink()
            self._file("gradients", index + 1, number).unlink(missing_ok=True)

    def lookups(self, ends: EmbedAndHead, batches: Iterable[mx.array]) -> None:
        blocks, sites = self.schedule.blocks, [Site(*item) for item in self._outside()]
        names = [("gradients", 0), *(("others", index) for index in range(len(blocks)))]

        def inputs(tokens: mx.array) -> list[mx.array]:
            calls = ends.calls(tokens)
            return [calls[blocks[0]].x, *(a for path in blocks for a in _streams(calls[path])[1:])]

        for number, tokens in enumerate(batches):
            gs = [g for name in names for _, g in sorted(store.load_named(self._file(*name, number)).items())]
            self.recorder.vjp(partial(inputs, tokens), [], gs, sites)
        self.recorder.save(store.file_of(self.folder, LOOKUPS))


def _measure(
    schedule: Schedule,
    windows: mx.array,
    resources: Resources,
    folder: Path,
    covariances: bool,
    progress: Progress,
) -> None:
    batches, count = split_windows(windows, schedule.batch_tokens // 2), len(schedule.blocks)
    walk = Walk(schedule, list(map(Batch, batches)), replace(resources, ranks=Ranks()))
    weights, ends, calls = walk.weights, EmbedAndHead(walk.weights.model), []
    ends.check_rows()
    backward = _Backward(schedule, weights, Recorder(weights, schedule, windows.size, covariances), folder)
    with walk:
        for index, _ in enumerate(walk):
            calls.append(backward.keep(index, walk.calls()))
            progress("Gradients", index + 1, 3 * count)
        weights.model.train()  # recurrent layers then use operations that have gradients
        backward.head(ends, walk.outputs())
        for index in reversed(range(count)):
            backward.block(index, calls[index])
            progress("Gradients", 3 * count - 2 * index, 3 * count)
        backward.lookups(ends, batches)


def measure_sensitivities(
    schedule: Schedule,
    windows: mx.array,
    resources: Resources,
    folder: Path,
    covariances: bool,
    progress: Progress,
) -> None:
    """Save the source's sensitivities on `windows` in `folder`. After a kill, the backward pass goes on.

    Every rank measures all of them.
    """
    if store.file_of(folder, LOOKUPS).exists():
        return
    folder.mkdir(exist_ok=True)
    try:
        with with_gradients():
            _measure(schedule, windows, resources, folder, covariances, progress)
    except (ValueError, RuntimeError) as error:
        if not any(word in str(error).lower() for word in ("vjp", "gradient")):
            raise
        raise SourceError(
            f"MLX cannot take gradients through {schedule.walkable.name} ({summary(error, 150)}). "
            f"Use a recipe, with {argument('method', 'calibrated')}."
        ) from error

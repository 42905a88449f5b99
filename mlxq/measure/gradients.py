"""How much the model's final output depends on each module's: a backward pass, one block at a time.

The logits are given a random gradient whose covariance is their Fisher matrix. A small error e in a
module's output then costs ½ (g · e)² of KL in expectation, where g is the gradient that reaches it.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxq.checkpoint.architecture import summary
from mlxq.checkpoint.survey import is_expert_stack
from mlxq.corpus.batches import split_windows
from mlxq.device.kernels import batch_kernels, probabilities
from mlxq.errors import SourceError
from mlxq.measure.statistics import muted, squared_norms
from mlxq.progress import Progress
from mlxq.walk import store
from mlxq.walk.blocks import Walk
from mlxq.walk.hooks import Call, Site, arrays_in, hidden, intercepted, map_arrays, product_site
from mlxq.walk.language import Ends
from mlxq.walk.ranks import Ranks
from mlxq.walk.resources import Resources
from mlxq.walk.schedule import Schedule
from mlxq.walk.subject import Batch
from mlxq.walk.weights import Weights, rows_of
from mlxq.wording import argument

HEAD, LOOKUPS = "head", "lookups"
"""The files of the modules after the blocks and before them. Each block has a file under its path."""

_PIECE_LOGITS = 1 << 23
_WIDEST_COVARIANCE = 8192

_SAMPLING_DAMPING = 5.0
"""A covariance of N outputs from T tokens is partly noise, so its diagonal grows by this times N / T."""

_STEEPEST = 100.0
"""Between blocks, no token's squared gradient exceeds this many times the median one's. On the way to an
attention sink it is far larger, but the sink saturates, so such a slope holds only for tiny errors."""


@dataclass(frozen=True)
class Sensitivity:
    """Of one module. All but `tokens` are means over the tokens."""

    slope: mx.array
    """Twice the KL of independent noise of variance 1 on every weight."""
    outputs: mx.array | None = None
    """[E, N]: g² at each output."""
    tokens: mx.array | None = None
    """[T]: |g|² of each token. A stack of experts has its bank's."""
    covariance: mx.array | None = None
    """[N, N]: g gᵀ, damped, when asked for. The last stack of a bank has the bank's."""


def load_sensitivities(folder: Path, name: str) -> dict[str, Sensitivity]:
    fields: dict[str, dict[str, mx.array]] = defaultdict(dict)
    for key, array in store.load_named(store.file_of(folder, name)).items():
        path, _, field = key.rpartition(".")
        fields[path][field] = array
    return {path: Sensitivity(**found) for path, found in fields.items() if "slope" in found}


class _Recorder:
    """Catches the gradients at the outputs of modules, and sums them up under `path.field`."""

    def __init__(self, weights: Weights, schedule: Schedule, tokens: int, covariances: bool) -> None:
        self._weights, self._schedule, self._tokens, self._covariances = (
            weights,
            schedule,
            tokens,
            covariances,
        )
        self._caught: list[tuple[str, Call, mx.array]] = []
        self._found: dict[str, mx.array] = {}

    def vjp(
        self,
        function: Callable[..., list[mx.array]],
        xs: list[mx.array],
        gs: list[mx.array],
        sites: list[Site],
    ) -> list[mx.array]:
        """The gradients at `xs`, given `gs` at `function(*xs)`. What passes the sites is recorded."""

        def tapped(anchor: mx.array, *xs: mx.array) -> list[mx.array]:
            with intercepted(sites, partial(self._tap, anchor)):
                return function(*xs)

        gradients = mx.vjp(tapped, [mx.zeros(()), *xs], gs)[1][1:]
        while self._caught:
            self._absorb(*self._caught.pop(0))
        mx.eval(gradients, self._found)
        return gradients

    def _tap(self, anchor: mx.array, path: str, call: Call) -> mx.array:
        identity = mx.custom_function(mx.contiguous)

        @identity.vjp
        def _(y: mx.array, gradient: mx.array, _: mx.array) -> mx.array:
            self._caught.append((path, call, gradient))
            return gradient

        # A lookup depends on nothing that is differentiated, so no gradient would come for it.
        return identity(call.run() + anchor)

    def _add(self, key: str, value: mx.array) -> None:
        self._found[key] = self._found.get(key, 0) + value / self._tokens

    def _add_tokens(self, path: str, energy: mx.array) -> None:
        key = f"{path}.tokens"
        self._found[key] = mx.concatenate([self._found.get(key, mx.zeros(0)), energy.flatten()])

    def _add_covariance(self, path: str, g: mx.array) -> None:
        if self._covariances and (width := g.shape[-1]) <= _WIDEST_COVARIANCE:
            rows = rows_of(g) * mx.sqrt(muted(rows_of(g)))
            damping = 1 + _SAMPLING_DAMPING * width / self._tokens * mx.eye(width)
            self._add(f"{path}.covariance", rows.T @ rows * damping)

    def _absorb(self, path: str, call: Call, g: mx.array) -> None:
        module, energy = self._weights.modules.get(path), squared_norms(g)
        if module is None:
            for stack in (stacks := self._schedule.stacks(path)):
                self._add_tokens(stack, energy.sum(-2))
            self._add_covariance(stacks[-1], g.sum(-2))
        elif mx.issubdtype(call.x.dtype, mx.integer):
            self._add(f"{path}.slope", energy.sum())
        else:
            self._add(f"{path}.slope", (energy * squared_norms(call.x.astype(mx.float32))).sum())
            if is_expert_stack(module):
                experts = mx.broadcast_to(call.indices[..., None, None], energy.shape).flatten()
                chosen = experts == mx.arange(len(module.weight))[:, None]
                self._add(f"{path}.outputs", chosen.astype(mx.float32) @ rows_of(g * g))
            elif module.weight.ndim == 2:
                self._add(f"{path}.outputs", mx.ones((1, energy.size)) @ rows_of(g * g))
                self._add_tokens(path, energy)
                # The gradients of an MLP's many neurons are all but uncorrelated.
                if g.shape[-1] <= 2 * call.x.shape[-1]:
                    self._add_covariance(path, g)

    def save(self, file: Path) -> None:
        store.save_named(file, self._found)
        self._found = {}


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


def _at_the_head(recorder: _Recorder, ends: Ends, states: mx.array, sites: list[Site], seed: int) -> mx.array:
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


def _backward(
    schedule: Schedule,
    windows: mx.array,
    resources: Resources,
    folder: Path,
    covariances: bool,
    tick: Callable[[], None],
) -> None:
    batches, blocks = split_windows(windows, schedule.batch_tokens // 2), schedule.blocks
    walk = Walk(schedule, list(map(Batch, batches)), replace(resources, ranks=Ranks()))
    weights, ends = walk.weights, Ends(walk.weights.model)
    ends.check_rows()
    recorder = _Recorder(weights, schedule, windows.size, covariances)
    outside = {path: weights.modules[path] for path, owner in schedule.owners.items() if owner is None}
    kept: list[list[Call]] = []

    def file(kind: str, block: int, batch: int) -> Path:
        return store.file_of(folder, f"{kind}-{block}-{batch}")

    with walk:
        for index, _ in enumerate(walk):
            kept.append([])
            for number, call in enumerate(walk.calls()):
                kept[index].append(call.copy())
                store.park(kept[index][number].x, file("inputs", index, number))
            tick()
        weights.model.train()  # recurrent layers then use operations that have gradients
        sites = [product_site(*item) for item in outside.items()]
        finished = [store.file_of(folder, name).exists() for name in (*blocks, HEAD)]
        if not finished[-1]:
            with batch_kernels():
                for number, states in enumerate(walk.outputs()):
                    g = _at_the_head(recorder, ends, states, sites, number)
                    store.save_named(file("gradients", len(blocks), number), {"0": g})
            recorder.save(store.file_of(folder, HEAD))

        for index, path in reversed(list(enumerate(blocks))):
            if not finished[index]:
                inner = [p for p in [*weights.modules, *schedule.banks] if p.startswith(f"{path}.")]
                with batch_kernels():
                    weights.load(path)
                    for number, call in enumerate(kept[index]):
                        store.unpark(call.x, file("inputs", index, number))
                        after = store.load_named(file("gradients", index + 1, number))
                        sites = [Site(p, weights.named[p]) for p in inner]
                        g, *others = recorder.vjp(
                            partial(_rerun, call), _streams(call), [after.pop("0")], sites
                        )
                        g = g * mx.sqrt(muted(rows_of(g), _STEEPEST)).reshape(*g.shape[:-1], 1)
                        store.save_named(file("gradients", index, number), {"0": g})
                        store.save_named(
                            file("others", index, number), dict(zip("123456789", others, strict=False))
                        )
                        call.x[:] = mx.zeros((), call.x.dtype)
                weights.release(path)
                recorder.save(store.file_of(folder, path))
            for number in range(len(batches)):
                file("inputs", index, number).unlink()
                file("gradients", index + 1, number).unlink(missing_ok=True)
            tick()
            tick()

        def inputs(tokens: mx.array) -> list[mx.array]:
            calls = ends.calls(tokens)
            return [calls[blocks[0]].x, *(a for path in blocks for a in _streams(calls[path])[1:])]

        for number, tokens in enumerate(batches):
            names = [("gradients", 0), *(("others", index) for index in range(len(blocks)))]
            gs = [g for name in names for _, g in sorted(store.load_named(file(*name, number)).items())]
            sites = [Site(*item) for item in outside.items()]
            recorder.vjp(partial(inputs, tokens), [], gs, sites)
        recorder.save(store.file_of(folder, LOOKUPS))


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
    done = iter(range(1, (total := 3 * len(schedule.blocks)) + 1))
    try:
        _backward(
            schedule,
            windows,
            resources,
            folder,
            covariances,
            lambda: progress("Gradients", next(done), total),
        )
    except (ValueError, RuntimeError) as error:
        if not any(word in str(error).lower() for word in ("vjp", "gradient")):
            raise
        raise SourceError(
            f"MLX cannot take gradients through {schedule.subject.name} ({summary(error, 150)}). "
            f"Use a recipe, with {argument('method', 'calibrated')}."
        ) from error

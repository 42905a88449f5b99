"""How much the model's final output depends on each module's: a backward pass, one block at a time.

The logits are given a random gradient whose covariance is their Fisher matrix. A small error e in a
module's output then costs ½ (g · e)² of KL in expectation, where g is the gradient that reaches it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.calibration import store, walk
from mlxq.calibration.experts import indices_of
from mlxq.calibration.lockstep import Call, Lockstep, Site, intercepted
from mlxq.calibration.schedule import Schedule
from mlxq.calibration.statistics import muted, rows_of
from mlxq.checkpoint.architecture import blocks_of, summary
from mlxq.checkpoint.source import Source
from mlxq.checkpoint.survey import is_expert_stack, quantizable
from mlxq.device.kernels import batch_kernels, gram, probabilities
from mlxq.errors import SourceError
from mlxq.progress import Progress

HEAD, LOOKUPS = "head", "lookups"
"""The files of the modules after the blocks and before them. Each block has a file under its path."""

_BATCH_TOKENS = 1024
_WIDEST_COVARIANCE = 8192

_SAMPLING_DAMPING = 5.0
"""A covariance of N outputs from T tokens is partly noise, so its diagonal grows by this times N / T."""

_STEEPEST = 100.0
"""Between blocks, no token's squared gradient exceeds this many times the median one's. On the way to an
attention sink it is far larger, but the sink saturates, so such a slope holds only for tiny errors."""

Sensitivities = dict[str, mx.array]
"""By `kind:path`. All but `tokens` are means over the tokens.

tokens      [T]     |g|² of each token, at a module or an expert bank
outputs     [E, N]  g² at each output of a module
slope       []      twice the KL of independent noise of variance 1 on every weight of a module
covariance  [N, N]  g gᵀ, damped, at a module, an expert bank or a block, when asked for
"""


class _Recorder:
    """Catches the gradients at the outputs of modules, and sums them up."""

    def __init__(self, model: nn.Module, tokens: int, covariances: bool) -> None:
        self.modules, self._banks = quantizable(model), walk.expert_banks(model)
        self._tokens, self._covariances = tokens, covariances
        self._caught: list[tuple[str, Call, mx.array]] = []
        self._sums: Sensitivities = {}
        self._rows: dict[str, list[mx.array]] = defaultdict(list)

    def sites_in(self, block: str) -> list[Site]:
        return [
            Site(*item) for item in (self.modules | self._banks).items() if item[0].startswith(f"{block}.")
        ]

    def vjp(
        self, function: Callable[[mx.array], mx.array], x: mx.array, g: mx.array, sites: Iterable[Site]
    ) -> mx.array:
        """The gradient at `x`, given `g` at `function(x)`. What passes the sites on its way is recorded."""

        def tapped(x: mx.array, anchor: mx.array) -> mx.array:
            with intercepted(sites, lambda path, call: self._tap(path, call, anchor)):
                return function(x)

        gradient, _ = mx.vjp(tapped, [x, mx.zeros(())], [g])[1]
        mx.eval(gradient)
        while self._caught:
            self._absorb(*self._caught.pop(0))
        return gradient

    def _tap(self, path: str, call: Call, anchor: mx.array) -> mx.array:
        identity = mx.custom_function(mx.contiguous)

        @identity.vjp
        def _(y: mx.array, gradient: mx.array, _: mx.array) -> mx.array:
            self._caught.append((path, call, gradient))
            return gradient

        # A lookup depends on nothing that is differentiated, so no gradient would come for it.
        return identity(call.run() + anchor if mx.issubdtype(call.x.dtype, mx.integer) else call.run())

    def _add(self, key: str, value: mx.array) -> None:
        self._sums[key] = self._sums.get(key, 0) + value / self._tokens
        mx.eval(self._sums[key])

    def _add_tokens(self, path: str, energy: mx.array) -> None:
        self._rows[path].append(energy.flatten())
        mx.eval(self._rows[path])

    def add_covariance(self, path: str, g: mx.array) -> None:
        width = g.shape[-1]
        if self._covariances and width <= _WIDEST_COVARIANCE:
            rows = rows_of(g)
            part = gram(rows * mx.sqrt(muted(rows)))
            damping = _SAMPLING_DAMPING * width / self._tokens
            self._add(f"covariance:{path}", part + mx.diag(damping * mx.diagonal(part)))

    def _absorb(self, path: str, call: Call, g: mx.array) -> None:
        module, square = self.modules.get(path), g * g
        energy = (square @ mx.ones((g.shape[-1], 1)))[..., 0]
        if module is None:
            self._add_tokens(path, energy.sum(-1))
            self.add_covariance(path, g.sum(-2))
        elif mx.issubdtype(call.x.dtype, mx.integer):
            self._add(f"slope:{path}", energy.sum())
        else:
            self._add(f"slope:{path}", (energy * (call.x[..., None, :] @ call.x[..., None])[..., 0, 0]).sum())
            if is_expert_stack(module):
                experts = mx.broadcast_to(indices_of(call)[..., None], energy.shape).flatten()
                chosen = experts == mx.arange(len(module.weight))[:, None]
                self._add(f"outputs:{path}", chosen.astype(mx.float32) @ rows_of(square))
            elif module.weight.ndim == 2:
                self._add(f"outputs:{path}", rows_of(square).sum(0)[None])
                self._add_tokens(path, energy)
                # The gradients of an MLP's many neurons are all but uncorrelated.
                if g.shape[-1] <= 2 * call.x.shape[-1]:
                    self.add_covariance(path, g)

    def save(self, file: Path) -> None:
        rows = {f"tokens:{path}": mx.concatenate(parts) for path, parts in self._rows.items()}
        store.save_named(file, self._sums | rows)
        self._sums, self._rows = {}, defaultdict(list)


def _forward(
    model: nn.Module, batches: list[mx.array], folder: Path, tick: Callable[[], None]
) -> tuple[dict[str, list[Call]], list[mx.array]]:
    """Save each block's inputs. Returns its calls, with hollow hidden states, and the last outputs."""
    blocks, kept = blocks_of(model), {}
    walk.materialize_ends(model)
    with Lockstep(walk.forward_passes(model, batches), walk.block_sites(model)) as run:
        for path, calls in run:
            store.save_list(store.file_of(folder, f"inputs-{path}"), [call.x for call in calls])
            kept[path] = [call.copy(mx.zeros(call.x.shape)) for call in calls]
            with batch_kernels():
                walk.materialize(blocks[path])
                for call, copied in zip(calls, kept[path], strict=True):
                    call.output = call.run()
                    mx.eval(arrays := walk.arrays_in(call.output))
                    copied.output = walk.with_arrays(
                        call.output, (mx.zeros(a.shape, a.dtype) for a in arrays)
                    )
            walk.release(blocks[path])
            tick()
    return kept, [walk.hidden(call.output) for call in calls]


def _outside(end: int, model: nn.Module, batch: mx.array, kept: dict[str, Call], last: mx.array) -> mx.array:
    """The code around the blocks. End 0 is the first one's input; 1, the logits if the last gave `last`."""
    inputs, final = [], next(reversed(kept))

    def answer(path: str, call: Call) -> Any:
        inputs.append(call.x)
        output = kept[path].output
        return (
            walk.with_arrays(output, iter([last, *walk.arrays_in(output)[1:]])) if path == final else output
        )

    with intercepted(walk.block_sites(model), answer):
        logits = walk.forward_passes(model, [batch])[0]()
    return logits if end else inputs[0]


def _rerun(call: Call, x: mx.array) -> mx.array:
    return walk.hidden(call.copy(x).run())


def _backward(
    source: Source,
    schedule: Schedule,
    windows: mx.array,
    folder: Path,
    covariances: bool,
    tick: Callable[[], None],
) -> None:
    model, fresh = source.load(), source.load()
    walk.widen(model)
    walk.widen(fresh)
    batches, recorder = walk.batches_of(windows, _BATCH_TOKENS), _Recorder(model, windows.size, covariances)
    kept, last = _forward(model, batches, folder, tick)
    by_batch = [{path: calls[i] for path, calls in kept.items()} for i in range(len(batches))]
    ends = {path: module for path, module in recorder.modules.items() if schedule.block_of(path) is None}
    model.train()  # recurrent layers then use operations that have gradients
    gradients, signs = [], None
    with batch_kernels():
        for batch, calls, h in zip(batches, by_batch, last, strict=True):
            logits = partial(_outside, 1, model, batch, calls)
            p, _ = probabilities(logits(h))
            if signs is None:
                signs = mx.array(np.random.default_rng(0).integers(0, 2, p.shape[1:], np.int8) * 2 - 1)
            noise = mx.sqrt(p) * signs
            sites = [walk.module_site(*item) for item in ends.items()]
            gradients.append(recorder.vjp(logits, h, noise - p * noise.sum(-1, keepdims=True), sites))
    recorder.save(store.file_of(folder, HEAD))

    blocks, reloaded, order = blocks_of(model), blocks_of(fresh), schedule.blocks[::-1]
    saved = next(
        (i for i in reversed(range(len(order))) if store.file_of(folder, f"gradients-{i}").exists()), -1
    )
    if saved >= 0:
        gradients = store.load_list(store.file_of(folder, f"gradients-{saved}"))
    for index, path in enumerate(order):
        inputs = store.file_of(folder, f"inputs-{path}")
        if index > saved:
            blocks[path].update(reloaded[path].parameters())
            walk.release(reloaded[path])
            with batch_kernels():
                walk.materialize(blocks[path])
                for i, (call, x) in enumerate(zip(kept[path], store.load_list(inputs), strict=True)):
                    recorder.add_covariance(path, gradients[i])
                    g = recorder.vjp(partial(_rerun, call), x, gradients[i], recorder.sites_in(path))
                    gradients[i] = g * mx.sqrt(muted(rows_of(g), _STEEPEST)).reshape(*g.shape[:-1], 1)
            walk.release(blocks[path])
            recorder.save(store.file_of(folder, path))
            store.save_list(store.file_of(folder, f"gradients-{index}"), gradients)
            store.file_of(folder, f"gradients-{index - 1}").unlink(missing_ok=True)
        inputs.unlink()
        tick()
        tick()

    for batch, calls, h, g in zip(batches, by_batch, last, gradients, strict=True):
        sites = [Site(*item) for item in ends.items()]
        recorder.vjp(partial(_outside, 0, model, batch, calls), h, g, sites)
    recorder.save(store.file_of(folder, LOOKUPS))


def measure_sensitivities(
    source: Source, schedule: Schedule, windows: mx.array, folder: Path, covariances: bool, progress: Progress
) -> None:
    """Save the source's `Sensitivities` on `windows` in `folder`. After a kill, the backward pass goes on."""
    if store.file_of(folder, LOOKUPS).exists():
        return
    folder.mkdir(exist_ok=True)
    done = count(1)
    try:
        _backward(
            source,
            schedule,
            windows,
            folder,
            covariances,
            lambda: progress("Gradients", next(done), 3 * len(schedule.blocks)),
        )
    except (ValueError, RuntimeError) as error:
        raise SourceError(
            f"MLX cannot take gradients through {source.location.name} ({summary(error, 150)}). "
            "Use a recipe, with --method calibrated."
        ) from error

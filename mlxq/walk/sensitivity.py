"""What an error in a module's output costs, summed up from the gradients that reach it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import mlx.core as mx

from mlxq.source.survey import is_expert_stack
from mlxq.walk import store
from mlxq.walk.hooks import Call, Site, intercepted
from mlxq.walk.schedule import Schedule
from mlxq.walk.statistics import outlier_token_weights, squared_norms
from mlxq.walk.weights import Weights, rows_of

HEAD, LOOKUPS = "head", "lookups"
"""The files of the modules after the blocks and before them. Each block has a file under its path."""

_WIDEST_COVARIANCE = 8192

_SAMPLING_DAMPING = 5.0
"""A covariance of N outputs from T tokens is partly noise, so its diagonal grows by this times N / T."""


@dataclass(frozen=True)
class Sensitivity:
    """Gradient statistics at one module's output. All but `tokens` are means over the tokens."""

    slope: mx.array
    """Twice the KL of independent noise of variance 1 on every weight."""
    outputs: mx.array | None = None
    """[E, N]: g² at each output."""
    tokens: mx.array | None = None
    """[T]: |g|² of each token. A stack of experts has its MoE layer's."""
    covariance: mx.array | None = None
    """[N, N]: g gᵀ, damped, when asked for. The last stack of a MoE layer has the layer's."""


def load_sensitivities(folder: Path, name: str) -> dict[str, Sensitivity]:
    fields: dict[str, dict[str, mx.array]] = defaultdict(dict)
    for key, array in store.load_named(store.file_of(folder, name)).items():
        path, _, field = key.rpartition(".")
        fields[path][field] = array
    return {path: Sensitivity(**found) for path, found in fields.items() if "slope" in found}


class Recorder:
    """Catches the gradients at the outputs of modules, and sums them up under `path.field`."""

    def __init__(self, weights: Weights, schedule: Schedule, tokens: int, covariances: bool) -> None:
        self._weights, self._schedule = weights, schedule
        self._tokens, self._covariances = tokens, covariances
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
            rows = rows_of(g) * mx.sqrt(outlier_token_weights(rows_of(g)))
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

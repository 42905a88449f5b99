"""The training loop: steps, held-out checks that keep the best state, and saves for a later run."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from mlxq.device.gradients import with_gradients
from mlxq.device.kernels import cpu_kernels
from mlxq.methods.distilled.labels import Labels
from mlxq.methods.distilled.optimizer import Optimizer
from mlxq.methods.distilled.student import Student, Tensors
from mlxq.methods.distilled.text import TrainingText
from mlxq.progress import Progress
from mlxq.walk import store
from mlxq.walk.ranks import Ranks

CHECKS = 8
SAVE_SECONDS = 300

_WARM_UP = 0.03
"""The share of the steps in which the rates rise. They then fall in a line to zero."""

_DIVERGED = 2.0
"""Training ends if the held-out KL grows to this many times that of the start."""


@dataclass(frozen=True)
class Outcome:
    checks: list[tuple[int, float]]
    """The tokens trained on and the held-out KL at each check, from the start on."""
    diverged: bool

    @property
    def best(self) -> tuple[int, float]:
        return min(self.checks, key=lambda check: check[1])


def rate_share(step: int, steps: int) -> float:
    return min(1.0, (step + 1) / (_WARM_UP * steps)) * (1 - step / steps)


@dataclass
class Trainer:
    """`text` and `labels` are this rank's share of each step. The first rank's `folder` holds the state."""

    student: Student
    optimizer: Optimizer
    text: TrainingText
    labels: Labels
    ranks: Ranks
    folder: Path

    def _mean(self, total: float, tokens: int) -> float:
        return float(mx.divide(*self.ranks.sum(mx.array([total, tokens], mx.float32))))

    def _check(self) -> float:
        """The held-out KL of the tensors as they would be stored."""
        state = self.optimizer.state
        self.student.update(self.optimizer.stored())
        batches = self.text.held_out_batches
        total = sum(self.student.kl(self.text.batch(rows), self.labels.targets(rows)) for rows in batches)
        self.optimizer.restore(state)
        return self._mean(total, self.text.windows[: self.text.held_out].size)

    def _step(self, step: int) -> float:
        tokens = self.text.batch(rows := self.text.step_rows(step))
        self.optimizer.set_rate(rate_share(step, self.text.steps), step)
        trained, learn = self.optimizer.trained.weights, self.optimizer.learn
        total = self.student.backpropagate(tokens, self.labels.targets(rows), trained, learn)
        return self._mean(total, tokens.size)

    def _save(self, name: str, arrays: Tensors) -> None:
        if not self.ranks.rank:
            store.save_named(store.file_of(self.folder, name), arrays)

    def _resume(self) -> tuple[int, list[tuple[int, float]]]:
        """The tokens trained on and the checks of an earlier run, whose state the optimizer then has."""
        file = store.file_of(self.folder, "state")
        saved: Tensors = mx.load(str(file)) if file.exists() and not self.ranks.rank else {}  # type: ignore[assignment]

        def first(*names: str) -> Tensors:
            mx.eval(found := {name: saved.pop(name) for name in names if name in saved})
            return self.ranks.exchange(found)[0]

        if not (place := first("tokens", "checks")):
            return 0, []
        for name in list(self.optimizer.state):
            self.optimizer.restore(first(name))
        return int(place["tokens"]), [(int(at), float(kl)) for at, kl in place["checks"]]

    def train(self, progress: Progress) -> Outcome:
        """Train, and leave the best state's tensors in the file `best`, unless that state is the start."""
        (tokens, checks), steps, saved = self._resume(), self.text.steps, time.monotonic()
        step = tokens // (step_tokens := self.text.tokens // steps * self.ranks.size)
        due = {math.ceil(steps * i / CHECKS) for i in range(1, CHECKS + 1)}
        with cpu_kernels(), with_gradients():
            checks = checks or [(0, self._check())]
            while step < steps:
                progress(f"Distilling, held-out KL {checks[-1][1]:.4f}", step, steps)
                if not math.isfinite(self._step(step)):
                    return Outcome(checks, diverged=True)
                if (step := step + 1) in due:
                    if not (kl := self._check()) <= _DIVERGED * checks[0][1]:
                        return Outcome(checks, diverged=True)
                    if kl < min(earlier for _, earlier in checks):
                        self._save("best", self.optimizer.stored())
                    checks.append((step * step_tokens, kl))
                if step in due or time.monotonic() > saved + SAVE_SECONDS:
                    self._save(
                        "state",
                        self.optimizer.state
                        | {"tokens": mx.array(step * step_tokens), "checks": mx.array(checks)},
                    )
                    saved = time.monotonic()
        progress(f"Distilling, held-out KL {checks[-1][1]:.4f}", steps, steps)
        return Outcome(checks, diverged=False)

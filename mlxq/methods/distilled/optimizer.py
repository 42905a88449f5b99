"""RMSprop on scales, biases, norms and routers. Each moves by a share of its own size, so one rate suits all.

Adam's momentum gives no lower KL, and takes half as much memory again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import mlx.core as mx

from mlxq.methods.distilled.student import Student, Tensors
from mlxq.walk.ranks import Ranks

_DECAY = 0.99
RATES = {"scales": 0.015, "biases": 0.001, "norms": 0.003, "routers": 0.003}
"""The largest steps. Of scales: as a share of the scale, over the largest code. Of biases: as a share of the
scale. Of norms: as a share of each weight. Of routers: as a share of their root mean square."""


@dataclass(frozen=True)
class Trainable:
    """The names of the modules, norms and routers that are trained."""

    modules: Sequence[str]
    """Paths of quantized modules. Their scales and biases move."""
    norms: Sequence[str] = ()
    routers: Sequence[str] = ()
    """Like `norms`, names of unquantized tensors."""

    @property
    def weights(self) -> set[str]:
        """The parameters of the floating-point model whose gradients are needed."""
        return {*(f"{path}.weight" for path in self.modules), *self.norms, *self.routers}

    @property
    def tensors(self) -> list[str]:
        """The checkpoint's tensors that change."""
        grids = [f"{path}.{part}" for path in self.modules for part in ("scales", "biases")]
        return [*grids, *self.norms, *self.routers]


@mx.compile
def _rmsprop(gradient: mx.array, square: mx.array, rate: mx.array) -> tuple[mx.array, mx.array]:
    """The step, and the gradient's new mean square."""
    square = _DECAY * square + (1 - _DECAY) * gradient * gradient
    return -rate * gradient * mx.rsqrt(square + 1e-30), square


class Optimizer:
    """Trains `student` in place, on float32 copies of the trained tensors.

    A group's scale and bias are moved as a stretch of its weights and a shift of them. Those two hardly
    interact, whereas a change of the scale alone is mostly a shift.
    """

    def __init__(self, student: Student, trained: Trainable, ranks: Ranks) -> None:
        self._student, self.trained, self._ranks = student, trained, ranks
        self._dtypes = {name: student.tensors[name].dtype for name in trained.tensors}
        student.update({name: student.tensors[name].astype(mx.float32) for name in trained.tensors})
        self._moments = {f"{name}:square": mx.zeros_like(student.tensors[name]) for name in trained.tensors}
        self._rate = mx.zeros(())

    @property
    def state(self) -> Tensors:
        """All that a later run needs to go on from here."""
        return {name: self._student.tensors[name] for name in self._dtypes} | self._moments

    def restore(self, state: Tensors) -> None:
        """Go back to all or some of an earlier `state`."""
        self._student.update({name: array for name, array in state.items() if name in self._dtypes})
        self._moments |= {name: array for name, array in state.items() if name in self._moments}

    def stored(self) -> Tensors:
        """The trained tensors in the checkpoint's dtypes."""
        tensors = self._student.tensors
        stored = {name: tensors[name].astype(dtype) for name, dtype in self._dtypes.items()}
        for path in self.trained.modules:
            if not (
                grid := self._student.grids[path]
            ).symmetric:  # the rounded scale leaves the middle in place
                scales, biases = f"{path}.scales", f"{path}.biases"
                moved = (tensors[scales] - stored[scales]) * (grid.top / 2)
                stored[biases] = (tensors[biases] + moved).astype(self._dtypes[biases])
        return stored

    def set_rate(self, rate: float, step: int) -> None:
        """Use the share `rate` of `RATES` in the step that has `step` others before it."""
        self._rate = mx.array(rate * (1 - _DECAY ** (step + 1)) ** 0.5)

    def _relative_gradients(self, name: str, weight: mx.array, gradient: mx.array) -> Tensors:
        path = name.removesuffix(".weight")
        if not (grid := self._student.grids.get(path)):
            return {name: gradient if name in self.trained.routers else gradient * weight}
        weight, gradient = (mx.unflatten(a, -1, (-1, grid.group_size)) for a in (weight, gradient))
        return {
            f"{path}.scales": (gradient * weight).sum(-1),
            f"{path}.biases": gradient.sum(-1) * self._student.tensors[f"{path}.scales"],
        }

    def _moved(self, name: str, steps: Tensors) -> Tensors:
        tensors, path = self._student.tensors, name.removesuffix(".weight")
        if not (grid := self._student.grids.get(path)):
            value = tensors[name]
            if name in self.trained.routers:
                return {name: value + RATES["routers"] * steps[name] * mx.sqrt((value * value).mean())}
            return {name: value * (1 + RATES["norms"] * steps[name])}
        scales, biases = f"{path}.scales", f"{path}.biases"
        stretch = 1 + RATES["scales"] / grid.top * steps[scales]
        shift = 0 if grid.symmetric else RATES["biases"] * steps[biases] * tensors[scales]
        return {scales: tensors[scales] * stretch, biases: tensors[biases] * stretch + shift}

    def _summed(self, gradients: Tensors) -> Tensors:
        """Sum the gradients over the ranks, in one message."""
        if self._ranks.size == 1 or not gradients:
            return gradients
        total = self._ranks.sum(mx.concatenate([array.flatten() for array in gradients.values()]))
        parts = mx.split(total, list(accumulate(array.size for array in gradients.values()))[:-1])
        return {
            name: part.reshape(gradients[name].shape) for name, part in zip(gradients, parts, strict=True)
        }

    def learn(self, weights: Tensors, gradients: Tensors) -> list[mx.array]:
        """Take a step on the decoded `weights` of one block. Returns the new arrays, not yet computed."""
        relative: Tensors = {}
        for name, weight in weights.items():
            relative |= self._relative_gradients(name, weight, gradients[name])
        steps, moments, moved = {}, {}, Tensors()
        for name, gradient in self._summed(relative).items():
            square = f"{name}:square"
            steps[name], moments[square] = _rmsprop(gradient, self._moments[square], self._rate)
        for name in weights:
            moved |= self._moved(name, steps)
        self._moments |= moments
        self._student.update(moved)
        return [*moments.values(), *moved.values()]

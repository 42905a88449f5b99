"""What a method yields, and the shards and journal that take it."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict, cast

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.grid import Grid
from mlxq.output.report import DistillationReport
from mlxq.output.shards import ShardWriter
from mlxq.packing import Packed, take_packed
from mlxq.routing import Routing
from mlxq.source.checkpoint import Source
from mlxq.source.survey import quantize_modules
from mlxq.source.tensors import Entry, entry_of

MIN_EXPERT_TOKENS = 128
"""An expert that sees fewer is rounded mostly on its prior."""


class RoundingFigures(TypedDict, total=False):
    """The fields of a `ModuleReport` that depend on the rounding."""

    solver: str
    lossless: bool
    error: float
    output_error: float
    gain: float


def four_digits(value: float) -> float:
    return float(f"{value:.4g}")


@dataclass(frozen=True)
class Solved:
    """The codes of one module, and what the report says of them."""

    packed: Packed
    solver: str
    error: float
    """The squared error of the weight over its squared norm."""
    lossless: bool = False
    output_error: float | None = None
    """The error on the calibration inputs, as a share of plain rounding's."""
    gain: float | None = None

    def figures(self) -> RoundingFigures:
        figures = RoundingFigures(solver=self.solver, lossless=self.lossless, error=four_digits(self.error))
        if self.output_error is not None and self.gain is not None:
            figures["output_error"], figures["gain"] = four_digits(self.output_error), four_digits(self.gain)
        return figures


@dataclass
class Result:
    """A piece of work, usually one block, that is kept or lost as a whole."""

    modules: dict[str, Solved] = field(default_factory=dict)
    tensors: dict[str, mx.array] = field(default_factory=dict)
    """Those that are not a module's new codes. They may be lazy, and may replace earlier ones."""
    errors: dict[str, float] = field(default_factory=dict)
    """The new `error` of each module that `tensors` changes."""
    header: dict[str, Any] = field(default_factory=dict)
    """`$` keys of the resolved recipe that only the work could settle."""
    notes: list[str] = field(default_factory=list)
    experts: int = 0
    undersampled: int = 0
    """Those of `experts` that saw fewer than `MIN_EXPERT_TOKENS`."""
    distillation: DistillationReport | None = None
    routing: dict[str, Routing] = field(default_factory=dict)


Results = Generator[Result, None, None]


class Record(TypedDict):
    """What the journal keeps of a `Result`."""

    modules: dict[str, RoundingFigures]
    header: dict[str, Any]
    notes: list[str]
    experts: int
    undersampled: int
    distillation: DistillationReport | None
    routing: dict[str, Routing]


def latest_figures(records: Iterable[Record]) -> dict[str, RoundingFigures]:
    found: dict[str, RoundingFigures] = {}
    for record in records:
        found |= {path: found.get(path, {}) | figures for path, figures in record["modules"].items()}
    return found


def output_entries(source: Source, grids: Mapping[str, Grid]) -> dict[str, Entry]:
    """The tensors of the model that `nn.quantize` makes."""
    model = source.load(shapes_only=True)
    quantize_modules(model, grids)
    entries = {name: entry_of(array) for name, array in tree_flatten(model.parameters())}
    exact = [f"{p}.{part}" for p, grid in grids.items() if grid.integer_zero for part in ("scales", "biases")]
    return entries | {name: Entry("F32", entries[name].shape) for name in exact}


@dataclass(frozen=True)
class Done:
    """The work that is finished, in this run or an earlier one. A method can read it and not change it."""

    grids: Mapping[str, Grid]
    """Of every module that is to be quantized."""
    _shards: ShardWriter

    def __contains__(self, name: object) -> bool:
        return name in self._shards

    @property
    def records(self) -> list[Record]:
        return cast(list[Record], self._shards.steps)

    def tensors(self) -> dict[str, mx.array]:
        """All tensors written so far, as lazy arrays."""
        return self._shards.load()

    def modules(self) -> dict[str, Packed]:
        """The quantized modules written so far, as lazy arrays."""
        tensors = self.tensors()
        return {
            p: take_packed(tensors, p, grid) for p, grid in self.grids.items() if f"{p}.weight" in tensors
        }


def write_result(shards: ShardWriter, result: Result, source: Source) -> None:
    """Write a result, and enter it in the journal if the source is still the one that it was made from."""
    if again := [name for name in result.tensors if name in shards]:
        shards.reopen(again)
    for name in list(result.tensors):
        mx.eval(result.tensors[name])
        shards.write(name, result.tensors.pop(name))
    for path, solved in result.modules.items():
        for name, array in solved.packed.arrays().items():
            shards.write(f"{path}.{name}", array)
    figures = {path: solved.figures() for path, solved in result.modules.items()}
    figures |= {path: RoundingFigures(error=four_digits(error)) for path, error in result.errors.items()}
    source.require_unchanged()
    shards.commit(
        Record(
            modules=figures,
            header=result.header,
            notes=result.notes,
            experts=result.experts,
            undersampled=result.undersampled,
            distillation=result.distillation,
            routing=result.routing,
        )
    )

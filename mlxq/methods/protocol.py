"""What a method is given, and what it must do."""

import importlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from mlxq.arguments import Files, as_list
from mlxq.corpus.calibration import default_tokens
from mlxq.errors import MlxqError
from mlxq.layout import Layout
from mlxq.output.results import Done, Results
from mlxq.progress import Progress, notice
from mlxq.recipe import Plan, Recipe
from mlxq.source.checkpoint import Source
from mlxq.source.survey import read_layout
from mlxq.walk.budget import Resources
from mlxq.walk.cluster import Cluster
from mlxq.walk.costs import Phase
from mlxq.walk.language import walkable_source
from mlxq.walk.schedule import Schedule, schedule
from mlxq.wording import argument


@dataclass(frozen=True)
class Request:
    """What the user asked for. A search or a ladder makes several plans from one."""

    source: Source
    recipe: Recipe | None
    method: type["Method"]
    calibration: Files = ()
    calibration_tokens: int | None = None
    distil_tokens: int | None = None
    train_routers: bool = False
    max_memory: int | None = None
    """Bytes, or None for what the machine has."""
    cluster: Cluster = field(default_factory=Cluster)

    def __post_init__(self) -> None:
        for name in ("calibration_tokens", "distil_tokens"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise MlxqError(f"{argument(name)} is {count}. Give a positive number.")
        for name in ("train_routers", "distil_tokens"):
            if getattr(self, name) and not self.method.trains:
                notice(
                    f"{argument(name)} counts only with {argument('method', 'distilled')}, so it is not used."
                )

    @cached_property
    def layout(self) -> Layout:
        return read_layout(self.source)

    @cached_property
    def schedule(self) -> Schedule:
        return schedule(walkable_source(self.source))

    @property
    def recorded_calibration(self) -> dict[str, Any]:
        """The recipe's `$calibration`."""
        return dict(self.recipe.calibration) if self.recipe else {}

    @property
    def default_tokens(self) -> int:
        """How many tokens to calibrate on."""
        return default_tokens(self.layout, self.source.config)

    def likely_tokens(self, default: int) -> int:
        """How many tokens calibration will take, without reading the text."""
        return self.calibration_tokens or self.recorded_calibration.get("tokens", default)

    @property
    def writes_own_text(self) -> bool:
        given = as_list(self.calibration)
        return "self" in given if given else self.recorded_calibration.get("text") == "self"


@dataclass(frozen=True)
class Method:
    """A way to choose codes, for one plan. These defaults leave every module to plain rounding.

    Making one reads nothing. Only `run` may read weights.
    """

    request: Request
    plan: Plan

    calibrates: ClassVar[bool] = False
    """Whether its errors are those of calibrated rounding, which a search has to price."""
    trains: ClassVar[bool] = False
    """Whether it trains scales and biases, which moves zeros off the integers that GPTQ stores."""

    @classmethod
    def name(cls) -> str:
        return cls.__module__.split(".")[2]

    @property
    def modules(self) -> set[str]:
        """The paths of the modules that `run` rounds, unless they lie on their grid already."""
        return set()

    @property
    def fallbacks(self) -> dict[str, str]:
        """By path, why a module that the method is meant for gets plain rounding."""
        return {}

    @property
    def header(self) -> dict[str, Any]:
        """Its `$` keys of the resolved recipe that are known before the work."""
        return {}

    def fingerprint(self) -> list[Any] | None:
        """JSON of whatever decides its bytes, beside the source, the plan and `header`."""
        return None

    def costs(self, exact: bool) -> list[Phase]:
        """What each phase of `run` takes. Unless `exact`, no text may be read."""
        return []

    def lighter(self) -> str:
        """What to try if memory is short, to end a sentence that advises more of it."""
        return ""

    def run(self, done: Done, resources: Resources, progress: Progress) -> Results:
        """Yield the `modules` that are not `done`, block by block. Each is on disk when this resumes."""
        yield from ()


def method_named(name: str) -> type[Method]:
    return importlib.import_module(f"mlxq.methods.{name}").METHOD

"""The order in which a model calls its parts, and which modules a walk can see the inputs of."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.checkpoint.architecture import summary
from mlxq.checkpoint.survey import is_expert_stack, quantizable
from mlxq.errors import MlxqError
from mlxq.walk.budget import batch_tokens
from mlxq.walk.hooks import Call, Site, intercepted, product_site
from mlxq.walk.subject import Subject
from mlxq.wording import argument


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def expert_banks(model: nn.Module) -> dict[str, nn.Module]:
    """The modules, such as SwitchGLU, that are made of expert stacks and called with rows and indices."""

    def is_bank(module: nn.Module) -> bool:
        parts = [part for part in module.values() if isinstance(part, nn.Module) and "weight" in part]
        return bool(parts) and all(map(is_expert_stack, parts))

    return {path: module for path, module in model.named_modules() if is_bank(module)}


@dataclass(frozen=True)
class Schedule:
    subject: Subject
    order: tuple[str, ...]
    """Every call of a block or of a quantizable module. An embedding counts as a head."""
    blocks: tuple[str, ...]
    """The calls of blocks alone."""
    owners: dict[str, str | None]
    """The block of each quantizable module."""
    leaders: dict[str, str]
    """For each module whose inputs a walk can see: the first in its block to be given the same input."""
    excluded: dict[str, str]
    """For each of the others: why not."""
    banks: dict[str, int]
    """For each bank of unquantized experts: how many experts a token goes to."""
    batch_tokens: int

    def teams(self, paths: Iterable[str]) -> dict[str, list[str]]:
        """Those of `paths` that share one input, under the first of them to be called."""
        wanted, teams = set(paths) & self.leaders.keys(), defaultdict(list)
        for path in self.order:
            if path in wanted:
                teams[self.leaders[path]].append(path)
        return {team[0]: team for team in teams.values()}

    def stacks(self, bank: str) -> list[str]:
        return [path for path in self.order if parent(path) == bank]


def unwalkable(subject: Subject, reason: str) -> MlxqError:
    return MlxqError(
        f"{subject.name} cannot be walked block by block: {reason}. Use {argument('method', 'rtn')}."
    )


def out_of_step(subject: Subject, stage: str) -> MlxqError:
    return unwalkable(subject, f"the calls at {stage} depend on the input")


def schedule(subject: Subject) -> Schedule:
    """Run the model lazily on its probe, which takes seconds and reads no weights."""
    model = (subject.outline or subject.load)()
    named, modules, all_banks = dict(model.named_modules()), quantizable(model), expert_banks(model)
    owners = {p: next((b for b in subject.blocks if p.startswith(f"{b}.")), None) for p in modules}
    order: list[str] = []
    inputs: dict[str, mx.array] = {}
    banks: dict[str, int] = {}

    def note(path: str, call: Call) -> Any:
        if path not in all_banks:
            order.append(path)
            inputs[path] = call.x
        elif len(call.args) + len(call.kwargs) == 2 and any(owners[p] for p in modules if parent(p) == path):
            banks[path] = call.indices.shape[-1]
        return call.run()

    sites = [Site(path, named[path]) for path in [*subject.blocks, *all_banks]]
    try:
        with intercepted(sites + [product_site(*item) for item in modules.items()], note):
            subject.forward(model, subject.probe)
    except Exception as error:
        raise unwalkable(subject, summary(error)) from error

    calls, excluded, leaders = Counter(order), {}, {}
    firsts: dict[tuple[str | None, int], str] = {}
    for path in dict.fromkeys([*(path for path in order if path in modules), *modules]):
        weight, routed = modules[path].weight, parent(path) in banks
        if not calls[path]:
            lookup = hasattr(modules[path], "as_linear")
            excluded[path] = "a lookup table has no inputs" if lookup else "a forward pass never calls it"
        elif weight.ndim != 2 and not routed:
            excluded[path] = "it is a stack of matrices, one a head, as in MLA"
        elif calls[path] > 1 or not (routed or _takes_rows(inputs[path], weight, subject.probe_rows)):
            excluded[path] = "it is not called once with a row for each token"
        else:
            leaders[path] = firsts.setdefault((owners[path], id(inputs[path])), path)
    widest = max(
        (max(m.weight.shape[-2:]) * banks.get(parent(p), 1) for p, m in modules.items() if owners[p]),
        default=1,
    )
    blocks = tuple(path for path in order if path in subject.blocks)
    return Schedule(subject, tuple(order), blocks, owners, leaders, excluded, banks, batch_tokens(widest))


def _takes_rows(x: mx.array, weight: mx.array, rows: int | None) -> bool:
    return x.shape[-1] == weight.shape[1] and rows in (None, x.size // x.shape[-1])

"""The order in which a model calls its parts, and which modules a walk can see the inputs of."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.errors import MlxqError
from mlxq.source.survey import is_expert_stack, quantizable
from mlxq.walk.budget import batch_tokens
from mlxq.walk.hooks import Call, Site, intercepted, product_site
from mlxq.walk.walkable import Walkable
from mlxq.wording import argument, summary


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def moe_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules, such as SwitchGLU, that are made of expert stacks and called with rows and indices."""

    def is_moe_layer(module: nn.Module) -> bool:
        parts = [part for part in module.values() if isinstance(part, nn.Module) and "weight" in part]
        return bool(parts) and all(map(is_expert_stack, parts))

    return {path: module for path, module in model.named_modules() if is_moe_layer(module)}


@dataclass(frozen=True)
class Schedule:
    walkable: Walkable
    order: tuple[str, ...]
    """Every call of a block or of a quantizable module. An embedding counts as a head."""
    blocks: tuple[str, ...]
    """The calls of blocks alone."""
    owners: dict[str, str | None]
    """The block of each quantizable module."""
    first_with_input: dict[str, str]
    """For each module whose inputs a walk can see: the first in its block to be given the same input."""
    excluded: dict[str, str]
    """For each of the others: why not."""
    moe_top_k: dict[str, int]
    """For each MoE layer of unquantized experts: how many experts a token goes to."""
    batch_tokens: int

    def input_groups(self, paths: Iterable[str]) -> dict[str, list[str]]:
        """Those of `paths` that share one input, under the first of them to be called."""
        wanted, input_groups = set(paths) & self.first_with_input.keys(), defaultdict(list)
        for path in self.order:
            if path in wanted:
                input_groups[self.first_with_input[path]].append(path)
        return {paths[0]: paths for paths in input_groups.values()}

    def stacks(self, moe: str) -> list[str]:
        return [path for path in self.order if parent(path) == moe]


def unwalkable(walkable: Walkable, reason: str) -> MlxqError:
    return MlxqError(
        f"{walkable.name} cannot be walked block by block: {reason}. Use {argument('method', 'rtn')}."
    )


def input_dependent_calls(walkable: Walkable, stage: str) -> MlxqError:
    return unwalkable(walkable, f"the calls at {stage} depend on the input")


def schedule(walkable: Walkable) -> Schedule:
    """Run the model lazily on its probe, which takes seconds and reads no weights."""
    model = (walkable.outline or walkable.load)()
    named, modules, all_moe = dict(model.named_modules()), quantizable(model), moe_layers(model)
    owners = {p: next((b for b in walkable.blocks if p.startswith(f"{b}.")), None) for p in modules}
    order: list[str] = []
    inputs: dict[str, mx.array] = {}
    moe_top_k: dict[str, int] = {}

    def note(path: str, call: Call) -> Any:
        if path not in all_moe:
            order.append(path)
            inputs[path] = call.x
        elif len(call.args) + len(call.kwargs) == 2 and any(owners[p] for p in modules if parent(p) == path):
            moe_top_k[path] = call.indices.shape[-1]
        return call.run()

    sites = [Site(path, named[path]) for path in [*walkable.blocks, *all_moe]]
    try:
        with intercepted(sites + [product_site(*item) for item in modules.items()], note):
            walkable.forward(model, walkable.probe)
    except Exception as error:
        raise unwalkable(walkable, summary(error)) from error

    calls, excluded, first_with_input = Counter(order), {}, {}
    firsts: dict[tuple[str | None, int], str] = {}
    for path in dict.fromkeys([*(path for path in order if path in modules), *modules]):
        weight, routed = modules[path].weight, parent(path) in moe_top_k
        if not calls[path]:
            lookup = hasattr(modules[path], "as_linear")
            excluded[path] = "a lookup table has no inputs" if lookup else "a forward pass never calls it"
        elif weight.ndim != 2 and not routed:
            excluded[path] = "it is a stack of matrices, one a head, as in MLA"
        elif calls[path] > 1 or not (routed or _takes_rows(inputs[path], weight, walkable.probe_rows)):
            excluded[path] = "it is not called once with a row for each token"
        else:
            first_with_input[path] = firsts.setdefault((owners[path], id(inputs[path])), path)
    widest = max(
        (max(m.weight.shape[-2:]) * moe_top_k.get(parent(p), 1) for p, m in modules.items() if owners[p]),
        default=1,
    )
    blocks = tuple(path for path in order if path in walkable.blocks)
    return Schedule(
        walkable, tuple(order), blocks, owners, first_with_input, excluded, moe_top_k, batch_tokens(widest)
    )


def _takes_rows(x: mx.array, weight: mx.array, rows: int | None) -> bool:
    return x.shape[-1] == weight.shape[1] and rows in (None, x.size // x.shape[-1])

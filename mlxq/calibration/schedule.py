"""Which modules calibration can solve, and in which company."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from mlxq.calibration.walk import Trace, expert_banks, trace
from mlxq.checkpoint.architecture import blocks_of, summary
from mlxq.checkpoint.source import Source
from mlxq.checkpoint.survey import is_expert_stack, quantizable
from mlxq.errors import MlxqError


@dataclass(frozen=True)
class Schedule:
    trace: Trace
    blocks: tuple[str, ...]
    """In the order of their calls."""
    excluded: dict[str, str]
    """Why calibration cannot see the inputs of a module."""

    def teams(self, paths: Iterable[str]) -> dict[str, list[str]]:
        """Modules that share one input, under the first of them to be called."""
        wanted, teams = set(paths), defaultdict(list)
        for path in self.trace.order:
            if path in wanted:
                teams[self.trace.leaders[path]].append(path)
        return {team[0]: team for team in teams.values()}

    def block_of(self, path: str) -> str | None:
        return next((block for block in self.blocks if path.startswith(f"{block}.")), None)


def schedule(source: Source) -> Schedule:
    """Trace the model, in seconds and with no weights, or refuse one that cannot be walked."""
    model = source.load(shapes_only=True)
    blocks = blocks_of(model)

    def refusal(reason: str) -> MlxqError:
        return MlxqError(
            f"{source.location.name} cannot be walked block by block: {reason}. Use --method rtn."
        )

    if not blocks:
        raise refusal("it has no list of layers")
    try:
        seen = trace(model)
    except Exception as error:
        raise refusal(summary(error)) from error
    for path in blocks:
        if seen.calls[path] != 1:
            raise refusal(f"a forward pass calls {path} {seen.calls[path]} times, not once")
    order = tuple(path for path in seen.order if path in blocks)
    inside = tuple(f"{path}." for path in blocks)
    banks, excluded = expert_banks(model), {}
    for path, module in quantizable(model).items():
        if not seen.calls[path]:
            lookup = hasattr(module, "as_linear")
            excluded[path] = "a lookup table has no inputs" if lookup else "a forward pass never calls it"
        elif module.weight.ndim != 2 and not (is_expert_stack(module) and path.rpartition(".")[0] in banks):
            excluded[path] = "it is a stack of matrices, one a head, as in MLA"
        elif seen.calls[path] > 1 or path not in seen.leaders:
            excluded[path] = "it is not called once with a row for each token"
        elif not path.startswith(inside) and seen.order.index(path) < seen.order.index(order[-1]):
            excluded[path] = "it runs outside the blocks, before the last one"
    return Schedule(seen, order, excluded)

"""Any `mlx.nn.Module`, quantized in memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.api.arguments import choose_method
from mlxq.arguments import RecipeLike
from mlxq.device.kernels import cpu_kernels
from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.methods.blockwise import calibrate
from mlxq.methods.data_free import solve_data_free
from mlxq.methods.lossless import prove_lossless_weights, read_weight
from mlxq.output.report import ModuleReport
from mlxq.output.results import Solved
from mlxq.pipeline.guards import long_run
from mlxq.progress import Progress, notice, silent
from mlxq.recipe import make_plan, name_paths, read_recipe
from mlxq.solvers.calibrated import MOST_BITS
from mlxq.source.survey import layout_of, obstacles_of, quantizable, quantize_modules
from mlxq.walk.budget import Budget, Resources, parse_memory
from mlxq.walk.hooks import arrays_in
from mlxq.walk.modules import repeated_blocks, schedule_called, shared_copy
from mlxq.walk.walkable import Batch, Walkable
from mlxq.wording import Summarized, argument, summary

ForwardFunction = Callable[[Any, Any], Any]

_BROKEN = 0.25
"""A share of the output's energy that rounding to 8 bits never costs."""


def _output(module: nn.Module, forward: ForwardFunction, batch: Any, grids: Mapping[str, Grid]) -> mx.array:
    """All floats that a copy returns, with `grids` plainly rounded."""
    model = shared_copy(module)
    model.set_dtype(mx.float32)
    quantize_modules(model, grids)
    with cpu_kernels():
        floats = [
            a.flatten() for a in arrays_in(forward(model, batch)) if mx.issubdtype(a.dtype, mx.floating)
        ]
        mx.eval(joined := mx.concatenate([mx.zeros(1), *floats]))
    return mx.nan_to_num(joined, posinf=0, neginf=0)


def _obstacles(module: nn.Module, forward: ForwardFunction, batch: Any) -> dict[str, str]:
    """The modules whose weight the model's code reads directly, as in `x.astype(self.proj.weight.dtype)`."""
    output = partial(_output, module, forward, batch)
    try:
        truth = output({})
    except Exception as error:
        raise MlxqError(
            f"The module fails on the first batch: {summary(error)}. "
            f"Give {argument('forward')}, a function of the module and one batch that runs it."
        ) from error

    def failure(grids: Mapping[str, Grid]) -> str | None:
        try:
            error = mx.square(output(grids) - truth).sum()
        except Exception as fault:
            return f"the forward pass fails once it is quantized ({summary(fault, 120)})"
        return "even 8 bits ruin the output" if error > _BROKEN * mx.square(truth).sum() else None

    return obstacles_of(module, failure)


def _is_empty(batch: Any) -> bool:
    arrays = arrays_in(batch)
    return bool(arrays) and not arrays[0].size


def _check(module: nn.Module, batches: list[Any], method: str) -> None:
    if not isinstance(module, nn.Module):
        raise MlxqError(f"{argument('module')} is a {type(module).__name__}. Give an mlx.nn.Module.")
    if hasattr(module, "to_quantized"):
        raise MlxqError("A single layer cannot be replaced in place. Wrap it, as in nn.Sequential(layer).")
    if not quantizable(module):
        raise MlxqError("The module has no layer left to quantize. Give it with floating-point weights.")
    if not batches and method != "rtn":
        raise MlxqError(
            f"There are no batches with rows to calibrate on. Give some, or {argument('method', 'rtn')}."
        )
    for number, batch in enumerate(batches, 1):
        if any(mx.issubdtype(a.dtype, mx.floating) and mx.isnan(a).any() for a in arrays_in(batch)):
            raise MlxqError(f"Batch {number} holds NaN. Fix it, or leave it out.")


def _uncalibrated(grids: Mapping[str, Grid], excluded: Mapping[str, str]) -> set[str]:
    """Those of `grids` that get plain rounding, with a notice where calibration would have helped."""
    reasons = {p: excluded[p] for p, grid in grids.items() if p in excluded and grid.bits <= MOST_BITS}
    reasons |= {p: f"{g.mode} is a floating-point mode" for p, g in grids.items() if g.mode != "affine"}
    for reason in dict.fromkeys(reasons.values()):
        named = name_paths([path for path in reasons if reasons[path] == reason], list(grids))
        notice(f"Plain rounding, since {reason}: {named}.")
    return reasons.keys() | {path for path, grid in grids.items() if grid.bits > MOST_BITS}


@long_run()
def quantize_module(
    module: nn.Module,
    recipe: RecipeLike,
    batches: Iterable[Any] = (),
    *,
    forward: ForwardFunction | None = None,
    method: str | None = None,
    max_memory: int | str | None = None,
    progress: Progress = silent,
) -> dict[str, ModuleReport]:
    """Quantize any `mlx.nn.Module` in place by a recipe, and return each quantized layer's report by path.

    Calibration runs `forward(module, batch)`, by default `module(batch)`, on copies of the module in
    evaluation mode. A batch is whatever that takes. `method` is `calibrated` or `rtn`, which needs no
    batches. If this raises, the module is as it was.

        encoder = nn.TransformerEncoder(4, 256, 4)
        mlxq.quantize_module(encoder, {"*": 3}, batches, forward=lambda model, x: model(x, mask=None))
    """
    rules, limit = read_recipe(recipe), parse_memory(max_memory)
    method, run = choose_method(method, rules), forward or (lambda model, batch: model(batch))
    inputs = [batches] if isinstance(batches, mx.array | Mapping) else list(batches)
    inputs = [batch for batch in inputs if not _is_empty(batch)]
    _check(module, inputs, method)
    if method not in ("rtn", "calibrated", "auto"):
        notice(f"The {method} method needs a language model's logits, so the calibrated one is used.")
    blocks = repeated_blocks(module)
    layout = layout_of(module, blocks, _obstacles(module, run, inputs[0]) if inputs else {}, {})
    plan = prove_lossless_weights(
        lambda: dict(tree_flatten(module.parameters())), make_plan(rules, layout), progress
    )
    for note in plan.notes:
        notice(note)

    plain = set(grids := plan.grids)
    if method != "rtn":
        walkable = Walkable(type(module).__name__, partial(shared_copy, module), list(blocks), run, inputs[0])
        schedule = schedule_called(walkable)
        plain = _uncalibrated(grids, schedule.excluded)
    layers, solved = quantizable(module), dict[str, Solved]()
    for path, grid in grids.items():
        weight = read_weight(f"{path}.weight", layers[path].weight)
        if found := solve_data_free(path, weight, grid, calibrated=path not in plain):
            solved[path] = found
    if len(solved) < len(grids):
        done = {path: found.packed for path, found in solved.items()}
        resources = Resources(Budget(limit) if limit else Budget.default())
        for step in calibrate(schedule, list(map(Batch, inputs)), grids, done, resources, progress):
            solved |= step.modules
            for fallback in step.notes:
                notice(fallback)

    quantize_modules(module, grids)
    layers, report = dict(module.named_modules()), {}
    for row in (row for row in plan.rows if row.grid):
        packed = solved[path := row.module.path].packed
        layers[path].update(packed.arrays())
        facts = {"shape": list(row.module.shape), "role": row.module.role, "bytes": row.nbytes}
        report[path] = packed.grid.entry() | facts | solved[path].figures()
    solvers = ", ".join(
        f"{n} {solver}" for solver, n in Counter(m["solver"] for m in report.values()).items()
    )
    return Summarized(
        report, f"{len(report)} modules quantized ({solvers}), {plan.bits_per_weight:.3f} bits a weight"
    )

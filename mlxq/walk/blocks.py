"""The loop over blocks. Every batch pauses before each block, and one block at a time is in memory."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx

from mlxq.device import stand_ins
from mlxq.device.kernels import cpu_kernels
from mlxq.disk import scratch_folder
from mlxq.walk import experts, store
from mlxq.walk.block_inputs import BatchState, BlockInputs
from mlxq.walk.budget import Resources
from mlxq.walk.hooks import (
    Call,
    Forward,
    Precision,
    arrays_in,
    hidden,
    intercepted,
    map_arrays,
    pause,
    product_site,
)
from mlxq.walk.schedule import Schedule, input_dependent_calls, moe_layers, parent
from mlxq.walk.walkable import Batch, Linears
from mlxq.walk.weights import Weights


class Walk:
    """Iterate within `with` to get the path of each stage, with its weights in memory. When the loop goes
    on, every batch goes through that stage.

    The stages are the blocks, and the `wanted` linears outside them. With `compare`, the batches
    also go through the quantized model, whose weights are in `weights.rounded`. The ranks share the batches
    that are not held out. With `stock`, the model computes in its stored types, on MLX's own kernels.
    """

    def __init__(
        self,
        schedule: Schedule,
        batches: Sequence[Batch],
        resources: Resources,
        wanted: Iterable[str] = (),
        compare: bool = False,
        stock: bool = False,
    ) -> None:
        self.schedule, self.resources, self.walkable = schedule, resources, schedule.walkable
        self.weights = Weights(self.walkable, resources.budget, stock)
        self.input_groups: dict[str, list[list[str]]] = defaultdict(list)
        """By stage."""
        for first, paths in schedule.input_groups(wanted).items():
            self.input_groups[schedule.owners[first] or first].append(paths)
        self.stages = [
            path for path in schedule.order if path in self.input_groups or path in schedule.blocks
        ]
        self.fallbacks: set[str] = set()
        """What the walk could not do as the method asks, in sentences."""
        self.on_route: Callable[[int, str, mx.array], None] | None = None
        """Told a batch's number, a MoE layer's path and the experts [T, k] that the source chose."""
        fit = [batch for batch in batches if not batch.held_out]
        self.batches = [*(resources.ranks.share(fit) or fit[-1:]), *(b for b in batches if b.held_out)]
        self._passes = [
            {
                precision: self._pass(batch, precision)
                for precision in (Precision if compare and not batch.held_out else [Precision.SOURCE])
            }
            for batch in self.batches
        ]
        self._moe_layers = moe_layers(self.weights.model)
        self._stage, self._stack = "", ExitStack()

    def _pass(self, batch: Batch, precision: Precision) -> BatchState:
        inputs = map_arrays(mx.array, batch.inputs)
        return BatchState(Forward(partial(self.walkable.forward, self.weights.model, inputs), precision))

    def __enter__(self) -> "Walk":
        named, enter = self.weights.named, self._stack.enter_context
        paths = {
            *self.schedule.blocks,
            *self._moe_layers,
            *map(parent, self._moe_layers),
            *self.schedule.first_with_input,
        }
        self._scratch = Path(
            enter(TemporaryDirectory(prefix="states-", dir=self.resources.folder or enter(scratch_folder())))
        )
        enter(self.resources.budget.enforced())
        enter(self.weights.in_use())
        enter(intercepted([product_site(path, named[path]) for path in paths], pause))
        for one in self._all():
            self._stack.callback(one.outer.close)
            self._stack.callback(one.leave)
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.close()

    def __iter__(self) -> Iterator[str]:
        return self._stack.enter_context(closing(self._go()))

    def _all(self) -> list[BatchState]:
        return [
            passes[precision] for precision in Precision for passes in self._passes if precision in passes
        ]

    def _go(self) -> Generator[str, None, None]:
        kernels = nullcontext if self.weights.stock else cpu_kernels
        self.weights.load_outside(self.walkable.blocks)
        with kernels():
            for one in self._all():
                self._move_on(one)
        for index, stage in enumerate(self.stages):
            self._stage, later, is_block = stage, self.stages[index + 1 :], stage in self.schedule.blocks
            with kernels():
                if is_block:
                    self.weights.load(stage)
                if later and self.walkable.read_ahead:
                    self.walkable.read_ahead(later[:1])
                yield stage
                if later or is_block:
                    self._finish(last=not later)
            if is_block and stage not in later:
                self.weights.release(stage)
        if any(one.outer.path not in (None, self._stage) for one in self._all()):
            raise input_dependent_calls(self.walkable, self._stage)

    def _move_on(self, one: BatchState) -> None:
        self._keep(one, one.outer.call.x if one.outer.reach(self.stages) else mx.zeros(0))

    def _keep(self, one: BatchState, state: mx.array) -> None:
        """Hold a pass's hidden states, on disk if the budget has no room for them."""
        mx.eval(state)
        one.state, one.file = state, None
        used = sum(other.state.nbytes for other in self._all() if not other.file)
        if used > self.resources.budget.states and state.size and not self.weights.owns(state):
            one.file = store.file_of(self._scratch, str(id(one)))
            store.park(state, one.file)

    def _groups(self) -> Iterator[list[BatchState]]:
        """The passes at this stage, in groups of one precision whose experts' outputs fit in memory."""
        moe_top_k = [moe for moe in self.schedule.moe_top_k if moe.startswith(f"{self._stage}.")]
        fan, budget = (
            max(map(self.schedule.moe_top_k.__getitem__, moe_top_k), default=0),
            self.resources.budget,
        )
        sizes = (array.nbytes for moe in moe_top_k for array in arrays_in(self._moe_layers[moe].parameters()))
        # A GPU decodes every expert for each group. A CPU does not, and pays more for fresh memory.
        room = budget.cache // 2 if stand_ins() else min(max(budget.held, sum(sizes)), budget.work // 3)
        group = list[BatchState]()
        for one in (one for one in self._all() if one.outer.path == self._stage):
            size = fan * sum(other.state.nbytes for other in [*group, one])
            if group and (not fan or size > room or one.precision is not group[0].precision):
                yield group
                group = []
            group.append(one)
        if group:
            yield group

    def _finish(self, last: bool) -> None:
        for group in self._groups():
            with ExitStack() as present:
                for one in group:
                    present.enter_context(one.present())
                    one.enter(final=True)
                runs = [one.enter() for one in group]
                while waiting := [run for run in runs if run.reach(self._moe_layers)]:
                    self._answer(waiting)
                for one, run in zip(group, runs, strict=True):
                    one.outer.call.output, one.inner, run.result = run.result, None, None
                    if last:
                        self._keep(one, hidden(one.outer.call.output))
                    else:
                        mx.eval(arrays_in(one.outer.call.output))
                        self._move_on(one)

    def _answer(self, waiting: list[Forward]) -> None:
        path = waiting[0].path or ""
        for number, passes in enumerate(self._passes if self.on_route else ()):
            if self.on_route and (run := passes[Precision.SOURCE].inner) in waiting:
                self.on_route(number, path, experts.chosen_experts(run.call))
        if path in self.schedule.moe_top_k and not self.weights.stock:
            experts.run_moe_layer(self._moe_layers[path], waiting)
        else:
            for run in waiting:
                run.call.output = run.call.run()

    def calls(self) -> Iterator[Call]:
        """The source's call of this stage for each batch. A caller that runs one must run a copy."""
        for passes in self._passes:
            with passes[Precision.SOURCE].present():
                yield passes[Precision.SOURCE].outer.call

    def outputs(self) -> Iterator[mx.array]:
        """After the loop: the source's hidden states from the last block, for each batch."""
        return (mx.array(hidden(call.output)) for call in self.calls())

    def results(self) -> Iterator[Any]:
        """After the loop: what the source's `forward` returns for each batch, still lazy."""
        for passes in self._passes:
            with passes[Precision.SOURCE].present():
                passes[Precision.SOURCE].outer.reach(())
            result, passes[Precision.SOURCE].outer.result = passes[Precision.SOURCE].outer.result, None
            yield result

    def linears(self) -> Iterator[Linears]:
        """The wanted linears at this stage, grouped by shared input, in the order of their calls."""
        arrived = [
            (batch, passes)
            for batch, passes in zip(self.batches, self._passes, strict=True)
            if passes[Precision.SOURCE].outer.path == self._stage
        ]
        stage = BlockInputs(self._stage, arrived, self.schedule, self.weights, self.resources, self.fallbacks)
        return stage.linears(self.input_groups.get(self._stage, ()))

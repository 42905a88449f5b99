"""The grids that a search may give each module, and the best choice among them. Reads no weights."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from mlxq.grid import Grid
from mlxq.layout import Layout, ModuleInfo
from mlxq.recipe import Plan, Row, allocate
from mlxq.searching.trials import candidates

Harms = dict[str, dict[Grid | None, float]]
"""By module path and grid, the predicted KL in nats a token. None is the module as it is."""

_EXPERT_PRICES = (1.0, 0.8, 0.6, 0.45, 0.3)
"""What a byte of an expert on disk costs in reads, beside a byte that takes memory away from the slots.

It is 1 if all experts are as likely, and less the more a router prefers some.
"""

_LOG_PRICES, _BISECTIONS = (-20.0, 4.0), 16


def harm_of(harms: Mapping[Grid | None, float], grid: Grid | None) -> float:
    """The KL that a grid costs a module. An untried grid counts as the nearest affine one."""
    if grid is None or grid in harms:
        return harms[grid]
    tried = (g for g in harms if g and g.mode == "affine")
    return harms[min(tried, key=lambda g: (abs(g.bits - grid.bits), abs(g.group_size - grid.group_size)))]


def _gate_up_pairs(layout: Layout, first_with_input: Mapping[str, str]) -> list[list[ModuleInfo]]:
    """The modules, with gate and up projections together: siblings of one shape that share their input."""
    sets = defaultdict(list)
    for module in layout.modules:
        paired = module.role in ("mlp", "experts", "shared_experts") and module.path in first_with_input
        key = module.path.rpartition(".")[0], first_with_input.get(module.path), module.shape
        sets[key if paired else module.path].append(module)
    return list(sets.values())


def _fixed(pins: Plan | None, units: list[list[ModuleInfo]]) -> dict[str, Row]:
    """The rows that are not searched."""
    fixed = {row.module.path: row for row in pins.rows if row.rule} if pins else {}
    for unit in units:
        pinned = next((fixed[module.path] for module in unit if module.path in fixed), None)
        for module in unit:
            if module.is_part:
                fixed.setdefault(module.path, Row(module, None if module.obstacle else module.stored))
            elif module.role == "router" or module.obstacle or not candidates(module.shape[-1]):
                fixed.setdefault(module.path, Row(module, None))
            elif pinned:
                fixed.setdefault(module.path, Row(module, pinned.grid))
    return fixed


def _stored(unit: list[ModuleInfo]) -> Grid | None:
    """The grid that a quantized source has for all of these modules."""
    return unit[0].stored if len({module.stored for module in unit}) == 1 else None


def _fine(unit: list[ModuleInfo]) -> Grid:
    """The grid beyond which more bits gain next to nothing."""
    return _stored(unit) or Grid(8, 32 if unit[0].shape[-1] % 64 else 64)


class Choices:
    """The grids that each module may get. Modules that must share a grid count as one unit.

    `first_with_input` gives, for each module, the first one with the same input. If empty, none is paired.
    """

    def __init__(self, layout: Layout, pins: Plan | None, first_with_input: Mapping[str, str]) -> None:
        units = _gate_up_pairs(layout, first_with_input)
        self.layout, self.fixed = layout, _fixed(pins, units)
        self.units = [unit for unit in units if unit[0].path not in self.fixed]
        self.options: list[list[Grid | None]] = [
            list(dict.fromkeys([*candidates(unit[0].shape[-1]), _stored(unit), None])) for unit in self.units
        ]

    def _plan(self, grids: Iterable[Grid | None]) -> Plan:
        rows = {m.path: Row(m, grid) for unit, grid in zip(self.units, grids, strict=True) for m in unit}
        rows |= self.fixed
        return Plan(self.layout, tuple(rows[module.path] for module in self.layout.modules))

    @property
    def smallest(self) -> Plan:
        return self._plan(
            min(grids, key=u[0].nbytes) for u, grids in zip(self.units, self.options, strict=True)
        )

    @property
    def finest(self) -> Plan:
        """The largest plan worth making: 8 bits, or the grids of a source that is quantized."""
        return self._plan(map(_fine, self.units))

    def settle_unmeasured(self, harms: Harms) -> list[str]:
        """Leave only the finest grid to the modules that `harms` lacks, and return their paths."""
        unmeasured = []
        for i, unit in enumerate(self.units):
            if any(module.path not in harms for module in unit):
                self.options[i] = [_fine(unit)]
                unmeasured += [module.path for module in unit]
        return unmeasured

    def _priced(self, harms: Harms) -> list[list[tuple[int, float]]]:
        """The bytes and the harm of each unit's options."""
        return [
            [
                (sum(m.nbytes(g) for m in unit), sum(harms.get(m.path, {}).get(g, 0.0) for m in unit))
                for g in grids
            ]
            for unit, grids in zip(self.units, self.options, strict=True)
        ]

    def best(self, harms: Harms, nbytes: int) -> Plan:
        """The plan of at most `nbytes` with the least sum of harms."""
        rest = sum(row.nbytes for row in self.fixed.values()) + sum(t.nbytes for t in self.layout.others)
        picks = allocate(self._priced(harms), nbytes - rest)
        return self._plan(grids[pick] for grids, pick in zip(self.options, picks, strict=True))

    def largest_allowed(self, harms: Harms, is_allowed: Callable[[Plan], bool]) -> Iterator[Plan]:
        """For each of several prices of an expert's byte, the least harmful plan that `is_allowed`.

        Each unit takes the option with the least harm + price × bytes, and the price is found by bisection.
        `smallest` must be allowed.
        """
        priced = [np.array(options).T for options in self._priced(harms)]
        is_expert = [unit[0].role == "experts" for unit in self.units]
        for share in _EXPERT_PRICES:
            best, (low, high) = self.smallest, _LOG_PRICES
            for _ in range(_BISECTIONS):
                price = 10 ** (middle := (low + high) / 2)
                picks = (
                    np.argmin(harm + price * (share if cheaper else 1) * nbytes)
                    for (nbytes, harm), cheaper in zip(priced, is_expert, strict=True)
                )
                plan = self._plan(grids[pick] for grids, pick in zip(self.options, picks, strict=True))
                best, low, high = (plan, low, middle) if is_allowed(plan) else (best, middle, high)
            yield best

    def guessed_harms(self) -> Harms:
        """Relative KL from shapes alone: each bit quarters it, and an expert sees few tokens."""
        harms: Harms = {}
        for unit, grids in zip(self.units, self.options, strict=True):
            for module in unit:
                use = (
                    4
                    if module.tied
                    else {"experts": 1 / 8, "embedding": 1 / 4, "head": 4}.get(module.role or "", 1)
                )
                harms[module.path] = {
                    g: use * module.size * 4.0**-g.bits * g.group_size**0.25
                    if g and g != module.stored
                    else 0.0
                    for g in grids
                }
        return harms

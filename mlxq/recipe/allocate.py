"""Spend a budget of bytes where it does the least harm: the multiple-choice knapsack, solved exactly."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from mlxq.errors import MlxqError

_ROUNDING = 1e-12
"""Relative room for floating-point error in a bound, so that rounding never prunes the optimum."""

_SIZE = re.compile(r"([0-9.,_]{1,30})\s*(?:([kmgt])(i)?)?(?:b|bytes?)?")


class _Item(NamedTuple):
    """The options that no other option beats, by rising bytes and falling harm. The last has harm 0."""

    position: int
    options: np.ndarray
    nbytes: np.ndarray
    harm: np.ndarray


class _Steps(NamedTuple):
    """The edges of every item's convex hull, by rising harm for each byte that they save."""

    owner: np.ndarray
    saved: np.ndarray
    harm: np.ndarray

    def curve(self, first: int) -> tuple[np.ndarray, np.ndarray]:
        """Bytes saved against least harm for the items from `first` on, if options could be blended."""
        left = self.owner >= first
        return np.append(0, np.cumsum(self.saved[left])), np.append(0.0, np.cumsum(self.harm[left]))


def allocate(choices: Sequence[Sequence[tuple[int, float]]], budget: int) -> list[int]:
    """For each item, the index of one of its (bytes, harm) options: the least total harm within `budget`.

    >>> allocate([[(1, 9.0), (3, 1.0)], [(1, 4.0), (3, 2.0)]], budget=4)
    [1, 0]
    """
    items = [_item(position, options) for position, options in enumerate(choices)]
    smallest = sum(int(item.nbytes[0]) for item in items)
    if budget < smallest:
        raise ValueError(f"a budget of {budget} bytes is below the smallest possible size, {smallest}")
    excess = sum(int(item.nbytes[-1]) for item in items) - budget
    if excess <= 0:
        return [int(item.options[-1]) for item in items]

    # Blending bounds the rest closely only when the rest is fine-grained, so the coarse items go first.
    items.sort(key=lambda item: item.nbytes[0] - item.nbytes[-1])
    steps = _hull_steps(items)
    saved, harm = steps.curve(0)
    lower = float(np.interp(excess, saved, harm))
    upper = float(harm[np.searchsorted(saved, excess)])
    # The optimum is nearly always just above the lower bound, where few states survive. A ceiling that is
    # too low finds nothing and is raised; the last one is the harm of the greedy answer, which exists.
    for share in (4**-5, 4**-4, 4**-3, 4**-2, 4**-1, 1.0):
        picks = _search(items, steps, excess, lower + share * (upper - lower) + _ROUNDING * upper)
        if picks is not None:
            return [option for _, option in sorted(picks)]
    raise AssertionError("the greedy answer lies under the last ceiling")


def _item(position: int, options: Sequence[tuple[int, float]]) -> _Item:
    if not options or not all(math.isfinite(harm) for _, harm in options):
        raise ValueError(f"item {position} needs at least one option, and a finite harm for each")
    nbytes = np.array([size for size, _ in options], dtype=np.int64)
    harm = np.array([harm for _, harm in options], dtype=np.float64)
    kept = _frontier(nbytes, harm)
    return _Item(position, kept, nbytes[kept], harm[kept] - harm[kept[-1]])


def _frontier(nbytes: np.ndarray, harm: np.ndarray) -> np.ndarray:
    """The indices of the Pareto-optimal points, by rising bytes."""
    order = np.lexsort((harm, nbytes))
    ranked = harm[order]
    return order[np.append(True, ranked[1:] < np.minimum.accumulate(ranked)[:-1])]


def _hull_steps(items: list[_Item]) -> _Steps:
    edges: list[tuple[int, int, float]] = []
    for owner, item in enumerate(items):
        hull: list[tuple[int, float]] = []
        for saved, harm in zip(-np.diff(item.nbytes[::-1]), np.diff(item.harm[::-1]), strict=True):
            while hull and hull[-1][1] / hull[-1][0] >= harm / saved:
                saved, harm = saved + hull[-1][0], harm + hull.pop()[1]
            hull.append((saved, harm))
        edges += [(owner, saved, harm) for saved, harm in hull]
    edges.sort(key=lambda edge: edge[2] / edge[1])
    return _Steps(*(np.array(column) for column in zip(*edges, strict=True)))


def _search(items: list[_Item], steps: _Steps, excess: int, ceiling: float) -> list[tuple[int, int]] | None:
    """The best (position, option) pairs that save `excess` bytes with harm up to `ceiling`, if any do."""
    # A state is the bytes still to save and the harm so far. Only the Pareto frontier is carried forward.
    to_save, harm = np.array([excess], dtype=np.int64), np.zeros(1)
    history = []
    for at, item in enumerate(items):
        # [options, states], so that each row is sorted and interpolation runs through it in order.
        to_save = np.maximum(to_save + (item.nbytes - item.nbytes[-1])[:, None], 0).ravel()
        harm = (harm + item.harm[:, None]).ravel()
        rest = np.interp(to_save, *steps.curve(at + 1), right=np.inf)
        alive = np.flatnonzero(harm + rest <= ceiling)
        if not alive.size:
            return None
        alive = alive[_frontier(to_save[alive], harm[alive])]
        history.append((alive.astype(np.int32), to_save.size // item.options.size))
        to_save, harm = to_save[alive], harm[alive]

    picks, state = [], 0
    for item, (alive, states_before) in zip(reversed(items), reversed(history), strict=True):
        option, state = divmod(int(alive[state]), states_before)
        picks.append((item.position, int(item.options[option])))
    return picks


def parse_size(text: str) -> int:
    """Bytes from `12GB`, `12 gb`, `1.5G` (powers of 1000) or `12GiB` (powers of 1024)."""
    unreadable = MlxqError(
        f"{text!r} is not a size. Give a positive number and a unit, such as 12GB or 1.5GiB."
    )
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise unreadable
    digits, prefix, binary = match.groups()
    digits = digits.replace("_", "")
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", digits):
        raise MlxqError(
            f"The comma in {text!r} could mark thousands or decimals. "
            f"Write {digits.replace(',', '')} or {digits.replace(',', '.')}."
        )
    thousands = re.fullmatch(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?", digits)
    digits = digits.replace(",", "" if thousands else ".")
    if not re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", digits):
        raise unreadable
    nbytes = int(Decimal(digits) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0))
    if nbytes < 1:
        raise unreadable
    # No model takes so few bytes: the unit was left out, or `7B` is a count of weights.
    if not prefix and nbytes < 10_000:
        raise MlxqError(f"The size {text!r} needs a unit such as GB or MB: {digits}GB, say.")
    return nbytes

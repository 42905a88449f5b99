import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.recipe import allocate, parse_size

HARM = st.integers(-3, 9).map(float) | st.floats(0, 100) | st.floats(-20, 10).map(lambda power: 2.0**power)
CHOICES = st.lists(st.lists(st.tuples(st.integers(0, 40), HARM), min_size=1, max_size=4), max_size=5)


def totals(options):
    return sum(nbytes for nbytes, _ in options), sum(harm for _, harm in options)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(CHOICES, st.integers(0, 70))
def test_the_allocation_equals_brute_force(choices, spare):
    every = [totals(options) for options in itertools.product(*choices)]
    budget = min(every)[0] + spare
    nbytes, harm = totals([item[pick] for item, pick in zip(choices, allocate(choices, budget), strict=True)])
    assert nbytes <= budget
    assert harm == pytest.approx(min(harm for size, harm in every if size <= budget), rel=1e-12, abs=1e-12)


def test_a_large_model_fills_its_budget():
    rng = random.Random(0)
    shapes = [(4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336)] * 175 + [(128256, 4096)] * 2
    grids = [Grid(bits, group) for bits in (1, 2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]
    choices = []
    for shape in shapes:
        slope = rng.lognormvariate(0, 1.5)
        choices.append(
            [(grid.nbytes(shape, 2), slope * grid.group_size**0.3 / 4**grid.bits) for grid in grids]
        )
    budget = sum(rows * columns for rows, columns in shapes) * 7 // 16
    picks = allocate(choices, budget)
    assert 0.999 * budget < sum(item[pick][0] for item, pick in zip(choices, picks, strict=True)) <= budget


def test_impossible_input_is_refused():
    with pytest.raises(ValueError, match="smallest possible size, 5"):
        allocate([[(2, 1.0)], [(3, 1.0), (4, 0.0)]], 4)
    with pytest.raises(ValueError, match="finite"):
        allocate([[(2, float("nan"))]], 4)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("12GB", 12 * 10**9),
        (" 12 gb ", 12 * 10**9),
        ("1.5G", 15 * 10**8),
        ("1,5 GB", 15 * 10**8),
        ("4.35GB", 4_350_000_000),
        ("2GiB", 2**31),
        ("700MB", 7 * 10**8),
        ("1,200,000 bytes", 1_200_000),
        ("85000000", 85_000_000),
    ],
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize(
    "text", ["12", "7B", "1,500MB", "", "GB", "-1GB", "0GB", "1.2.3GB", "12 Gbit", "nan"]
)
def test_an_ambiguous_size_is_refused(text):
    with pytest.raises(MlxqError):
        parse_size(text)

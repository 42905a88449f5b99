"""Time of the allocation of bits, and of matching a long recipe, for a model of over 1,000 modules."""

import random
import sys
import time

from measuring import check

from mlxq.grid import AFFINE_BITS, AFFINE_GROUPS, Grid
from mlxq.layout import Layout, ModuleInfo
from mlxq.recipe import allocate, make_plan, read_recipe


def allocation_seconds() -> float:
    rng = random.Random(0)
    shapes = [(4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336)] * 264 + [(128256, 4096)] * 2
    grids = [Grid(bits, group) for bits in AFFINE_BITS for group in AFFINE_GROUPS]
    choices = [
        [(grid.nbytes(shape, 2), slope * grid.group_size**0.3 / 4**grid.bits) for grid in grids]
        for shape, slope in ((shape, rng.lognormvariate(0, 1.5)) for shape in shapes)
    ]
    start = time.process_time()
    allocate(choices, sum(rows * columns for rows, columns in shapes) * 7 // 16)
    return time.process_time() - start


def matching_seconds() -> float:
    """A key for each module, and a pattern on which a backtracking matcher would never finish."""
    paths = [f"model.layers.{layer}.part_{part}" for layer in range(150) for part in "abcdefg"]
    layout = Layout(tuple(ModuleInfo(path, (128, 128)) for path in paths))
    recipe = dict.fromkeys(paths, 4) | {"*" + "l*" * 400 + "x": {"bits": 2, "optional": True}}
    start = time.process_time()
    make_plan(read_recipe(recipe), layout)
    return time.process_time() - start


if __name__ == "__main__":
    sys.exit(
        check({"seconds to allocate": (allocation_seconds(), 5), "seconds to match": (matching_seconds(), 3)})
    )

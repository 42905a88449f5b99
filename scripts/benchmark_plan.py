"""Time and memory of `mlxq plan` on header-only checkpoints with every tensor of large published models."""

import argparse
import sys
import tempfile
from pathlib import Path

from measuring import check, measure
from published import MODELS, write


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    costs = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in parser.parse_args().names:
            count = len(write(name, folder := Path(scratch, name)))
            costs.append(measure(f"{name}, {count:,} tensors", "-m", "mlxq", "plan", folder, "-r", "4bit"))
    return check(
        {
            "most seconds": (max(cost.seconds for cost in costs), 20),
            "most gigabytes": (max(cost.megabytes for cost in costs) / 1000, 1),
        }
    )


if __name__ == "__main__":
    sys.exit(main())

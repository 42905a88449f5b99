"""The time of `mlxq ladder` against that of making and scoring each size in a run of its own."""

import argparse
import json
import os
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from measuring import DENSE, check, local_copy, measure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `ladder` and `quantize`.")
    parser.add_argument("--model", default=DENSE)
    parser.add_argument("--target-bits", default="3.5,4.5,6")
    arguments, flags = parser.parse_known_args()
    model, sizes = local_copy(arguments.model), arguments.target_bits
    with tempfile.TemporaryDirectory() as name:
        scratch, apart = Path(name), 0.0
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
        command = "ladder", model, "--target-bits", sizes, "-o", scratch / "ladder", *flags
        together = measure("mlxq ladder", "-m", "mlxq", *command)
        for bits in sizes.split(","):
            os.environ["XDG_CACHE_HOME"] = str(scratch / f"cache-{bits}")  # so that each run searches
            command = "quantize", model, "--target-bits", bits, "-o", scratch / bits, *flags
            apart += measure(f"mlxq quantize, {bits} bits", "-m", "mlxq", *command).seconds
            apart += measure("mlxq eval", "-m", "mlxq", "eval", scratch / bits, "--source", model).seconds
        rungs = json.loads(next(scratch.glob("ladder/*/mlxq-ladder.json")).read_text())["rungs"]
    for rung in rungs:
        print(f"{rung['target']:12}KL {rung['result']['kl']:.4f}, plain rounding {rung['plain']['kl']:.4f}")
    steps = [larger["result"]["kl"] / smaller["result"]["kl"] for smaller, larger in pairwise(rungs)]
    return check(
        {
            "time, over separate runs": (together.seconds / apart, 0.8),
            "KL, over the next smaller size's": (max(steps), 1.0),
        }
    )


if __name__ == "__main__":
    sys.exit(main())

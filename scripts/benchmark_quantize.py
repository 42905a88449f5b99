"""Time and memory of `mlxq quantize --method rtn` against `mlx_lm.convert -q`, and against depth."""

import argparse
import sys
import tempfile
from pathlib import Path

from measuring import MOE, check, cost_by_depth, local_copy, measure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MOE)
    model = parser.parse_args().model
    local_copy(model)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        recipe = scratch / "recipe.json"
        recipe.write_text('{"*": 4}')  # as mlx-lm does, the embedding too
        convert = "-m", "mlx_lm", "convert", "--hf-path", model, "-q", "--mlx-path", scratch / "theirs"
        theirs = measure("mlx_lm.convert -q", *convert)
        quantize = "-m", "mlxq", "quantize", model, "-r", recipe, "--method", "rtn", "-o", scratch / "ours"
        ours = measure("mlxq quantize --method rtn", *quantize)
        shallow, deep = cost_by_depth(scratch, 10, "--method", "rtn")
    return check(
        {
            "time, over mlx-lm's": (ours.seconds / theirs.seconds, 1.0),
            "memory, over mlx-lm's": (ours.megabytes / theirs.megabytes, 0.5),
            "memory at ten times the layers": (deep.megabytes / shallow.megabytes, 1.25),
        }
    )


if __name__ == "__main__":
    sys.exit(main())

"""What `mlxq plan --fit` gives header-only copies of large published models, on Macs of several sizes.

Each KV figure is compared with one worked out from the config alone.
"""

import argparse
import json
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

from published import write

import mlxq
from mlxq.wording import size_text


def kv_bytes(config: dict[str, Any], context: int) -> int:
    """16-bit keys and values. In Gemma 3, five layers of six keep a sliding window."""
    c = config.get("text_config") or config
    window = min(context, c["sliding_window"]) if "gemma3" in config["model_type"] else context
    tokens = sum(context if layer % 6 == 5 else window for layer in range(c["num_hidden_layers"]))
    return tokens * c["num_key_value_heads"] * c["head_dim"] * 2 * 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["Qwen3-30B-A3B", "Gemma-3-27B"])
    parser.add_argument("--macs", default="16GB,24GB,32GB,64GB")
    arguments, wrong = parser.parse_args(), 0
    logging.getLogger("mlxq").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names:
            write(name, folder := Path(scratch, name))
            config = json.loads((folder / "config.json").read_text())
            for mac in arguments.macs.split(","):
                try:
                    plan = mlxq.plan(folder, fit=mac)
                except mlxq.MlxqError as error:
                    print(f"{name}, {mac}: {error}")
                    continue
                assert plan.fit
                expected = kv_bytes(config, plan.fit.context)
                print(f"{name}, {plan.bits_per_weight:.2f} bits a weight. {plan.fit}")
                if abs(plan.fit.kv_cache / expected - 1) > 0.05 or plan.fit.total > plan.fit.usable:
                    print(f"WRONG: the config gives a KV cache of {size_text(expected)}.")
                    wrong += 1
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())

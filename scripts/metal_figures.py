"""Run every benchmark in this folder on a Mac, and save their output with the hardware as Markdown."""

import argparse
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import psutil

import mlxq


def hardware() -> str:
    chip = mx.device_info().get("device_name", platform.machine())
    system = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else platform.system()
    packages = f"mlxq {mlxq.__version__}, mlx {version('mlx')}, mlx-lm {version('mlx-lm')}"
    memory = psutil.virtual_memory().total / 2**30
    return f"{chip}, {memory:.0f} GiB, {system}, Python {platform.python_version()}, {packages}"


def main() -> int:
    scripts = {
        p.stem.removeprefix("benchmark_"): p for p in sorted(Path(__file__).parent.glob("benchmark_*.py"))
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("metal-figures.md"))
    parser.add_argument("--folder", default="mlx_model", help="the quantized MoE to time generation on")
    parser.add_argument("--only", choices=scripts, action="append", help="run just this benchmark")
    parser.add_argument("--any-device", action="store_true", help="run even without Metal")
    arguments = parser.parse_args()
    if not (mx.metal.is_available() or arguments.any_device):
        parser.error("MLX finds no Metal device. Run this on Apple Silicon, or pass --any-device.")

    parts, failed = [f"# Figures on {hardware()}"], False
    for name in arguments.only or scripts:
        print(f"Running {scripts[name].name}", file=sys.stderr)
        folder = [arguments.folder] if name in ("generate", "experts") else []
        result = subprocess.run([sys.executable, scripts[name], *folder], stdout=subprocess.PIPE, text=True)
        parts += [f"## `python scripts/{scripts[name].name}`", f"```\n{result.stdout.strip()}\n```"]
        if result.returncode:
            failed = True
            parts.append(f"It failed or missed a target: exit status {result.returncode}.")
        # After each one, so that Ctrl-C keeps what has been measured.
        arguments.output.write_text("\n\n".join(parts) + "\n")
    print(arguments.output.read_text())
    print(f"Saved as {arguments.output}", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

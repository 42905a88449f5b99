"""What the card of a GPTQ or AutoRound checkpoint says differently from an MLX folder's."""

import json
import shlex
from collections.abc import Iterator

from mlxq.output.card.markdown import code, python, shell, text
from mlxq.output.report import Report

_NAMES = {"gptq": "GPTQ", "auto-round": "AutoRound"}
_PACKAGES = {"gptq": "transformers optimum gptqmodel", "auto-round": "transformers auto-round"}


def format_name(report: Report) -> str:
    return _NAMES[report["export"]["format"]] if "export" in report else "MLX"


def _python(packages: str, module: str, loader: str, call: str) -> str:
    return python(
        f"# pip install {packages}", f"from {module} import {loader}", "", f"model = {loader}.{call}"
    )


def export_usage(report: Report, repo: str | None, flags: str) -> Iterator[str]:
    """How to load the checkpoint, in those of its format's loaders that take its widths."""
    export, model = report["export"], repo or "."
    takes = {loader for loader, obstacle in export["loaders"].items() if obstacle is None}
    trust = ", trust_remote_code=True" * bool(flags)
    yield "## Run it"
    if not repo:
        yield "In this folder:"
    if "vLLM" in takes:
        yield shell(f"vllm serve {shlex.quote(model)}{flags}")
    if "transformers" in takes:
        kind = "ImageTextToText" if "vision" in report.get("parts", {}) else "CausalLM"
        call = f'from_pretrained({json.dumps(model)}, device_map="auto"{trust})'
        yield _python(_PACKAGES[export["format"]], "transformers", f"AutoModelFor{kind}", call)
    elif "GPTQModel" in takes:
        yield _python("gptqmodel", "gptqmodel", "GPTQModel", f"load({json.dumps(model)}{trust})")
    yield f"On a Mac, {code(f'mlxq quantize {shlex.quote(model)}{flags}')} carries these codes over to MLX."


def _row(loader: str, obstacle: str | None, tools: str | None) -> tuple[str, str, str]:
    run = f"run with {text(tools)}, on a small model of this architecture" if tools else None
    if obstacle:
        other = "read from its source" if loader == "vLLM" else "run on other models"
        return text(loader), f"Will not load: {text(obstacle)}", run or other
    return (text(loader), "Loads", run) if run else (text(loader), "Not tried", "no obstacle is known")


def export_runtimes(report: Report) -> list[tuple[str, str, str]]:
    """Each runtime, whether it loads the checkpoint and why not, and how that is known."""
    export = report["export"]
    return [
        *(
            _row(loader, why, export.get("tried", {}).get(loader))
            for loader, why in export["loaders"].items()
        ),
        ("mlxq", "Loads", "it reads back each code that it exports"),
        ("mlx-lm, LM Studio, Ollama", "Not tried. `mlxq quantize` converts it for them", ""),
    ]

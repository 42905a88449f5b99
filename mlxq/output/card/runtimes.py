"""What is known of each runtime: it was run and loads the folder, it will not, or it was not tried."""

from collections.abc import Mapping
from typing import Any

from mlxq.grid import Grid
from mlxq.output.card.markdown import code
from mlxq.output.card.parts import part_runtimes
from mlxq.output.report import Report
from mlxq.recipe import name_paths
from mlxq.source.architecture import needs_vlm

_READ = "read from its source or bug reports"


def _unlike_gate_and_up(grids: Mapping[str, Grid], report: Report) -> list[str]:
    gates = (path for path in (*grids, *report["kept"]) if path.endswith(".gate_proj"))
    pairs = ((gate, gate.removesuffix("gate_proj") + "up_proj") for gate in gates)
    return [g for g, up in pairs if (up in grids or up in report["kept"]) and grids.get(g) != grids.get(up)]


def _ollama(grids: set[Grid]) -> str | None:
    if odd := sorted({grid.bits for grid in grids if grid.mode == "affine"} - {4, 8}):
        return f"it takes affine weights of 4 and 8 bits only, and this model has {', '.join(map(str, odd))}"
    return "it ignores per-module settings, and this model mixes formats" if len(grids) > 1 else None


def _swift(grids: Mapping[str, Grid], report: Report, config: Mapping[str, Any]) -> str | None:
    kind, has_tower = str(config.get("model_type")), "vision" in report.get("parts", {})
    if "mtp.safetensors" in report["files"]:
        return "it takes `mtp.safetensors` for part of the model, and then writes noise"
    if kind.startswith("qwen3_5") and has_tower:
        return "it needs the tower under MLX's names, and this one has the source's"
    if kind in ("gemma3", "mistral3") and not has_tower and len(set(grids.values())) > 1:
        return "it misses the settings of modules under `language_model.`, and this model mixes formats"
    return None


def _unrun(runtime: str, obstacle: str | None) -> tuple[str, str, str]:
    return (runtime, f"Will not load: {obstacle}", _READ) if obstacle else (runtime, "Not tried", "")


def runtime_rows(report: Report, config: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Each runtime, whether it loads the folder and why not, and how that is known."""
    grids = {path: Grid(m["bits"], m["group_size"], m["mode"]) for path, m in report["modules"].items()}
    own_code = (
        "the architecture is Python code that comes with the model" if config.get("model_file") else None
    )
    versions = report["versions"]
    tried = ", ".join(f"{name} {code(versions[name])}" for name in ("mlx-lm", "mlx") if name in versions)
    run = "run on this folder" + (f", with {tried}" if tried else "")
    if needs_vlm(dict(config)):
        first = "mlx-lm", "Will not load: it lacks the architecture. mlxq runs it through mlx-vlm", run
    else:
        first = "mlx-lm, mlxq", "Loads" + ", with `--trust-remote-code`" * bool(own_code), run
    rows = [
        first,
        *part_runtimes(report),
        _unrun("LM Studio", own_code),
        _unrun("mlx-swift-lm", own_code or _swift(grids, report, config)),
        _unrun("Ollama", own_code or _ollama(set(grids.values()))),
    ]
    if any(grid.bits == 1 for grid in grids.values()):
        rows.append(_unrun("Any runtime on MLX 0.32.2 or earlier", "it takes no 1-bit weights"))
    if unlike := _unlike_gate_and_up(grids, report):
        reason = f"{code(name_paths(unlike, grids, limit=2))} and its `up_proj` differ in format"
        rows.append(_unrun("Any loader that fuses gate and up projections", reason))
    return [*rows, _unrun("transformers, llama.cpp", "the weights are in MLX's format")]

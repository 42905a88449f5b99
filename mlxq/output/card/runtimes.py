"""Which runtimes should load a folder. But for mlx-lm this is read from their source, not run."""

from collections.abc import Mapping
from typing import Any

from mlxq.grid import Grid
from mlxq.output.card.markdown import code
from mlxq.output.card.parts import part_runtimes
from mlxq.output.report import Report
from mlxq.recipe import name_paths
from mlxq.source.architecture import needs_vlm

_READ = "read from its source or bug reports, not run"


def _unlike_gate_and_up(grids: Mapping[str, Grid], report: Report) -> list[str]:
    gates = (path for path in (*grids, *report["kept"]) if path.endswith(".gate_proj"))
    pairs = ((gate, gate.removesuffix("gate_proj") + "up_proj") for gate in gates)
    return [g for g, up in pairs if (up in grids or up in report["kept"]) and grids.get(g) != grids.get(up)]


def _ollama(grids: set[Grid]) -> str | None:
    if odd := sorted({grid.bits for grid in grids if grid.mode == "affine"} - {4, 8}):
        return (
            f"No: it takes affine weights of 4 and 8 bits only, and this model has {', '.join(map(str, odd))}"
        )
    if len(grids) > 1:
        return "No: it ignores per-module settings, and this model mixes formats"
    return None


def runtime_rows(report: Report, config: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Each runtime, whether it should load the folder and why not, and how that is known."""
    grids = {path: Grid(m["bits"], m["group_size"], m["mode"]) for path, m in report["modules"].items()}
    own_code = bool(config.get("model_file"))
    one_bit = any(grid.bits == 1 for grid in grids.values())
    foreign = "No: the architecture is Python code that comes with the model" if own_code else None
    known = f"Should, if it knows {code(config.get('model_type'))}"
    if one_bit:
        known += " and its MLX takes 1-bit weights (0.32.2 does not)"
    versions = report["versions"]
    tried = ", ".join(f"{name} {code(versions[name])}" for name in ("mlx-lm", "mlx") if name in versions)
    tower = ", through mlx-vlm, which needs the processor files" if config.get("vision_config") else ""
    rows = [
        (
            "mlx-lm, mlxq",
            "Yes" + (", with `--trust-remote-code`" if own_code else ""),
            "mlxq loads each folder that it writes with mlx-lm" + (f" ({tried})" if tried else ""),
        ),
        *part_runtimes(report),
        ("LM Studio", foreign or known + tower, _READ),
        ("mlx-swift-lm", foreign or known, _READ),
        ("Ollama", foreign or _ollama(set(grids.values())) or known, f"{_READ} (August 2026)"),
    ]
    if needs_vlm(dict(config)):
        rows[0] = (
            "mlx-lm",
            "No: it lacks the architecture. mlxq runs it through mlx-vlm",
            f"tried ({tried})",
        )
    if unlike := _unlike_gate_and_up(grids, report):
        reason = f"No: {code(name_paths(unlike, grids, limit=2))} and its `up_proj` differ in format"
        rows.append(("Loaders that fuse gate and up projections", reason, _READ.replace("its", "their")))
    return [*rows, ("transformers, llama.cpp", "No: the weights are in MLX's format", "not run")]

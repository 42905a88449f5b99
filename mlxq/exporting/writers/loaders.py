"""Which loaders take a GPTQ or AutoRound checkpoint, and why the others do not.

vLLM's limits are read from the source of 0.36. `scripts/check_exports.py` tries the rest.
"""

from collections.abc import Iterator
from dataclasses import replace

from mlxq.exporting.writers.integers import Layers, joined_name
from mlxq.grid import GPTQ_BITS
from mlxq.wording import argument

VLLM_BITS = {"gptq": (4, 8), "auto-round": GPTQ_BITS}

_INTERLEAVED = "it mixes up the gate and up projections of this architecture's experts"


def _vllm(layers: Layers, widths: tuple[int, ...]) -> Iterator[str]:
    if layers.architecture == "gpt_oss":
        yield "it does not read this architecture's experts one by one"
    if odd := sorted({grid.bits for grid in layers.used} - set(widths)):
        yield f"it has kernels for {' or '.join(map(str, odd))} bits only in the auto-round format"
    if not layers.symmetric:
        yield "it takes only symmetric weights"
    firsts: dict[str, str] = {}
    for name, grid in layers.grids.items():
        if grid != layers.grids[first := firsts.setdefault(joined_name(name), name)]:
            yield f"it joins {first} and {name} into one layer, and their formats differ"


def _auto_round(layers: Layers) -> Iterator[str]:
    if layers.architecture == "gpt_oss":
        yield _INTERLEAVED
    if any("w1" in grids for grids in layers.experts.values()):
        yield "since version 5 it passes over experts named w1, w2 and w3, in AutoRound's own checkpoints too"
    if layers.architecture.startswith("llama4"):
        yield "auto-round 0.16 weights the outputs of this architecture's experts, and not their inputs"


def _gptqmodel(layers: Layers) -> Iterator[str]:
    if layers.architecture == "gpt_oss":
        yield _INTERLEAVED
    if any(".block_sparse_moe.experts." in name for name in layers.grids):
        yield "it does not find experts under block_sparse_moe"
    if any(name.endswith(".gate_up_proj") for name, grid in layers.grids.items() if grid):
        yield "it needs gate_up_proj as two layers"
    if layers.architecture.startswith("gemma4") and layers.experts:
        yield "it does not read this architecture's experts one by one"
    moved = any(name.startswith(("language_model.model.", "model.layers.")) for name in layers.grids)
    if layers.multimodal and moved and layers.architecture != "llama4":
        yield "it looks for this model's layers under model.language_model, which is not the source's name"
    if layers.architecture == "glm4_moe":
        yield "version 7.7 cannot run this architecture's router under transformers 5.27"


def _optimum(layers: Layers) -> Iterator[str]:
    lacks = {
        "quantized experts": layers.experts,
        "quantized head": layers.heads,
        "mix of formats": any(
            layers.default not in (grid, replace(grid, symmetric=False)) for grid in layers.used
        ),
    }
    for what in (what for what, found in lacks.items() if found):
        yield f"it reads GPTQ through optimum, which takes no {what} (the auto-round format does)"


def obstacles(format: str, layers: Layers) -> dict[str, str | None]:
    """Each loader of the format, and the first reason why it would not load these layers."""
    found = (
        {"GPTQModel": _gptqmodel(layers), "transformers": _optimum(layers)}
        if format == "gptq"
        else {"transformers": _auto_round(layers)}
    ) | {"vLLM": _vllm(layers, VLLM_BITS[format])}
    return {loader: next(reasons, None) for loader, reasons in found.items()}


def loader_notes(format: str, layers: Layers) -> list[str]:
    """What the user is told before the work."""
    found = obstacles(format, layers)
    notes = [f"{loader} will not load this checkpoint: {why}." for loader, why in found.items() if why]
    if found["vLLM"] and layers.architecture != "gpt_oss":
        notes.append(f"To have the recipe changed to what vLLM takes, pass {argument('vllm', True)}.")
    return notes

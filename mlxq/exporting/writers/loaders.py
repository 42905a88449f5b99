"""Which loaders take a GPTQ or AutoRound checkpoint, and why the others do not.

vLLM's limits are read from the source of 0.36. `scripts/check_exports.py` tries the rest.
"""

from collections.abc import Iterator
from dataclasses import replace

from mlxq.exporting.writers.integers import Layers, joined_name
from mlxq.grid import GPTQ_BITS
from mlxq.wording import argument

VLLM_BITS = {"gptq": (4, 8), "auto-round": GPTQ_BITS}

TRIED = (
    *("llama", "qwen3_moe", "deepseek_v3", "glm4_moe", "granitemoe", "mixtral", "gpt_oss", "qwen3_next"),
    *("qwen3_5_moe", "gemma3", "gemma4", "mistral3", "qwen2_5_vl", "llama4", "qwen2", "phi3"),
    *("nemotron_h", "laguna"),
)
"""The architectures whose exports `scripts/check_exports.py` loads."""
_TRIED_WITH = {
    ("auto-round", "transformers"): "transformers 5.27.1 and auto-round 0.16.1",
    ("gptq", "transformers"): "transformers 5.27.1, optimum 2.3.1 and GPTQModel 7.7.0",
    ("gptq", "GPTQModel"): "GPTQModel 7.7.0",
}

_INTERLEAVED = "it mixes up the gate and up projections of this architecture's experts"


def is_float_in_vllm(layer: str, architecture: str) -> bool:
    """Whether vLLM builds this layer without looking at the quantization."""
    plain_head = architecture in ("qwen3_next", "falcon_h1", "mamba2", "phimoe")
    return layer.endswith((".indexer.wk", ".indexer.weights_proj")) or (plain_head and layer == "lm_head")


def _vllm(layers: Layers, widths: tuple[int, ...]) -> Iterator[str]:
    if layers.architecture == "gpt_oss":
        yield "it does not read this architecture's experts one by one"
    if odd := sorted({grid.bits for grid in layers.used} - set(widths)):
        yield f"it has kernels for {' or '.join(map(str, odd))} bits only in the auto-round format"
    if not layers.symmetric:
        yield "it takes only symmetric weights"
    for name, grid in layers.grids.items():
        if grid and is_float_in_vllm(name, layers.architecture):
            yield f"it takes {name} in floating point only"
        if grid != layers.grids[first := layers.first_parts[joined_name(name, layers.architecture)]]:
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
    if layers.architecture == "nemotron_h":
        yield "it looks for this architecture's layers under a name that transformers no longer has"
    if layers.architecture == "laguna" and any(".shared_expert." in name for name in layers.grids):
        yield "it does not find this architecture's shared experts"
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


def tried_with(format: str, architecture: str) -> dict[str, str]:
    """The versions of each loader that has been run on this format and architecture."""
    return {
        loader: tools
        for (kind, loader), tools in _TRIED_WITH.items()
        if kind == format and architecture in TRIED
    }


def loader_notes(format: str, layers: Layers) -> list[str]:
    """What the user is told before the work."""
    found = obstacles(format, layers)
    notes = [f"{loader} will not load this checkpoint: {why}." for loader, why in found.items() if why]
    if found["vLLM"] and layers.architecture != "gpt_oss":
        notes.append(f"To have the recipe changed to what vLLM takes, pass {argument('vllm', True)}.")
    return notes

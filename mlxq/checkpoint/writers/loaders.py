"""Which loaders take a GPTQ or AutoRound checkpoint, and why the others do not.

vLLM's limits are read from the source of 0.35. `scripts/check_exports.py` tries the rest.
"""

from collections.abc import Iterator

from mlxq.checkpoint.writers.integers import BITS, FUSED, Layers
from mlxq.wording import argument

_INTERLEAVED = "it mixes up the gate and up projections of this architecture's experts"


def _vllm(layers: Layers, widths: tuple[int, ...]) -> Iterator[str]:
    if layers.architecture == "gpt_oss":
        yield "it does not read this architecture's experts one by one"
    if odd := sorted({grid.bits for grid in layers.used} - set(widths)):
        yield f"it has kernels for {' or '.join(map(str, odd))} bits only in the auto-round format"
    if not layers.symmetric:
        yield "it takes only symmetric weights"
    for block, grids in layers.experts.items():
        if len(set(grids.values())) > 1:
            yield f"it needs one format for all projections of a block's experts, and {block} has several"
    for name, grid in layers.grids.items():
        parent, _, leaf = name.rpartition(".")
        for others in (parts[1:] for parts in FUSED.values() if parts[0] == leaf):
            if unlike := [other for other in others if layers.grids.get(f"{parent}.{other}", grid) != grid]:
                yield f"it joins {name} and {unlike[0]} into one layer, and their formats differ"


def _auto_round(layers: Layers) -> Iterator[str]:
    if layers.architecture == "gpt_oss":
        yield _INTERLEAVED
    if any("w1" in grids for grids in layers.experts.values()):
        yield "since version 5 it passes over experts named w1, w2 and w3, in AutoRound's own checkpoints too"


def _gptqmodel(layers: Layers) -> Iterator[str]:
    if layers.architecture == "gpt_oss":
        yield _INTERLEAVED
    if any(".block_sparse_moe.experts." in name for name in layers.grids):
        yield "it does not find experts under block_sparse_moe"
    if any(name.endswith(".gate_up_proj") for name, grid in layers.grids.items() if grid):
        yield "it needs gate_up_proj as two layers"


def _optimum(layers: Layers) -> Iterator[str]:
    lacks = {
        "quantized experts": layers.experts,
        "quantized head": layers.heads,
        "mix of formats": len(layers.used) > 1,
    }
    for what in (what for what, found in lacks.items() if found):
        yield f"it reads GPTQ through optimum, which takes no {what} (the auto-round format does)"


def obstacles(format: str, layers: Layers) -> dict[str, str | None]:
    """Each loader of the format, and the first reason why it would not load these layers."""
    found = (
        {"GPTQModel": _gptqmodel(layers), "transformers": _optimum(layers), "vLLM": _vllm(layers, (4, 8))}
        if format == "gptq"
        else {"transformers": _auto_round(layers), "vLLM": _vllm(layers, BITS)}
    )
    return {loader: next(reasons, None) for loader, reasons in found.items()}


def loader_notes(format: str, layers: Layers) -> list[str]:
    """What the user is told before the work."""
    found = obstacles(format, layers)
    notes = [f"{loader} will not load this checkpoint: {why}." for loader, why in found.items() if why]
    if not layers.symmetric:
        notes.append(f"For symmetric weights pass {argument('symmetric', True)}. They cost some quality.")
    return notes

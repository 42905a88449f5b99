"""A model's `Layout`: its quantizable modules, their roles, and those that must stay as they are."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.device import after_reads
from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.layout import Layout, ModuleInfo, TensorInfo
from mlxq.source.architecture import blocks_of, sanitize
from mlxq.source.checkpoint import Source
from mlxq.source.facts import vocabulary_size
from mlxq.wording import summary

_ROLE_NAMES = (
    ("shared_experts", r"(^|\.)shared?_(experts?|mlp)\b"),
    ("experts", r"(^|\.)experts\.\d+\."),
    ("attention", r"attn|attention"),
    ("mlp", r"mlp|ffn|feed_?forward|moe|fc\d_latent|(^|\.)(up|down|gate)_proj$|^(fc|linear)\d$"),
    ("attention", r"mixer|mamba|conv|temporal"),
)
"""Tried in order on a path within its block. `attention` covers whatever mixes tokens."""


def quantizable(model: nn.Module) -> dict[str, nn.Module]:
    leaves = tree_flatten(model.leaf_modules(), is_leaf=nn.Module.is_module)
    return {path: module for path, module in leaves if hasattr(module, "to_quantized") and "weight" in module}


def is_expert_stack(module: nn.Module) -> bool:
    return "weight" in module and module.weight.ndim == 3 and hasattr(module, "num_experts")


def quantize_modules(model: nn.Module, grids: Mapping[str, Grid]) -> None:
    """Turn the named modules into their quantized kinds, lazily."""
    nn.quantize(model, class_predicate=lambda path, _: path in grids and grids[path].entry())


def _is_router(name: str, shape: tuple[int, ...], expert_counts: set[int]) -> bool:
    if re.search(r"(^|[._])router\b|expert_gate\b", name):
        return True
    return len(shape) == 2 and shape[0] in expert_counts and bool(re.search(r"(^|\.)gate(\.|$)", name))


def _block_roles(block: nn.Module) -> dict[str, str | None]:
    """The role of each matrix of a block, by parameter name."""
    modules = quantizable(block)
    stacks = {f"{path}.weight": m.weight.shape[0] for path, m in modules.items() if is_expert_stack(m)}
    listed = {match[1] for path in modules if (match := re.search(r"experts\.(\d+)\.", path))}
    counts = {*stacks.values(), len(listed)}
    roles: dict[str, str | None] = {}
    for name, array in tree_flatten(block.parameters()):
        path = name.removesuffix(".weight")
        if name in stacks:
            roles[name] = "experts"
        elif array.ndim == 2 and _is_router(path, array.shape, counts):
            roles[name] = "router"
        elif path in modules:
            roles[name] = next((role for role, names in _ROLE_NAMES if re.search(names, path)), None)
    return roles


def _failure(source: Source, grids: Mapping[str, Grid]) -> str | None:
    """Why a model with these modules quantized would not load or run. Shapes fail without any arithmetic."""
    model = source.load(shapes_only=True)
    try:
        quantize_modules(model, grids)
        stored = dict(tree_flatten(model.parameters()))
        if hasattr(model, "sanitize"):
            loaded = sanitize(source.build(), stored)
            if any(loaded.get(f"{path}.weight") is not stored[f"{path}.weight"] for path in grids):
                return "mlx-lm rewrites its weight on every load"
        model(mx.zeros((1, 2), mx.int32))
    except Exception as error:
        return f"mlx-lm cannot run it{' quantized' * bool(grids)} ({summary(error, 120)})"
    return None


def obstacles_of(model: nn.Module, failure: Callable[[Mapping[str, Grid]], str | None]) -> dict[str, str]:
    """By path, why a module must stay as it is. `failure` tries the model with some modules quantized."""
    modules = quantizable(model)
    grids = {path: Grid(8, 32) for path, module in modules.items() if module.weight.shape[-1] % 32 == 0}
    if not failure(grids):
        return {}
    kinds: dict[str, dict[str, Grid]] = defaultdict(dict)
    for path, grid in grids.items():
        kinds[re.sub(r"\d+", "N", path)][path] = grid
    return {path: reason for kind in kinds.values() if (reason := failure(kind)) for path in kind}


def read_layout(source: Source) -> Layout:
    """Read the layout from headers and the architecture, with no weights."""
    model = source.load(shapes_only=True)
    for path, module in quantizable(model).items():
        if not mx.issubdtype(module.weight.dtype, mx.floating):
            raise MlxqError(
                f"{path} holds {module.weight.dtype}, though the config names no quantization "
                "that mlxq reads. Give the model's 16-bit original."
            )
    # mlx-lm's Metal kernels check no shapes, so its code for the CPU is traced, where there is any.
    with after_reads():
        obstacles = obstacles_of(model, partial(_failure, source))
        needs_gpu = obstacles and _failure(source, {})
    if needs_gpu:
        obstacles = obstacles_of(model, partial(_failure, source))
    if obstacles and (reason := _failure(source, {})):
        remedy = "Use a Mac" if "No Metal" in reason else "Check config.json"
        raise MlxqError(f"{source.location.name} does not run even unquantized: {reason}. {remedy}.")
    vocabulary = vocabulary_size(source.config)
    return source.parts.extend(layout_of(model, blocks_of(model), obstacles, source.stored_grids, vocabulary))


def layout_of(
    model: nn.Module,
    blocks: Mapping[str, nn.Module],
    obstacles: Mapping[str, str],
    stored: Mapping[str, Grid],
    stated: int | None = None,
) -> Layout:
    """The modules of any model, with their roles. `stated` is the size of its vocabulary, if known."""
    modules = quantizable(model)
    roles = {
        f"{prefix}.{name}": role
        for prefix, block in blocks.items()
        for name, role in _block_roles(block).items()
    }
    embeddings = [path for path, module in modules.items() if hasattr(module, "as_linear")]
    rows = (modules[path].weight.shape[0] for path in embeddings)
    vocabulary = min(rows, key=lambda count: abs(count - (stated or 2**31)), default=0)
    heads = [
        path
        for path, module in modules.items()
        if path not in embeddings
        and f"{path}.weight" not in roles
        and (module.weight.shape[0] == vocabulary or re.search(r"lm_head|embed_out$|(^|\.)output$", path))
    ]
    tied = None if heads else next((p for p in embeddings if modules[p].weight.shape[0] == vocabulary), None)
    roles |= {f"{path}.weight": "embedding" for path in embeddings} | {f"{p}.weight": "head" for p in heads}
    infos = [
        ModuleInfo(
            path,
            tuple(module.weight.shape),
            module.weight.itemsize,
            roles.get(f"{path}.weight"),
            path == tied,
            stored.get(path),
            obstacles.get(path),
        )
        for path, module in modules.items()
    ]
    taken = {f"{path}.weight" for path in modules}
    others = [
        TensorInfo(name, array.size, array.nbytes, roles.get(name))
        for name, array in tree_flatten(model.parameters())
        if name not in taken
    ]
    return Layout(tuple(infos), tuple(others))


def dropped_notes(source: Source) -> list[str]:
    """A line that names the tensors which mlx-lm does not load, if there are any."""
    parts = Counter(
        ".".join(re.sub(r"(?<=\.)\d+(?=\.)", "N", name).split(".")[:4]) for name in source.dropped
    )
    if not parts:
        return source.parts.notes()
    named = [f"{part} ({count})" for part, count in parts.most_common(8)]
    more = f", and {len(parts) - 8} more kinds" if len(parts) > 8 else ""
    return [
        f"mlx-lm does not load {len(source.dropped)} of the source's tensors, so they are left out: "
        f"{', '.join(named)}{more}.",
        *source.parts.notes(),
    ]


def stock_notes(source: Source) -> list[str]:
    return [
        f"Stock mlx-lm {fault}. mlxq itself does not, and the card says so." for fault in source.stock_faults
    ]

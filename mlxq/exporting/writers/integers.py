"""What GPTQ and AutoRound checkpoints share: their tensors, and the layers that their settings speak of."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx

from mlxq.grid import Grid
from mlxq.packing import Packed, pack
from mlxq.source.tensors import Entry

MULTIPLE = 32
"""What a layer's outputs must be a multiple of, for its zeros to fill whole words at every width."""

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
"""Layers that vLLM joins into one, under that one's name."""
_FUSED_IN: dict[str, dict[str, tuple[str, ...]]] = {
    "lfm2": {"w13": ("w1", "w3")},
    "lfm2_moe": {"w13": ("w1", "w3")},
    "internlm2": {"gate_up_proj": ("w1", "w3")},
    "olmo_hybrid": {"in_proj_qkvz": tuple(f"linear_attn.{kind}_proj" for kind in "qkvg")},
    "kimi_linear": {"in_proj_qkvgfab": ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj")},
}
"""Those that it joins in one architecture only."""

_WITH_TOWER = {
    "language_model.model.": "model.language_model.",
    "language_model.lm_head": "lm_head",
    **{part: f"model.{part}" for part in ("vision_tower.", "multi_modal_projector.")},
}
_QWEN_VL = {
    **{f"model.{part}": f"model.language_model.{part}" for part in ("layers.", "embed_tokens", "norm")},
    "visual.": "model.visual.",
}
_MOVED = {
    **dict.fromkeys(("gemma3", "mistral3"), _WITH_TOWER),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _QWEN_VL),
    "nemotron_h": {"backbone.": "model."},
}
"""Loaders of quantized models look for layers before transformers has renamed them."""

_IN_BLOCK = re.compile(r"(.+?)\.\d+(?=\.)")
_EXPERT = re.compile(r"(.+?\.\d+)(?:\.\w+)*\.experts\.\d+\.(\w+)")
_RENAMED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
"""What transformers calls an expert's layers once it has loaded them."""
_WRAPPERS = r"(?:(?:model|language_model|transformer)\.)*"
"""The leading parts of a name, which each loader puts in an order of its own."""


def entries(shape: tuple[int, int], grid: Grid) -> dict[str, Entry]:
    """The tensors of a layer of [outputs, inputs]."""
    (outputs, inputs), groups = shape, shape[1] // grid.group_size
    return {
        "qweight": Entry("I32", (inputs * grid.bits // 32, outputs)),
        "qzeros": Entry("I32", (groups, outputs * grid.bits // 32)),
        "scales": Entry("F16", (groups, outputs)),
    }


def tensors(packed: Packed, offset: int) -> dict[str, mx.array]:
    """A layer on a grid of integer zeros, with each zero stored `offset` below its value."""
    assert packed.biases is not None and (packed.grid.symmetric or not offset)
    # The zero of a group with no scale means nothing, and loaders of symmetric layers take it as the middle.
    zeros = mx.where(
        packed.scales == 0, 2 ** (packed.grid.bits - 1), mx.round(-packed.biases / packed.scales)
    )
    return {
        "qweight": mx.contiguous(packed.weight.T).view(mx.int32),
        "qzeros": pack(zeros.T - offset, packed.grid.bits).view(mx.int32),
        "scales": packed.scales.T.astype(mx.float16),
    }


def fields(grid: Grid) -> dict[str, int | bool]:
    return {"bits": grid.bits, "group_size": grid.group_size, "sym": grid.symmetric}


def pattern(name: str) -> str:
    """A regex for the start of a layer's name, in the checkpoint and in any loader."""
    return f"^{_WRAPPERS}{re.escape(re.sub(f'^{_WRAPPERS}', '', name))}"


def stored_name(name: str, architecture: str) -> str:
    """A tensor's name in the checkpoint: transformers' own if all loaders take that, else the source's."""
    for old, new in _MOVED.get(architecture, {}).items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def block_list(name: str) -> str | None:
    """The name of the list of blocks that a layer is in."""
    return match[1] if (match := _IN_BLOCK.match(name)) else None


def joined_name(name: str, architecture: str) -> str:
    """The name of the one layer that vLLM makes of this one and its like, or else its own."""
    if _EXPERT.fullmatch(name):
        return name.rsplit(".", 2)[0]
    for joined, parts in (*_FUSED_IN.get(architecture, {}).items(), *_FUSED.items()):
        if name.endswith(tuple(f".{part}" for part in parts)):
            return f"{name.rpartition('.')[0]}.{joined}"
    return name


@dataclass(frozen=True)
class Layers:
    """The grid of each matrix in the blocks, or None if it stays as it is, and of a quantized head."""

    grids: Mapping[str, Grid | None]
    sizes: Mapping[str, int]
    architecture: str
    multimodal: bool

    @cached_property
    def default(self) -> Grid:
        """The grid of most weights."""
        weights: Counter[Grid] = Counter()
        for name, grid in self.grids.items():
            if grid:
                weights[grid] += self.sizes[name]
        return weights.most_common(1)[0][0]

    @cached_property
    def used(self) -> set[Grid]:
        return set(filter(None, self.grids.values()))

    @property
    def symmetric(self) -> bool:
        return all(grid.symmetric for grid in self.used)

    @property
    def heads(self) -> list[str]:
        return [name for name in self.grids if not block_list(name)]

    @cached_property
    def experts(self) -> dict[str, dict[str, Grid | None]]:
        """By block, the grid of each projection. All experts of a block share it."""
        found: dict[str, dict[str, Grid | None]] = defaultdict(dict)
        for name, grid in self.grids.items():
            if match := _EXPERT.fullmatch(name):
                found[match[1]][match[2]] = grid
        return found

    @cached_property
    def first_parts(self) -> dict[str, str]:
        """For each layer of vLLM's, the first of those that it is made of."""
        return {joined_name(name, self.architecture): name for name in reversed(list(self.grids))}

    def spellings(self, name: str) -> list[str]:
        """A name, and the one that transformers gives it on loading, if that differs."""
        bare = re.sub(f"^{_WRAPPERS}", "", name)
        moved = f"model.language_model.{bare}" if self.multimodal and bare != "lm_head" else name
        if self.architecture == "laguna":
            moved = moved.replace(".shared_expert.", ".shared_experts.")
        return list(dict.fromkeys([name, moved]))

    def single_exceptions(self) -> dict[str, Grid | None]:
        """By name, the heads and the layers that depart from the default, but for experts."""
        departing = ((n, g) for n, g in self.grids.items() if g != self.default or not block_list(n))
        return {name: grid for name, grid in departing if not _EXPERT.fullmatch(name)}

    def expert_exceptions(self) -> Iterator[tuple[str, Grid | None]]:
        """Regexes and grids of the experts that depart from the default. vLLM has one layer for them all."""
        for block, grids in self.experts.items():
            experts = rf"{pattern(block)}(?:\.\w+)*\.experts"
            if len(set(grids.values())) == 1:
                keys = {rf"{experts}(?:\..*)?$": next(iter(grids.values()))}
            else:
                spellings = {
                    name: f"(?:{name}|{_RENAMED[name]})" if name in _RENAMED else name for name in grids
                }
                keys = {rf"{experts}\.\d+\.{spellings[name]}$": grid for name, grid in grids.items()}
            yield from ((key, grid) for key, grid in keys.items() if grid != self.default)

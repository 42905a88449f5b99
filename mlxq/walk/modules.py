"""Any `nn.Module`, prepared for a walk."""

import copy
from collections import Counter
from dataclasses import replace
from types import MethodType

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.source.survey import quantizable
from mlxq.walk.schedule import Schedule, parent, schedule
from mlxq.walk.walkable import Walkable


def shared_copy(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode. It shares the weights' memory, and attributes such as compiled functions."""
    attributes = [[vars(module), dict(module)] for module in model.modules()]
    leaves = (leaf for _, leaf in tree_flatten(attributes, is_leaf=nn.Module.is_module))
    shared = {
        id(leaf): leaf for leaf in leaves if not isinstance(leaf, nn.Module | mx.array | MethodType | set)
    }
    return copy.deepcopy(model, shared).eval()


def repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """By path, the outermost modules that stand in a list beside others of their class, or alone in one."""
    listed = {
        path: module
        for path, module in model.named_modules()
        if path.rpartition(".")[2].isdigit() and quantizable(module)
    }
    kinds = Counter((parent(path), type(module)) for path, module in listed.items())
    sizes = Counter(map(parent, listed))
    blocks: dict[str, nn.Module] = {}
    for path in sorted(listed):
        repeats = kinds[parent(path), type(listed[path])] > 1 or sizes[parent(path)] == 1
        if repeats and not any(path.startswith(f"{block}.") for block in blocks):
            blocks[path] = listed[path]
    return blocks


def schedule_called(walkable: Walkable) -> Schedule:
    """The schedule, with only those blocks that a forward pass calls exactly once."""
    found = schedule(walkable)
    calls = Counter(found.blocks)
    blocks = [block for block in walkable.blocks if calls[block] == 1]
    return found if len(blocks) == len(walkable.blocks) else schedule(replace(walkable, blocks=blocks))

"""Find the modules that a key names, under their own paths or under other names of the same weights.

Keys and paths are both rewritten, one step at a time, towards the commonest Hugging Face spelling. The first
step at which they meet is the answer, so a real path is never shadowed by another module's alias.
"""

import re
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from mlxq.layout import PART_ROLES, Layout
from mlxq.recipe import pattern
from mlxq.synonyms import common_path

HEAD = "the tied head"

_ROOT = re.compile(r"^(?:(?:model|language_model|text_model|transformer|backbone|gpt_neox)\.)*")
_EXPERT = re.compile(r"(?<![a-z_])experts\.([0-9]{1,9}|N|\*|\[[^\]]*\])\.")
_STACK = re.compile(r"\b(?:experts\.)?switch_(?:mlp|glu)\b")
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "kv_b_proj": ("embed_q", "unembed_out"),
}


def _rooted(name: str) -> str:
    return name if name.startswith("*") else _ROOT.sub("model.", name, count=1)


def _stacked(name: str) -> str:
    return _STACK.sub("experts", _EXPERT.sub("experts.", name))


def ends_with(path: str, key: str) -> bool:
    """Whether a path, as it is or in its commonest spelling, ends with a name or a pattern."""
    names = f".{path}", common_path(_stacked(_rooted(path)))
    patterns = [pattern.tokens(f"*.{alternative}") for alternative in pattern.alternatives(key)]
    lengths = pattern.list_lengths(names)
    return any(pattern.matches(parts, name, lengths) for parts in patterns for name in names)


WEIGHT = "a trailing .weight"
_STEPS: tuple[tuple[str, Callable[[str], str]], ...] = (
    ("", str),
    (WEIGHT, lambda name: name.removesuffix(".weight")),
    ("the same path under another prefix", _rooted),
    ("MLX stacks all experts in one module", _stacked),
    ("another name for the same weights", common_path),
    ("a fused module and its parts", str),
)
_FUSED_STEP = len(_STEPS) - 1


class Hit(NamedTuple):
    module: int
    """The position in `Layout.modules`."""
    part: str = ""
    """The part of the module that the key named: `q_proj`, `expert 3`, `HEAD`, or "" for all of it."""


class Found(NamedTuple):
    hits: list[Hit]
    others: list[str]
    """Tensors that are never quantized, looked for only where no module was found."""
    step: str = ""
    """How the key was read, if not as written."""


class _Index:
    """The names of a layout's modules and other tensors at one step."""

    def __init__(self, modules: list[tuple[str, Hit]], others: list[tuple[str, str]]) -> None:
        self.modules: dict[str, list[Hit]] = defaultdict(list)
        self.others: dict[str, list[str]] = defaultdict(list)
        for name, hit in modules:
            self.modules[name].append(hit)
        for name, tensor in others:
            self.others[name].append(tensor)
        self.lengths = pattern.list_lengths([*self.modules, *self.others])


class Names:
    """Looks up keys without braces. Raises `TimeoutError` once `time.thread_time()` passes `deadline`.

    A key reaches towers and MTP heads only if it names nothing in the text model.
    """

    def __init__(self, layout: Layout, deadline: float) -> None:
        self.layout, self.deadline = layout, deadline
        self._indexes: dict[bool, list[_Index]] = {False: [], True: []}

    def find(self, key: str) -> Found:
        if time.thread_time() > self.deadline:
            raise TimeoutError
        found = self._find(key, in_parts=False)
        return found if found.hits or found.others else self._find(key, in_parts=True)

    def _find(self, key: str, in_parts: bool) -> Found:
        others: list[str] = []
        name = key
        for step, (reason, rewrite) in enumerate(_STEPS):
            name = rewrite(name)
            index = self._index(step, in_parts)
            hits = [hit for found in self._select(name, index, False) for hit in index.modules[found]]
            if hits and step and (expert := _EXPERT.search(key)):
                hits = self._of_expert(hits, expert[1])
            if hits:
                return Found(hits, [], "tied embeddings" if hits[0].part == HEAD else reason)
            others = others or [t for found in self._select(name, index, True) for t in index.others[found]]
            if others and pattern.is_exact(key):
                break
        return Found([], others)

    def _select(self, key: str, index: _Index, others: bool) -> list[str]:
        names = index.others if others else index.modules
        if key in names:
            return [key]
        if pattern.is_exact(key):
            return []
        parts = pattern.tokens(key)
        needed = max((part for part in parts if isinstance(part, str) and part != "*"), key=len, default="")
        return [name for name in names if needed in name and pattern.matches(parts, name, index.lengths)]

    def _of_expert(self, hits: list[Hit], selector: str) -> list[Hit]:
        """Mark hits on stacks with the experts that were named, and drop those that lack them."""
        selector = "N" if selector == "*" else selector
        ranges = pattern.index_ranges(selector)
        kept = []
        for hit in hits:
            shape = self.layout.modules[hit.module].shape
            if len(shape) < 3:
                kept.append(hit)
            elif any(first < shape[0] for first, _ in ranges):
                kept.append(Hit(hit.module, f"{hit.part} expert {selector}".strip()))
        return kept

    def _index(self, step: int, in_parts: bool) -> _Index:
        """Built on demand: most recipes never get past the first step."""
        indexes, layout = self._indexes[in_parts], self.layout
        if step < len(indexes):
            return indexes[step]
        if step == 0:
            modules = [(m.path, Hit(at)) for at, m in enumerate(layout.modules) if m.is_part == in_parts]
            others = [(t.name, t.name) for t in layout.others if (t.role in PART_ROLES) == in_parts]
        else:
            before, rewrite = indexes[-1], _STEPS[step][1]
            modules = [(rewrite(name), hit) for name, hits in before.modules.items() for hit in hits]
            others = [(rewrite(name), t) for name, tensors in before.others.items() for t in tensors]
        if step == _FUSED_STEP:
            modules = [alias for name, hit in modules for alias in self._parts(name, hit.module)]
        indexes.append(_Index(modules, others))
        return indexes[step]

    def _parts(self, name: str, module: int) -> list[tuple[str, Hit]]:
        parent, _, leaf = name.rpartition(".")
        aliases = [(f"{parent}.{part}", Hit(module, part)) for part in _FUSED.get(leaf, ())]
        aliases += [(f"{parent}.{whole}", Hit(module)) for whole, parts in _FUSED.items() if leaf in parts]
        if self.layout.modules[module].tied:
            aliases.append(("model.lm_head", Hit(module, HEAD)))
        return aliases


def checkpoint_names(path: str) -> list[str]:
    """What a Hugging Face checkpoint may call a module. For regexes, which cannot be rewritten."""
    names = [path, _rooted(path), _rooted(path).replace("model.", "model.language_model.", 1)]
    return list(dict.fromkeys([*names, *(_STACK.sub("experts.0", name) for name in names)]))

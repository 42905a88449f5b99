"""A checkpoint's tensors under the prefixes, names and layout of experts that an mlx-lm model has.

Everything here is decided from shapes, once. The steps then only move rows, so they run as well on lazy
weights as on the stand-ins that carry a quantized source's codes.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import itemgetter

import mlx.core as mx

from mlxq.synonyms import common_name

Shapes = Mapping[str, tuple[int, ...]]
Tensors = Mapping[str, mx.array]
TensorRule = Callable[[Tensors], mx.array]
"""Makes one tensor from the checkpoint's."""

OTHER_PARTS = re.compile(r"vision|visual|audio|projector|patch_merge|(^|\.)mtp|nextn")
"""Towers, their connectors and multi-token prediction heads."""

_BLOCK = re.compile(r"(.*?)\b(layers|h|blocks)\.(\d+)\.")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.(weight|bias)$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embeddings?|word_embeddings|wte|embed_in)\.weight$")
EXPERT = re.compile(
    r"((?:.*\.)?experts)\.(?:(\d+)\.)?(gate_up|gate|up|down)_proj(?:s\.(\d+))?(?:[._](weight|bias))?"
)


def block_index(name: str) -> int | None:
    """The index of the language model's block that holds a tensor."""
    match = _BLOCK.match(name)
    return int(match[3]) if match and not OTHER_PARTS.search(name) else None


def _outside_blocks(names: Iterable[str], pattern: re.Pattern[str]) -> list[str]:
    return [n for n in names if pattern.search(n) and not _BLOCK.match(n) and not OTHER_PARTS.search(n)]


def head_of(names: Iterable[str]) -> str | None:
    return next((name for name in _outside_blocks(names, _HEAD) if name.endswith("weight")), None)


def embedding_of(names: Iterable[str]) -> str | None:
    return next(iter(_outside_blocks(names, _EMBEDDING)), None)


@dataclass(frozen=True)
class _Root:
    """Where a language model's tensors are: `model.` and `layers`, say."""

    prefix: str
    blocks: str

    @classmethod
    def of(cls, names: Iterable[str]) -> "_Root":
        found = Counter((m[1], m[2]) for n in names if (m := _BLOCK.match(n)) and not OTHER_PARTS.search(n))
        return cls(*found.most_common(1)[0][0]) if found else cls("", "layers")

    def split(self, name: str) -> tuple[str, str]:
        """The block's index or else nothing, and the rest of the name."""
        if (match := _BLOCK.match(name)) and match[1] == self.prefix:
            return match[3], name[match.end() :]
        return "", name.removeprefix(self.prefix)

    def join(self, block: str, rest: str) -> str:
        return f"{self.prefix}{self.blocks}.{block}.{rest}" if block else self.prefix + rest


def embedding_name(names: Iterable[str]) -> str:
    """What the embedding would be called among tensors that lack it."""
    return _Root.of(names).join("", "embed_tokens.weight")


def _taken(name: str) -> TensorRule:
    return lambda tensors: tensors[name]


def _joined(steps: list[TensorRule], join: Callable[[list[mx.array]], mx.array]) -> TensorRule:
    return lambda tensors: join([step(tensors) for step in steps])


def _then(step: TensorRule, change: Callable[[mx.array], mx.array]) -> TensorRule:
    return lambda tensors: change(step(tensors))


def _half(index: int, axis: int, interleaved: bool) -> Callable[[mx.array], mx.array]:
    """Gate (0) or up (1), of a tensor that holds both along `axis`."""
    if interleaved:
        return lambda both: both[..., index::2, :] if axis == -2 else both[..., index::2]
    return lambda both: mx.split(both, 2, axis)[index]


def _stacks(
    stored: dict[tuple[str, str], dict[int | None, str]], shapes: Shapes, wanted: Shapes, interleaved: bool
) -> Iterator[tuple[str, TensorRule]]:
    """One block's experts as [experts, outputs, inputs] stacks, with gate and up apart.

    `stored` gives, by projection and kind, the name of each expert's tensor, or under None of a stack.
    `wanted` has the model's shapes by projection. One of a block's stacks may be square, but not all.
    """
    transposed = False
    for (projection, kind), names in stored.items():
        if kind == "weight" and None in names and (shape := wanted.get(projection.replace("gate_up", "up"))):
            transposed |= shapes[names[None]][-1] != shape[-1]
    for (projection, kind), names in stored.items():
        if None in names:
            step = _taken(names[None])
            step = _then(step, lambda w: w.swapaxes(-1, -2)) if transposed and kind == "weight" else step
        else:
            step = _joined([_taken(names[index]) for index in range(len(names)) if index in names], mx.stack)
        if projection != "gate_up":
            yield f"{projection}_proj.{kind}", step
            continue
        for index, part in enumerate(("gate", "up")):
            yield (
                f"{part}_proj.{kind}",
                _then(step, _half(index, -2 if kind == "weight" else -1, interleaved)),
            )


def _halves(block: str, name: str, known: Mapping[tuple[str, str], str]) -> list[str]:
    """The model's names of gate and up, if it keeps apart what the tensor `name` joins."""
    if not name.endswith("gate_up_proj.weight"):
        return []
    parts = [(block, name.replace("gate_up_proj", part)) for part in ("gate_proj", "up_proj")]
    return [known[part] for part in parts if part in known]


def _recut_convolutions(
    inside: dict[tuple[str, str], TensorRule], size_of: Callable[[str, str], int]
) -> Iterator[tuple[tuple[str, str], TensorRule]]:
    """transformers saves the convolution of queries, keys and values in thirds, whatever their sizes."""
    for block, rest in inside:
        if rest.endswith("linear_attn.q_conv1d.weight"):
            names = [rest.replace("q_conv", f"{part}_conv") for part in "qkv"]
            joined, start = _joined([inside[block, name] for name in names], mx.concatenate), 0
            for name in names:
                yield (
                    (block, name),
                    _then(joined, itemgetter(slice(start, start := start + size_of(block, name)))),
                )


def as_stored(shapes: Shapes) -> dict[str, TensorRule]:
    return {name: _taken(name) for name in shapes}


def arrangements(shapes: Shapes, model: Shapes, interleaved: bool) -> Iterator[dict[str, TensorRule]]:
    """Ways to hand the tensors of `shapes` to `sanitize()`, for a model whose parameters are `model`.

    There are several, because some `sanitize()` tell a raw checkpoint by its names: by experts that are
    stored one by one, or by a missing prefix. `interleaved` is how a joined tensor holds gate and up.
    """
    source, target = _Root.of(shapes), _Root.of(model)
    known = {(block, common_name(rest)): rest for block, rest in map(target.split, model)}
    heads = {name.rpartition(".")[2]: name for name in _outside_blocks(model, _HEAD)}
    outside: dict[str, TensorRule] = {}
    inside: dict[tuple[str, str], TensorRule] = {}
    experts: dict[tuple[str, str], dict[tuple[str, str], dict[int | None, str]]] = defaultdict(dict)
    for name in shapes:
        block, rest = source.split(name)
        if OTHER_PARTS.search(name) and name not in model:
            continue
        if not block and _HEAD.search(name):
            outside[heads.get(name.rpartition(".")[2], name)] = _taken(name)
        elif not name.startswith(source.prefix) or OTHER_PARTS.search(name):
            outside[name] = _taken(name)
        elif (match := EXPERT.fullmatch(common_name(rest))) and (
            block,
            f"{match[1]}.down_proj.weight",
        ) in known:
            index = match[2] or match[4]
            names = experts[block, match[1]].setdefault((match[3], match[5] or "weight"), {})
            names[int(index) if index else None] = name
        elif halves := _halves(block, common_name(rest), known):
            for index, half in enumerate(halves):
                inside[block, half] = _then(_taken(name), _half(index, -2, interleaved=False))
        else:
            inside[block, known.get((block, common_name(rest)), rest)] = _taken(name)
    inside |= dict(_recut_convolutions(inside, lambda *place: model[target.join(*place)][0]))
    stacks: dict[tuple[str, str], TensorRule] = {}
    singles: dict[tuple[str, str], TensorRule] = {}
    for (block, path), stored in experts.items():
        paths = {p: known.get((block, f"{path}.{p}_proj.weight")) for p in ("gate", "up", "down")}
        wanted = {p: model[target.join(block, rest)] for p, rest in paths.items() if rest}
        for tail, step in _stacks(stored, shapes, wanted, interleaved):
            stacks[block, known.get((block, f"{path}.{tail}"), f"{path}.{tail}")] = step
            for index in range(wanted["down"][0]):
                singles[block, f"{path}.{index}.{tail}"] = _then(step, itemgetter(index))
    bare = _Root("", target.blocks)
    for root, layout in [(target, stacks), *[(target, singles)] * bool(singles), (bare, stacks)]:
        yield outside | {root.join(*place): step for place, step in (inside | layout).items()}

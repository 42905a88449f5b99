"""What `plan`, `quantize` and `search` start from: a recipe, a source, and calibration text."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.checkpoint.facts import Config, experts_per_token
from mlxq.checkpoint.source import Source
from mlxq.corpus import tokens
from mlxq.corpus.images import split_images
from mlxq.corpus.records import Document
from mlxq.corpus.selfwritten import continue_windows
from mlxq.device import on_cpu
from mlxq.errors import MlxqError
from mlxq.grid import AFFINE_GROUPS
from mlxq.layout import Layout
from mlxq.progress import Progress, notice
from mlxq.recipe import METHODS, Recipe, bundled_recipes, parse_size, read_recipe
from mlxq.recipe.rules import AS_IS
from mlxq.walk import store
from mlxq.walk.budget import Budget
from mlxq.wording import argument

PathLike = str | os.PathLike[str]
Files = PathLike | Sequence[PathLike]
RecipeLike = PathLike | Mapping[str, Any]

CALIBRATION_TOKENS = 16384
_MOST_DEFAULT_TOKENS = 49152
"""About all of the bundled text."""
_EXPERT_TOKENS = 4096
_DISTIL_TOKENS = 131072
_LARGE_FOR_A_CPU = 500_000_000
"""Weights. Beyond this, a CPU takes hours to write more text than it is given, and to train on it."""
BITS = (2, 3, 4, 5, 6, 8)
"""The widths that have a bundled recipe."""


@dataclass(frozen=True)
class Options:
    """How weights are measured and rounded, as the user asked for it."""

    method: str
    calibration: Files = ()
    calibration_tokens: int | None = None
    max_memory: int | None = None
    """Bytes, or None for what the machine has."""
    distil_tokens: int | None = None
    train_routers: bool = False

    def __post_init__(self) -> None:
        for name in ("calibration_tokens", "distil_tokens"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise MlxqError(f"{argument(name)} is {count}. Give a positive number.")
        if self.method != "distilled" and (self.distil_tokens is not None or self.train_routers):
            unused = argument("train_routers" if self.train_routers else "distil_tokens")
            notice(f"{unused} counts only with {argument('method', 'distilled')}, so it is not used.")


def parse_memory(size: int | str | None) -> int | None:
    if isinstance(size, str):
        return parse_size(size)
    if size is not None and size < 1:
        raise MlxqError(f"{argument('max_memory')} is {size}. Give a size, such as 12GB.")
    return size


def as_list(given: Files) -> list[PathLike]:
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def _with_groups(recipe: Recipe, size: int) -> Recipe:
    """The recipe with groups of `size`, or the largest that fit, in each affine rule that names none."""
    if size not in AFFINE_GROUPS:
        raise MlxqError(
            f"{argument('group_size')} is {size}. Choose from {', '.join(map(str, AFFINE_GROUPS))}."
        )
    rules = [
        rule
        if rule.settings.group_size or rule.settings.bits == AS_IS
        else replace(rule, settings=replace(rule.settings, group_size=size, group_may_shrink=True))
        for rule in recipe.rules
    ]
    return replace(recipe, rules=tuple(rules))


def _choose_recipe(recipe: RecipeLike | None, bits: int | None, group_size: int | None) -> Recipe | None:
    """`bits` stands for the bundled recipe of that width. As in mlx-lm, a group size alone means 4 bits."""
    if recipe is not None and bits is not None:
        raise MlxqError(
            f"{argument('bits')} names a bundled recipe. Give it or {argument('recipe')}, not both."
        )
    if bits is not None and bits not in BITS:
        raise MlxqError(
            f"{argument('bits')} is {bits}. Choose from {', '.join(map(str, BITS))}, "
            f"or give {argument('target_bits')} for a size between them."
        )
    if recipe is None and (bits, group_size) == (None, None):
        return None
    rules = (
        replace(read_recipe(json.loads(bundled_recipes()[f"{int(bits or 4)}bit"])), model=None)
        if recipe is None
        else read_recipe(recipe)
    )
    return rules if group_size is None else _with_groups(rules, group_size)


def open_inputs(
    model: PathLike | None,
    recipe: RecipeLike | None,
    revision: str | None,
    trust_remote_code: bool,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    text_only: bool = False,
    download: bool = True,
) -> tuple[Source, Recipe | None]:
    """The recipe, and the model given or else the recipe's own."""
    rules = _choose_recipe(recipe, bits, group_size)
    if model is None:
        if not rules or not rules.model:
            raise MlxqError(
                "No model was given, and no recipe names one in $model. Give a folder or a Hub id."
            )
        model = rules.model
        notice(f"No model was given, so the recipe's is used: {model}.")
    if rules and rules.model == os.fspath(model) and not Path(model).is_dir():
        revision = revision or rules.revision
    return Source(model, revision, trust_remote_code, text_only, download=download), rules


def choose_method(method: str | None, recipe: Recipe | None) -> str:
    method = method or (recipe.method if recipe else None) or "calibrated"
    if method not in METHODS:
        raise MlxqError(f"There is no method {method!r}. Choose from {', '.join(METHODS)}.")
    return method


@dataclass(frozen=True)
class CalibrationText:
    """The tokens to calibrate on, before the model has written its share."""

    kind: str
    """`bundled`, `self` or `files`."""
    given: mx.array | None
    seeds: mx.array | None
    """Windows for the model to continue."""
    expected: str | None = None
    """The `sha256` that a recipe records of the tokens that it was calibrated on."""
    images: Sequence[Path] = ()
    """The image files that were given with the text."""
    documents: Sequence[list[Document]] = ()
    """All that was read, file by file."""

    @property
    def size(self) -> int:
        return sum(part.size for part in (self.given, self.seeds) if part is not None)

    def fingerprint(self) -> list[Any]:
        return [
            self.kind,
            *(None if part is None else tokens.digest(part) for part in (self.given, self.seeds)),
        ]

    def windows(self, source: Source, folder: Path, budget: Budget, progress: Progress) -> mx.array:
        """All windows [count, length]. What the model writes is kept in `folder` for a later run."""
        parts = [] if self.given is None else [self.given]
        if self.seeds is not None:
            if not (file := store.file_of(folder, "self")).exists():
                store.save_named(file, {"windows": continue_windows(source, self.seeds, budget, progress)})
            parts.append(store.load_named(file)["windows"])
        self.compare(windows := mx.concatenate(parts))
        return windows

    def compare(self, windows: mx.array) -> None:
        if self.expected and self.expected != tokens.digest(windows):
            notice(
                "The calibration tokens are not those that the recipe's $calibration records, so the weights "
                "will differ from its author's. "
                "The text, its length, the tokenizer or the machine has changed."
            )

    def record(self, windows: mx.array) -> dict[str, Any]:
        return {"text": self.kind, "tokens": windows.size, "sha256": tokens.digest(windows)}


def default_tokens(layout: Layout, config: Config, method: str) -> int:
    """How many tokens to calibrate on: more where each expert sees few of them, and before distillation."""
    if method == "distilled":
        return _MOST_DEFAULT_TOKENS
    experts = max((m.shape[0] for m in layout.modules if m.role == "experts" and len(m.shape) > 2), default=0)
    wanted = _EXPERT_TOKENS * (experts // experts_per_token(config))
    return min(max(wanted, CALIBRATION_TOKENS), _MOST_DEFAULT_TOKENS)


def training_tokens(layout: Layout, recipe: Recipe | None, options: Options) -> int:
    """How many tokens to distil on: those asked for, or those that the recipe records, or a default."""
    default = _MOST_DEFAULT_TOKENS if on_cpu() and layout.size > _LARGE_FOR_A_CPU else _DISTIL_TOKENS
    return options.distil_tokens or (recipe.distillation if recipe else {}).get("tokens", default)


def calibration_text(
    source: Source,
    given: Files,
    count: int | None,
    recorded: Mapping[str, Any],
    extra: float = 0,
    default: int = CALIBRATION_TOKENS,
    later: int = 0,
) -> CalibrationText:
    """Read the text that was asked for, or else the text `recorded` in a recipe, or else the bundled one.

    `extra` is the share of tokens to take beyond `count`. `default` is the count where none is given.
    `later` more tokens will be drawn from its `documents`.
    """
    names, images = split_images(as_list(given), folders="vision" in source.parts.roles.values())
    if not names and recorded.get("text") == "files":
        raise MlxqError(
            f"This recipe was calibrated on files of its author's. Give them with {argument('calibration')}, "
            "or remove $calibration from it to use the bundled text."
        )
    own = "self" in names or (not names and recorded.get("text") == "self")
    wanted = int((1 + extra) * (count or recorded.get("tokens", default))) + later
    files = [tokens.read_documents(name, tokens=wanted, skip=set(images)) for name in names if name != "self"]
    tokenizer, length = (
        source.tokenizer,
        tokens.window_length(source.config),
    )
    bundled = [tokens.read_documents(file) for file in tokens.CALIBRATION_FILES]
    if (
        count is None and not own and default > CALIBRATION_TOKENS
    ):  # a text that falls short of it is no fault
        available = len(tokens.token_ids(files or bundled, tokenizer, default))
        default = max(CALIBRATION_TOKENS, min(default, available))
    count = recorded.get("tokens", default) if count is None else count
    count += int(count * extra)
    windows = seeds = None
    if files or not own:
        windows = tokens.to_windows(files or bundled, tokenizer, count // 2 if own else count, length)
        count, length = count - windows.size, windows.shape[1]
    if own:
        seeds = tokens.to_windows(bundled, tokenizer, min(count, tokens.BUNDLED_TOKENS), length)
        seeds = seeds[mx.arange(max(1, count // seeds.shape[1])) % len(seeds)]
    kind = "files" if files else "self" if own else "bundled"
    expected = None if extra else recorded.get("sha256")
    text = CalibrationText(kind, windows, seeds, expected, images, files or bundled)
    if windows is not None and seeds is None:
        text.compare(windows)
    return text

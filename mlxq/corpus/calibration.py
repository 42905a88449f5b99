"""The text that a run calibrates on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import mlx.core as mx

from mlxq.arguments import Files, as_list
from mlxq.corpus import tokens
from mlxq.corpus.images import split_images
from mlxq.corpus.records import Document
from mlxq.corpus.selfwritten import continue_windows
from mlxq.errors import MlxqError
from mlxq.layout import Layout
from mlxq.progress import Progress, notice
from mlxq.source.checkpoint import Source
from mlxq.source.facts import Config, experts_per_token, window_length
from mlxq.walk import store
from mlxq.walk.budget import Resources
from mlxq.wording import argument

CALIBRATION_TOKENS = 16384


MOST_DEFAULT_TOKENS = 49152
"""About all of the bundled text."""


_EXPERT_TOKENS = 4096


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

    def windows(self, source: Source, resources: Resources, progress: Progress) -> mx.array:
        """All windows [count, length]. What the model writes is kept in `folder` for a later run."""
        parts = [] if self.given is None else [self.given]
        if self.seeds is not None:
            if not (file := store.file_of(cast(Path, resources.folder), "self")).exists():
                store.save_named(
                    file, {"windows": continue_windows(source, self.seeds, resources.budget, progress)}
                )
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


def default_tokens(layout: Layout, config: Config) -> int:
    """How many tokens to calibrate on: more where each expert sees few of them."""
    experts = max((m.shape[0] for m in layout.modules if m.role == "experts" and len(m.shape) > 2), default=0)
    wanted = _EXPERT_TOKENS * (experts // experts_per_token(config))
    return min(max(wanted, CALIBRATION_TOKENS), MOST_DEFAULT_TOKENS)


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
        window_length(source.config),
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

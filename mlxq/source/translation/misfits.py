"""Why weights do not fit the model that mlx-lm builds: a damaged download, or a variant that it lacks."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from mlxq.errors import MlxqError
from mlxq.source.facts import Config, text_config
from mlxq.source.translation.names import Shapes, Tensors, block_index, embedding_of
from mlxq.wording import command


def _blocks_by_kind(names: Iterable[str]) -> dict[str, set[int | None]]:
    """For each name without its numbers, the blocks that have it."""
    found = defaultdict(set)
    for name in names:
        found[re.sub(r"\d+", "", name)].add(block_index(name))
    return found


def _part(kind: str) -> str:
    """The attention, MLP or norm of a block that holds a kind of tensor."""
    return kind.partition("..")[2].partition(".")[0]


@dataclass(frozen=True)
class Misfit:
    expected: Shapes
    found: Shapes = field(default_factory=dict)
    error: str | None = None
    """What `sanitize()` raised, if it gave no weights at all."""

    @classmethod
    def between(cls, weights: Tensors, expected: Shapes) -> "Misfit":
        return cls(expected, {name: array.shape for name, array in weights.items()})

    @property
    def _missing(self) -> list[str]:
        return [name for name in self.expected if name not in self.found]

    @property
    def _spare(self) -> list[str]:
        return [name for name in self.found if name not in self.expected]

    @property
    def _misshapen(self) -> list[str]:
        return [name for name, shape in self.found.items() if self.expected.get(name, shape) != shape]

    @property
    def count(self) -> float:
        return math.inf if self.error else len(self._missing) + len(self._spare) + len(self._misshapen)

    def _examples(self) -> str:
        kinds = (
            [f"{name} is missing" for name in self._missing],
            [f"mlx-lm's model has no place for {name}" for name in self._spare],
            [
                f"{name} is {list(self.found[name])} where {list(self.expected[name])} is expected"
                for name in self._misshapen
            ],
        )
        shown = [line for lines in kinds for line in lines[:2]]
        return self.error or "; ".join(shown) + "; and more" * (len(shown) < self.count)

    def _ignored_setting(self, config: Config, read: Container[str]) -> str | None:
        """A list by layer that mlx-lm does not read, and that marks the very layers that misfit."""
        built = _blocks_by_kind(self.expected)
        # Where mlx-lm builds a part of the block in two ways, it has another setting for that.
        varied = {
            _part(kind) for kind, layers in built.items() if layers != set().union(*built.values()) - {None}
        }
        misfits = _blocks_by_kind([*self._missing, *self._spare, *self._misshapen])
        kinds = [layers for kind, layers in misfits.items() if _part(kind) not in varied]
        for key, values in text_config(config).items():
            if key in read or not isinstance(values, list):
                continue
            for value in values:
                marked = {layer for layer, other in enumerate(values) if other == value}
                if marked in kinds and len(marked) < len(values) == text_config(config).get(
                    "num_hidden_layers"
                ):
                    return f'it ignores "{key}", which makes some layers {value!r}'
        return None

    def _ignored_size(self, config: Config, read: Container[str]) -> str | None:
        """A size that mlx-lm does not read, and that gives every misfit its width, alone or for each head."""
        sizes = {key: value for key, value in text_config(config).items() if type(value) is int}
        counts = {1, *(value for key, value in sizes.items() if key.endswith("heads"))}
        widths = [set(self.found[name]) - set(self.expected[name]) for name in self._misshapen]
        for key, size in sizes.items():
            explains = any(widths) and all(width <= {size * count for count in counts} for width in widths)
            if explains and key not in read and key.endswith(("_dim", "_size", "_rank")):
                return f'it ignores "{key}"'
        return None

    def _is_regular(self) -> bool:
        """Whether this is a whole model of the same size, in which each kind of tensor is there or is not."""
        blocks = ({block_index(name) for name in names} for names in (self.expected, self.found))
        embedding = embedding_of(self.expected)
        held = _blocks_by_kind(name for name in self.expected if name in self.found)
        lacking = _blocks_by_kind(self._missing)
        return (
            next(blocks) == next(blocks)
            and embedding not in self._misshapen
            and not (self._misshapen and not self._missing and not self._spare)
            and not any(None in layers for layers in lacking.values())
            and (bool(self._spare) or not held.keys() & lacking.keys())
        )

    def _is_renamed(self) -> bool:
        """Whether the shapes are the model's, and only names differ."""
        return sorted(self.found.values()) == sorted(self.expected.values()) and not self._misshapen

    def refusal(self, folder: Path, config: Config, read: Container[str]) -> MlxqError:
        """`read` holds the keys of `config` that mlx-lm reads."""
        setting = (
            None if self.error else self._ignored_setting(config, read) or self._ignored_size(config, read)
        )
        if setting or self._is_regular() or self._is_renamed():
            cause = f"{setting}, so {self._examples()}" if setting else self._examples()
            return MlxqError(
                f"{folder} is a variant of {config['model_type']!r} that mlx-lm cannot build: {cause}. "
                f"Upgrade mlx-lm, or use {command('export')}, which needs no architecture."
            )
        return MlxqError(
            f"The weights in {folder} do not fit its config.json: {self._examples()}. "
            "Check that both come from the same model."
        )

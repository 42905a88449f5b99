"""Whether the head is the embedding. The flag and the stored tensors can disagree either way."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from mlxq.errors import MlxqError
from mlxq.source.facts import Config, text_config
from mlxq.source.translation.names import Tensors, embedding_name, embedding_of, head_of
from mlxq.source.translation.settings import TIE

Same = Callable[[str, str], bool | None]
"""Whether two stored tensors hold the same values, or None if they are not downloaded."""


@dataclass(frozen=True)
class Tie:
    tied: bool | None
    """The flag for mlx-lm, or None to leave the config as it is."""
    drop: str | None = None
    """A stored head that only repeats the embedding."""
    copy: tuple[str, str] | None = None
    """A stored tensor and another name for it: the embedding as a head, where mlx-lm cannot tie."""
    note: str | None = None

    def apply(self, tensors: Tensors) -> dict[str, mx.array]:
        kept = {name: array for name, array in tensors.items() if name != self.drop}
        return kept | {self.copy[1]: tensors[self.copy[0]]} if self.copy else kept


def ties(
    folder: Path,
    stated: Config,
    flag: bool | None,
    tensors: Tensors,
    same: Same,
    has_head: Callable[[], bool],
) -> Iterator[Tie]:
    """The choices that compute what transformers does, the smallest first.

    `flag` is the config's after defaults, and `has_head` says whether mlx-lm can untie this architecture.
    """
    head, embedding = head_of(tensors), embedding_of(tensors)
    note: str | None
    if not embedding:
        yield Tie(flag)
        if head and flag:  # of two tensors that share memory, safetensors may keep either
            yield Tie(True, drop=head, copy=(head, embedding_name(tensors)))
            yield Tie(False, copy=(head, embedding_name(tensors)))
        return
    if not head:
        note = f"{TIE} is false, but no head is stored, so the embedding serves as the head."
        if not flag:
            yield Tie(flag)
        yield Tie(True, note=note if flag is False else None)
        yield Tie(False, copy=(embedding, "lm_head.weight"), note=note if flag is False else None)
        return
    can_untie = has_head()
    if flag is False and can_untie:
        yield Tie(False)
        return
    claimed, note = bool(stated.get(TIE, text_config(stated).get(TIE))), None
    if (equal := same(head, embedding)) is None:
        equal = claimed or not can_untie
        note = f"{head} is not downloaded yet, and is taken to repeat the embedding." if equal else None
    if equal:
        yield Tie(True, drop=head, note=note)
    elif not can_untie:
        raise MlxqError(
            f"{folder}: {head} differs from the embedding, but mlx-lm runs this architecture only as if "
            f"{TIE} were true, and would give other logits. "
            "Use another runtime, or remove that tensor if it is stale."
        )
    note = f"{TIE} is true, but {head} differs from the embedding. Both are kept, as transformers keeps them."
    yield Tie(False, note=note if claimed and not equal else None)

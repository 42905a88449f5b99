"""The scores of a ladder's folders, and their place in each other's cards."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxq.arguments import Files
from mlxq.errors import MlxqError
from mlxq.evaluation.folders import compare, evaluation_windows, open_folder, save_evaluation
from mlxq.evaluation.quality import plainly_rounded
from mlxq.output.card import family
from mlxq.output.card.file import EVALUATION, FAMILY
from mlxq.output.report import read_report
from mlxq.output.workspace import disk_faults
from mlxq.progress import Progress
from mlxq.source.checkpoint import Source
from mlxq.source.opening import LazyModel
from mlxq.source.tensors import read_json
from mlxq.wording import argument, size_text

SavedFigures = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Rung:
    """One finished size of a ladder. The figures are those of `evaluate`."""

    folder: Path
    target: str
    nbytes: int
    bits_per_weight: float
    kl: float
    kl_stderr: float
    top1: float
    plain_kl: float
    """The KL of `mx.quantize` on the same grids, which gives the same size."""
    url: str | None = None
    """Where it was published."""

    def __repr__(self) -> str:
        return f"<Rung {self.folder.name}: {size_text(self.nbytes)}, KL {self.kl:.4f}>"


@dataclass(frozen=True)
class Member:
    """A finished folder, what it was made for, and the repo that it will have."""

    folder: Path
    target: str
    repo: str | None


@dataclass(frozen=True)
class Family:
    source: Source
    text: Files
    windows: int
    max_memory: int | None
    digest: str
    """Of the tokens. A folder keeps it beside its scores, so that a later run need not repeat them."""

    @classmethod
    def prepare(cls, source: Source, text: Files, windows: int, max_memory: int | None) -> "Family":
        """Read the text, so that a faulty one stops before the slow work."""
        if windows < 1:
            raise MlxqError(f"{argument('windows')} is {windows}. Give 1 or more.")
        tokens = json.dumps(evaluation_windows(source, text, windows))
        return cls(source, text, windows, max_memory, hashlib.sha256(tokens.encode()).hexdigest())

    def _saved(self, folder: Path) -> tuple[SavedFigures, SavedFigures] | None:
        with suppress(MlxqError, LookupError, TypeError, StopIteration):
            saved = read_json(folder / FAMILY)
            own = next(rung for rung in saved["rungs"] if rung["folder"] == saved["this"])
            if own["scored_on"] == self.digest and (folder / EVALUATION).exists():
                return family.figures(own["result"]), family.figures(own["plain"])
        return None

    def _score(
        self, folders: Sequence[Path], progress: Progress
    ) -> dict[Path, tuple[SavedFigures, SavedFigures]]:
        """The figures of each folder, and of plain rounding at its size, from one pass of the source."""
        source, models, scores = self.source, dict[str, LazyModel](), {}
        for folder in folders:
            models[folder.name] = open_folder(folder, source.trust_remote_code).lazy
            models[f"Plain rounding for {folder.name}"] = plainly_rounded(source, read_report(folder))
        found = compare(
            source,
            models,
            text=self.text,
            windows=self.windows,
            max_memory=self.max_memory,
            progress=progress,
        )
        for folder in folders:
            report = read_report(folder)
            size = {
                "folder": folder.name,
                "bytes": report["bytes"],
                "bits_per_weight": report["bits_per_weight"],
            }
            scores[folder] = size | found[folder.name], size | found[f"Plain rounding for {folder.name}"]
            with disk_faults(folder):
                save_evaluation(folder, scores[folder][0] | {"plain_kl": scores[folder][1]["kl"]})
        return scores

    def describe(self, members: Sequence[Member], progress: Progress) -> list[Rung]:
        """Score the members that have no scores on this text, and list them all in each one's card."""
        scores = {member.folder: saved for member in members if (saved := self._saved(member.folder))}
        if unscored := [member.folder for member in members if member.folder not in scores]:
            scores |= self._score(unscored, progress)
        rows, rungs = [], []
        for member in members:
            result, plain = scores[member.folder]
            rows.append(
                family.LadderRow(
                    folder=member.folder.name,
                    repo=member.repo,
                    target=member.target,
                    result=result,
                    plain=plain,
                    scored_on=self.digest,
                )
            )
            figures = {key: result[key] for key in ("bits_per_weight", "kl", "kl_stderr", "top1")}
            rungs.append(Rung(member.folder, member.target, result["bytes"], **figures, plain_kl=plain["kl"]))
        if members:
            with disk_faults(members[0].folder.parent):
                family.write_family([member.folder for member in members], rows)
        return rungs

"""The table and the plot of a ladder's models, in the card of each."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from mlxq.disk import scratch_folder, write_atomically
from mlxq.output.card.file import FAMILY, write_card
from mlxq.output.card.plot import plot_evaluations
from mlxq.output.card.quality import FAMILY_PLOT

_FIGURES = ("bytes", "bits_per_weight", "kl", "kl_stderr", "top1", "tokens", "text")


class LadderRow(TypedDict):
    folder: str
    repo: str | None
    target: str
    """What it was made for, such as `4.5 bits` or `24GB`."""
    result: Mapping[str, Any]
    """Its figures, as `evaluate` gives them."""
    plain: Mapping[str, Any] | None
    """Those of plain rounding at about the same size."""
    scored_on: NotRequired[str]
    """A hash of the tokens."""


def figures(result: Mapping[str, Any]) -> dict[str, Any]:
    """What the table and the plot show of an evaluation."""
    return {key: result[key] for key in _FIGURES}


def write_family(folders: Sequence[Path], rungs: Sequence[LadderRow]) -> None:
    """Put `rungs` into each folder, which has the name of one of them, and refresh its card."""
    stored = [
        {**r, "result": figures(r["result"]), "plain": r["plain"] and figures(r["plain"])} for r in rungs
    ]
    with scratch_folder() as scratch:
        named = [{**rung["result"], "folder": rung["folder"], "kl_by_position": None} for rung in rungs]
        plot_evaluations(named, file := Path(scratch, FAMILY_PLOT), [p for r in rungs if (p := r["plain"])])
        picture = file.read_bytes()
    for folder in folders:
        family = {"this": folder.name, "rungs": stored}
        write_atomically(folder / FAMILY_PLOT, picture)
        write_atomically(folder / FAMILY, (json.dumps(family, indent=1) + "\n").encode())
        write_card(folder)

"""What a walk may use: memory, a folder and other machines."""

from dataclasses import dataclass
from pathlib import Path

from mlxq.walk.budget import Budget
from mlxq.walk.ranks import Ranks


@dataclass(frozen=True)
class Resources:
    budget: Budget
    folder: Path | None = None
    """Where hidden states go past the budget. With None, the system's temporary folder."""
    ranks: Ranks = Ranks()  # noqa: RUF009

"""The types and parsers of arguments that several public functions take."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

PathLike = str | os.PathLike[str]
Files = PathLike | Sequence[PathLike]
RecipeLike = PathLike | Mapping[str, Any]


def as_list(given: Files) -> list[PathLike]:
    return [given] if isinstance(given, str | os.PathLike) else list(given)

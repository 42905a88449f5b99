"""How the library speaks without printing: notices go to a logger, progress to a callback."""

import logging
from collections.abc import Callable

Progress = Callable[[str, float, float], None]
"""Called with the name of a stage, the work done in it and its total."""

log = logging.getLogger("mlxq")


def notice(message: str) -> None:
    """Tell the user of something that was dropped, assumed or done another way."""
    log.warning("%s", message)


def silent(stage: str, done: float, total: float) -> None:
    """The default `Progress`."""

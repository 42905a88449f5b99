"""The exceptions that mlxq raises on purpose."""


class MlxqError(Exception):
    """A fault that the user can fix. The message names the file or module, the cause and the remedy."""


class SourceError(MlxqError):
    """The same inputs would fail the same way, so unfinished work on them is not worth keeping."""

"""The one exception that mlxq raises on purpose."""


class MlxqError(Exception):
    """A fault that the user can mend. The message names the file or module, the cause and the remedy."""

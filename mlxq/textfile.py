"""The text of a file."""

import json
import os

from mlxq.errors import MlxqError


def decode_text(data: bytes, name: object) -> str:
    """UTF-8, UTF-16 or UTF-32 as text, with no byte order mark. `name` is for the message."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise MlxqError(
            f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not {error.encoding.upper()} "
            "text. If this is a text file, save it as UTF-8."
        ) from None


def read_text(path: str | os.PathLike[str], limit_bytes: int) -> str:
    """The text of a file or pipe, with `\\n` line ends."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit_bytes + 1)
    except FileNotFoundError:
        raise MlxqError(f"{path}: no such file. Check the path.") from None
    except IsADirectoryError:
        raise MlxqError(f"{path} is a folder. Name a file in it.") from None
    except OSError as error:
        raise MlxqError(f"{path} cannot be read: {error.strerror}. Check the path and its rights.") from None
    if len(data) > limit_bytes:
        raise MlxqError(f"{path} is larger than the limit of {limit_bytes:,} bytes. Give a smaller file.")
    # Padding and the DOS end-of-file mark are not part of the text.
    text = decode_text(data, path).lstrip("\ufeff").rstrip("\0\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")

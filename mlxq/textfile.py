"""The text of a file."""

import codecs
import io
import json
import os
from collections.abc import Iterator

from mlxq.errors import MlxqError

_READ_BYTES = 1 << 20


def _undecodable(error: UnicodeDecodeError, name: object, lines: int = 0) -> MlxqError:
    line = lines + error.object[: error.start].count(b"\n") + 1
    return MlxqError(
        f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not {error.encoding.upper()} "
        "text. If this is a text file, save it as UTF-8."
    )


def decode_text(data: bytes, name: object) -> str:
    """UTF-8, UTF-16 or UTF-32 as text, with no byte order mark. `name` is for the message."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise _undecodable(error, name) from None


def text_pieces(path: str | os.PathLike[str], characters: int) -> Iterator[str]:
    """The text of a file or pipe, `characters` at a time, with `\\n` line ends."""
    lines, text = 0, ""
    try:
        with open(path, "rb") as file:
            data = file.read(_READ_BYTES)
            decoder = io.IncrementalNewlineDecoder(
                codecs.getincrementaldecoder(json.detect_encoding(data))(), True
            )
            new = decoder.decode(data).lstrip("\ufeff")
            while data:
                lines, text = lines + new.count("\n"), text + new
                while len(text) > characters:
                    yield text[:characters]
                    text = text[characters:]
                new = decoder.decode(data := file.read(_READ_BYTES), final=not data)
            yield (text + new).rstrip("\0\x1a")  # padding and the DOS end-of-file mark are no text
    except UnicodeDecodeError as error:
        raise _undecodable(error, path, lines) from None
    except FileNotFoundError:
        raise MlxqError(f"{path}: no such file. Check the path.") from None
    except IsADirectoryError:
        raise MlxqError(f"{path} is a folder. Name a file in it.") from None
    except OSError as error:
        raise MlxqError(f"{path} cannot be read: {error.strerror}. Check the path and its rights.") from None


def read_text(path: str | os.PathLike[str], limit: int) -> str:
    """The whole text of a file or pipe that has at most `limit` characters."""
    text = next(text_pieces(path, limit + 1), "")
    if len(text) > limit:
        raise MlxqError(f"{path} is larger than the limit of {limit:,} characters. Give a smaller file.")
    return text

"""Decode a text file as people's editors save it."""

import codecs
import os

from mlxq.errors import MlxqError

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(path: str | os.PathLike[str], limit_bytes: int) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with no byte order mark and with `\\n` line ends."""
    try:
        with open(path, "rb") as file:
            # Read in pieces: a pipe has no size to ask for, and one read would allocate the whole limit.
            data = bytearray()
            while len(data) <= limit_bytes and (piece := file.read(1 << 20)):
                data += piece
    except FileNotFoundError:
        raise MlxqError(f"{path}: no such file. Check the path.") from None
    except IsADirectoryError:
        raise MlxqError(f"{path} is a folder. Name a file in it.") from None
    except OSError as error:
        raise MlxqError(f"{path} cannot be read: {error.strerror}. Check the path and its rights.") from None
    if len(data) > limit_bytes:
        raise MlxqError(f"{path} is larger than the limit of {limit_bytes:,} bytes. Give a smaller file.")

    encoding = _encoding(bytes(data[:4096]))
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise MlxqError(
            f"{path}, line {line}: byte 0x{data[error.start]:02x} is not {encoding.upper()} text. "
            "If this is a text file, save it as UTF-8."
        ) from None
    # Padding and the DOS end-of-file mark are not part of the text.
    text = text.lstrip("\ufeff").rstrip("\0\x1a")
    if "\0" in text:
        raise MlxqError(f"{path} holds binary data, not text. If this is a text file, save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if b"\0" not in head.rstrip(b"\0") and len(head) > 4:
        return "utf-8"
    # With no mark, the high bytes of spaces, digits and line ends give the width and the order away.
    zeros = [head[lane::4].count(0) for lane in range(4)]
    units = len(head) // 4
    if units and zeros[3] == units and zeros[2] > units / 2:
        return "utf-32-le"
    if units and zeros[0] == units and zeros[1] > units / 2:
        return "utf-32-be"
    even, odd = zeros[0] + zeros[2], zeros[1] + zeros[3]
    if odd > 2 * even:
        return "utf-16-le"
    return "utf-16-be" if even > 2 * odd else "utf-8"

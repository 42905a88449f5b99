"""The documents of a file, a folder or a data set of the Hub."""

import json
import os
import re
from collections.abc import Container, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

from mlxq.corpus import tables
from mlxq.corpus.records import FIELDS, Document, is_turn, to_document
from mlxq.errors import MlxqError
from mlxq.progress import notice
from mlxq.textfile import text_pieces

_MOST_CHARACTERS = 64_000_000
"""What is read of a table, a folder or a data set, which may hold terabytes: some 16 million tokens."""

_LEAST_KEPT = 4_000_000
_TOKEN_CHARACTERS = 16
"""More than a token of ordinary text has."""

_PIECE = 1 << 16
"""Characters of a text that is too long to be one document."""

_RECORD_CHARACTERS = 1 << 23
"""A list that is longer is read record by record, and no record may be."""

_JSON_LINES = (".jsonl", ".ndjson")
_FILE_SUFFIXES = (".txt", ".md", ".csv", ".json", *_JSON_LINES, *tables.SUFFIXES)
_OPENINGS = tuple(f'{{"{field}"' for field in FIELDS)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:]*){0,2}", re.ASCII)


_BETWEEN_RECORDS = re.compile(r"[ \t\n,\ufeff]*")


def _json_values(pieces: Iterator[str], path: Path) -> Iterator[tuple[Any, int]]:
    """JSON values one after another, on one line each or several, each with the line that it starts on."""
    decoder, text, position, line, in_list = json.JSONDecoder(strict=False), "", 0, 1, False
    while True:
        start = cast(re.Match[str], _BETWEEN_RECORDS.match(text, position)).end()
        line, position = line + text.count("\n", position, start), start
        if in_list and text.startswith("]", start):
            position, in_list = start + 1, False
            continue
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            too_long = len(text) - start > _RECORD_CHARACTERS
            if too_long and text[start] == "[" and not in_list:
                position, in_list = start + 1, True
            elif not too_long and (more := "".join(islice(pieces, 1 + (len(text) - start) // _PIECE))):
                text, position = text[start:] + more, 0
            elif start == len(text) and not in_list:
                return
            else:
                raise _not_json(error, path, line, text[start:]) from None
            continue
        yield value, line
        line += text.count("\n", start, position)


def _not_json(error: Exception, path: Path, line: int, text: str) -> MlxqError:
    """`text` starts at the faulty record. One that is cut short is noticed only where the next one begins."""
    known = isinstance(error, json.JSONDecodeError)
    noticed = line + text.count("\n", 0, error.pos - len(error.doc) + len(text)) if known else line  # type: ignore[attr-defined]
    line = noticed if text.startswith("[") else line
    where = "" if noticed == line else f", at line {noticed}"
    return MlxqError(
        f"{path}, line {line} is not JSON ({getattr(error, 'msg', 'too deep or too long')}{where}). "
        "Fix it, or name the file .txt if it is plain text."
    )


def _json_documents(pieces: Iterator[str], path: Path) -> Iterator[Document]:
    for value, line in _json_values(pieces, path):
        if isinstance(value, list) and not (value and is_turn(value[0])):
            for number, record in enumerate(value, 1):
                yield to_document(record, f"{path}, line {line}, record {number} of the list")
        else:
            yield to_document(value, f"{path}, line {line}")


def _file_documents(path: Path, characters: int) -> Iterator[Document]:
    """A plain text is one document, or several if it is longer than `characters`."""
    if path.suffix.lower() in tables.SUFFIXES and path.exists():
        yield from tables.table_documents(path)
        return
    pieces = text_pieces(path, _PIECE)
    head = [next(pieces)]
    if path.suffix.lower() in (".json", *_JSON_LINES) or "".join(head[0][:200].split()).startswith(_OPENINGS):
        yield from _json_documents(chain(head, pieces), path)
    elif len(head := [*head, *islice(pieces, characters // _PIECE)]) <= characters // _PIECE:
        yield {"text": "".join(head)}
    else:
        yield from ({"text": piece} for piece in chain(head, pieces))


def visible_files(folder: Path) -> list[Path]:
    """The files at any depth, by name, less what is hidden."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return [folder / name for name in names if not re.search(r"(^|/)(\.|__MACOSX/|__pycache__/)", name)]


def _length(document: Document) -> int:
    return len(document.get("text") or str(document.get("messages")))


def _sample(documents: Iterable[Document], characters: int) -> list[Document]:
    """All documents with text, or every second, fourth and so on, to stay within `characters`."""
    kept, size, stride = list[Document](), 0, 1
    for number, document in enumerate(d for d in documents if d.get("messages") or d.get("text", "").strip()):
        if number % stride == 0:
            kept.append(document)
            size += _length(document)
        if size > characters and len(kept) > 1:
            kept, stride = kept[::2], 2 * stride
            size = sum(map(_length, kept))
    return kept


def _opening(documents: Iterable[Document], name: object) -> Iterator[Document]:
    characters = 0
    for number, document in enumerate(documents):
        if characters > _MOST_CHARACTERS:
            notice(f"Using the first {number:,} records of {name}, which are text enough.")
            return
        characters += _length(document)
        yield document


def _folder_documents(folder: Path, characters: int, skip: Container[Path]) -> Iterator[Document]:
    """A folder also holds pictures and settings, so only a file made for records has to be readable."""
    left_out = []
    try:
        for path in visible_files(folder):
            if path in skip:
                continue
            if path.suffix.lower() in (*_JSON_LINES, *tables.SUFFIXES):
                yield from _file_documents(path, characters)
                continue
            try:
                yield from _sample(_file_documents(path, characters), characters)
            except MlxqError as error:
                left_out.append((path.relative_to(folder).as_posix(), error))
    finally:
        if left_out:
            listed = ", ".join(name for name, _ in left_out[:5]) + ", ..." * (len(left_out) > 5)
            notice(f"Leaving out {len(left_out)} of the files in {folder} ({listed}). {left_out[0][1]}")


def _is_hub_id(name: str | os.PathLike[str]) -> bool:
    """Not for what looks like a mistyped path, whose name should not be sent anywhere."""
    return (
        isinstance(name, str)
        and bool(_HUB_ID.fullmatch(name))
        and not name.lower().endswith(_FILE_SUFFIXES)
        and not os.path.exists(name.partition("/")[0])
    )


def read_documents(
    name: str | os.PathLike[str],
    *,
    tokens: int | None = None,
    held_out: bool = False,
    skip: Container[Path] = (),
) -> list[Document]:
    """A text file as one document; the records of a JSONL, JSON, Parquet or Arrow file; those of every file
    in a folder; or those of `owner/name[:subset[:split]]` on the Hub, by default its training split or,
    with `held_out`, its test split. `skip` holds files of a folder that have another use.

    Of a text that is far longer than `tokens` tokens, an even sample is kept.
    """
    path = Path(os.path.expanduser(name))
    characters = _MOST_CHARACTERS if tokens is None else max(_LEAST_KEPT, _TOKEN_CHARACTERS * tokens)
    if _is_hub_id(name):
        found = tables.hub_documents(str(name), ("test", "valid") if held_out else ("train",))
    else:
        found = (
            _folder_documents(path, characters, skip) if path.is_dir() else _file_documents(path, characters)
        )
    is_text_file = path.is_file() and path.suffix.lower() not in tables.SUFFIXES
    if not (documents := _sample(found if is_text_file else _opening(found, name), characters)):
        raise MlxqError(f"{name} holds no text. Give a file that does.")
    return documents

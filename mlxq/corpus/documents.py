"""The documents of a file, a folder or a data set of the Hub."""

import json
import os
import re
from collections.abc import Container, Iterator
from pathlib import Path

from mlxq.corpus import tables
from mlxq.corpus.records import FIELDS, Document, is_turn, to_document
from mlxq.errors import MlxqError
from mlxq.progress import notice
from mlxq.textfile import read_text

_FILE_BYTES = 1 << 30
_MOST_CHARACTERS = 64_000_000
"""What is read of a table, a folder or a data set, which may hold terabytes: some 16 million tokens."""

_JSON_LINES = (".jsonl", ".ndjson")
_FILE_SUFFIXES = (".txt", ".md", ".csv", ".json", *_JSON_LINES, *tables.SUFFIXES)
_OPENINGS = tuple(f'{{"{field}"' for field in FIELDS)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:]*){0,2}", re.ASCII)


def _json_documents(text: str, path: Path) -> Iterator[Document]:
    """JSON values one after another, on one line each or several, or an array of them."""
    decoder, position, line = json.JSONDecoder(strict=False), 0, 1
    while position < len(text):
        end = position + 1
        if text[position] not in " \t\n,\ufeff":
            try:
                value, end = decoder.raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                # A record that is cut short is noticed only where the next one begins.
                noticed, cause = getattr(error, "lineno", line), getattr(error, "msg", "too deep or too long")
                line = noticed if text[position] == "[" else line
                where = "" if noticed == line else f", at line {noticed}"
                raise MlxqError(
                    f"{path}, line {line} is not JSON ({cause}{where}). "
                    "Fix it, or name the file .txt if it is plain text."
                ) from None
            if isinstance(value, list) and not (value and is_turn(value[0])):
                for number, record in enumerate(value, 1):
                    yield to_document(record, f"{path}, line {line}, record {number} of the list")
            else:
                yield to_document(value, f"{path}, line {line}")
        line += text.count("\n", position, end)
        position = end


def _file_documents(path: Path) -> Iterator[Document]:
    if path.suffix.lower() in tables.SUFFIXES and path.exists():
        yield from tables.table_documents(path)
        return
    text = read_text(path, _FILE_BYTES)
    if path.suffix.lower() in (".json", *_JSON_LINES) or "".join(text[:200].split()).startswith(_OPENINGS):
        yield from _json_documents(text, path)
    else:
        yield {"text": text}


def visible_files(folder: Path) -> list[Path]:
    """The files at any depth, by name, less what is hidden."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return [folder / name for name in names if not re.search(r"(^|/)(\.|__MACOSX/|__pycache__/)", name)]


def _folder_documents(folder: Path, skip: Container[Path]) -> Iterator[Document]:
    """A folder also holds pictures and settings, so only a file made for records has to be readable."""
    left_out = []
    try:
        for path in visible_files(folder):
            if path in skip:
                continue
            if path.suffix.lower() in (*_JSON_LINES, *tables.SUFFIXES):
                yield from _file_documents(path)
                continue
            try:
                yield from list(_file_documents(path))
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
    name: str | os.PathLike[str], *, held_out: bool = False, skip: Container[Path] = ()
) -> list[Document]:
    """A text file as one document; the records of a JSONL, JSON, Parquet or Arrow file; those of every file
    in a folder; or those of `owner/name[:subset[:split]]` on the Hub, by default its training split or,
    with `held_out`, its test split. `skip` holds files of a folder that have another use.
    """
    path = Path(os.path.expanduser(name))
    if _is_hub_id(name):
        found = tables.hub_documents(str(name), ("test", "valid") if held_out else ("train",))
    else:
        found = _folder_documents(path, skip) if path.is_dir() else _file_documents(path)
    whole = path.is_file() and path.suffix.lower() not in tables.SUFFIXES  # it is in memory already
    documents, characters = list[Document](), 0
    for document in found:
        if characters > _MOST_CHARACTERS and not whole:
            notice(f"Using the first {len(documents):,} records of {name}, which are text enough.")
            break
        if document.get("messages") or document.get("text", "").strip():
            documents.append(document)
            characters += len(document.get("text") or str(document["messages"]))
    if not documents:
        raise MlxqError(f"{name} holds no text. Give a file that does.")
    return documents

"""Rows of Parquet and Arrow files and of Hub data sets, through the extra `datasets`."""

import importlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mlxq.corpus.records import FIELDS, Document, to_document
from mlxq.errors import MlxqError
from mlxq.progress import notice
from mlxq.wording import summary

_PARQUET = (".parquet", ".pq")
SUFFIXES = (*_PARQUET, ".arrow", ".arrows", ".feather", ".ipc")


def _extra(module: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MlxqError(f'{needed_for} needs the datasets library: pip install "mlxq[datasets]".') from error


def _without_nulls(value: Any) -> Any:
    """Drop null fields, which a table adds and a chat template would take as present."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _documents(rows: Iterable[dict[str, Any]], name: object) -> Iterator[Document]:
    for number, row in enumerate(rows, 1):
        record = _without_nulls(row)
        if row.get("text", "") is None:
            record = record if set(record) & set(FIELDS) else {}
        if record:
            yield to_document(record, f"{name}, row {number}")


def table_documents(path: Path) -> Iterator[Document]:
    """Read as they are needed, since a file may be larger than memory."""
    arrow = _extra("pyarrow", str(path))
    try:
        with path.open("rb") as file:
            if path.suffix.lower() in _PARQUET:
                batches = _extra("pyarrow.parquet", str(path)).ParquetFile(file).iter_batches(1024)
            elif file.peek(6).startswith(b"ARROW1"):  # Arrow has a format for files, and one for streams
                reader = arrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = arrow.ipc.open_stream(file)
            yield from _documents((row for batch in batches for row in batch.to_pylist()), path)
    except (OSError, arrow.ArrowException) as error:
        raise MlxqError(f"{path} cannot be read ({summary(error)}). Check it, or get it again.") from error


def hub_documents(name: str, preferred: tuple[str, ...]) -> Iterator[Document]:
    """Stream `owner/name[:subset[:split]]`. With no split, the first that starts as one of `preferred`."""
    repo, subset, split = (*name.split(":"), "", "")[:3]
    datasets = _extra("datasets", f"There is no file {name}. As a data set of the Hub, it")
    try:
        splits = datasets.load_dataset(repo, subset or None, streaming=True)
        if not split:
            split = next(
                (s for start in preferred for s in splits if s.startswith(start)), next(iter(splits))
            )
            if len(splits) > 1:
                notice(f"Reading the split {split} of {repo}. Name another as {repo}:{subset}:SPLIT.")
        if split not in splits:
            raise MlxqError(f"{repo} has no split {split}. Choose from {', '.join(splits)}.")
        yield from _documents(splits[split], name)
    except MlxqError:
        raise
    except Exception as error:  # the library passes on those of the network and of every file format
        raise MlxqError(
            f"There is no file {name}, and it cannot be read as a data set of the Hub "
            f"({summary(error, 400)}). Check the path or the id; name a subset as {repo}:SUBSET."
        ) from error

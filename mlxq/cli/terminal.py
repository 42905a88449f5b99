"""Notices, progress bars and tables on the terminal."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click
from tqdm import tqdm

from mlxq.progress import Progress, log
from mlxq.wording import printable
from mlxq.wording import size_text as size_text


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(printable(record.getMessage()), file=sys.stderr)


@contextmanager
def show_notices() -> Iterator[None]:
    handler = _Notices()
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """One bar a stage on standard error, with the time left. A log file gets a line now and then."""
    bars: dict[str, tqdm] = {}

    def update(stage: str, done: float, total: float) -> None:
        if stage not in bars:
            for bar in bars.values():
                bar.close()
            bars.clear()
            bars[stage] = tqdm(
                desc=printable(stage),
                total=total,
                initial=done,
                smoothing=0,
                miniters=0,
                mininterval=0.1 if sys.stderr.isatty() else 30,
                bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left",
            )
        bars[stage].update(min(done, total) - bars[stage].n)
        if done >= total:
            bars[stage].close()

    try:
        yield update
    finally:
        for bar in bars.values():
            bar.close()


def say(text: object) -> None:
    """Print a result that may hold names from other people's files."""
    click.echo(printable(str(text)))


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Aligned columns. `right` lists those that hold numbers."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)
        )
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)

"""Files that are whole or absent after a kill, and temporary folders that outlive no run."""

import errno
import fcntl
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlxq.errors import MlxqError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SEAL_SUFFIX = ".crc32"
_PREFIX = "mlxq-scratch-"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # in use, or gone already
            if folder.stat().st_uid == os.getuid():
                with _locked(folder):
                    shutil.rmtree(folder)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder under TMPDIR. It is locked while in use, so that a later run can remove an abandoned one."""
    parent = Path(os.environ.get("TMPDIR", "/tmp"))
    try:
        _remove_abandoned(parent := Path(tempfile.gettempdir()))
        # It gets the name that other runs look for only once it is locked.
        with _locked(draft := Path(tempfile.mkdtemp(prefix="mlxq-new-"))):
            folder = draft.rename(parent / draft.name.replace("mlxq-new-", _PREFIX))
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise MlxqError(
            f"The disk of {parent} is full. Make room, or set TMPDIR to a folder on another disk."
        ) from error


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def write_atomically(path: Path, data: bytes) -> None:
    draft = _draft(path)
    draft.write_bytes(data)
    sync(draft)
    draft.replace(path)


def checksum(path: Path) -> bytes:
    total = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 22):
            total = zlib.crc32(piece, total)
    return b"%08x" % total


def seal(draft: Path, path: Path) -> None:
    """Put `draft` at `path` in a workspace, so that a later run can tell whether it is still whole."""
    # Earlier checksums stay, since a kill may leave the earlier file in place.
    with (sums := path.with_name(path.name + SEAL_SUFFIX)).open("ab") as file:
        file.write(b"%s\n" % checksum(draft))
    sync(sums)
    sync(draft)
    draft.replace(path)


def write_file(path: Path, text: str) -> None:
    """Write a file that the user named, whole or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():
            path.write_text(text)  # a pipe or a terminal cannot be replaced
        else:
            write_atomically(path.resolve(), text.encode())
    except OSError as error:
        raise MlxqError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error


def check_writable(path: Path) -> None:
    """Stop, before the slow work, if `write_file` could not write `path`."""
    try:
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        if path.is_file() or not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            (draft := _draft(path.resolve())).touch()
            draft.unlink()
    except OSError as error:
        raise MlxqError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error

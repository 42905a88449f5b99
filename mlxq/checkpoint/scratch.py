"""Temporary folders that outlive no run, not even a killed one."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlxq.errors import MlxqError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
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

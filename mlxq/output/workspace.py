"""The hidden folder in which a run works, and the step that turns its result into the output."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mlxq.disk import DISK_FULL, SEAL_SUFFIX, checksum, sync, write_atomically
from mlxq.errors import MlxqError, SourceError
from mlxq.progress import notice
from mlxq.source.checkpoint import Source
from mlxq.wording import argument


def require_space(output: Path, nbytes: int) -> None:
    """Stop unless the disk on which `output` lies, or will lie, has `nbytes` free."""
    free = shutil.disk_usage(output if output.exists() else output.parent).free
    if free < nbytes:
        raise MlxqError(
            f"{output} needs {nbytes / 1e6:,.0f} MB more, and its disk has {free / 1e6:,.0f} MB free. "
            f"Make room, or choose an {argument('output')} on another disk."
        )


@dataclass(frozen=True)
class Workspace:
    """A run's hidden folder. It lies beside `output`, so that a rename installs the result."""

    output: Path
    root: Path

    @property
    def staged(self) -> Path:
        """The folder that becomes the output."""
        return self.root / "model"

    def claim(self, key: str) -> None:
        """Keep earlier work only if it was made from the inputs that `key` stands for."""
        stamp = self.root / "inputs"
        if not (stamp.exists() and stamp.read_text() == key):
            if stamp.exists():
                notice(f"Starting afresh: the unfinished run for {self.output} had other inputs.")
            self.clear()
            write_atomically(stamp, key.encode())
        self._drop_damaged()
        self.staged.mkdir(exist_ok=True)

    def _drop_damaged(self) -> None:
        """Sealed files are made from one another, so all go if one is damaged."""
        sums = {path.with_suffix(""): path for path in self.root.rglob(f"[!.]*{SEAL_SUFFIX}")}
        if any(file.exists() and checksum(file) not in sums[file].read_bytes() for file in sums):
            notice(f"The saved state of the unfinished run for {self.output} is damaged, and is made again.")
            for path in [*sums, *sums.values()]:
                path.unlink(missing_ok=True)

    def clear(self) -> None:
        (self.root / "inputs").unlink(missing_ok=True)
        for path in list(self.root.iterdir()):
            # On a drive without extended attributes, macOS removes `._NAME` along with NAME.
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    @property
    def used(self) -> int:
        """The bytes of disk that earlier work takes."""
        return sum(path.stat().st_blocks * 512 for path in self.root.rglob("*"))

    def require_space(self, total: int) -> None:
        """Stop unless the disk has room for the workspace to grow to `total` bytes."""
        require_space(self.output, total - self.used)

    def install(self) -> None:
        """Move the staged folder into place. Until then an earlier output stays whole."""
        for path in [*self.staged.rglob("*"), self.staged]:
            sync(path)
        if self.output.exists():
            self.output.rename(self.root / "replaced")
        self.staged.rename(self.output)
        sync(self.output.parent)
        self.clear()


def _lock(root: Path, output: Path, waiting: str | None) -> int:
    while True:
        root.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(root, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not waiting:
                os.close(descriptor)
                raise MlxqError(
                    f"Another run is writing {output}. Wait for it, or choose another {argument('output')}."
                ) from None
            notice(waiting)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        # The run before us may have removed the folder between our open and our lock.
        if root.exists() and os.path.samestat(os.fstat(descriptor), root.stat()):
            return descriptor
        os.close(descriptor)


@contextmanager
def disk_faults(output: Path) -> Iterator[None]:
    """Turn a fault of the disk while `output` is made into one message."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            raise MlxqError(
                f"The disk filled up while writing {output}. Make room and run the same command to go on."
            ) from error
        raise MlxqError(f"Cannot write {output}: {error}. Fix that and run the same command.") from error


@contextmanager
def workspace(output: Path, waiting: str | None = None) -> Iterator[Workspace]:
    """Lock the workspace of `output`. It is removed on exit only when it holds no work.

    If another run has it, this stops, or with `waiting` gives that notice and waits.
    """
    output = output.resolve()
    root = output.with_name(f".{output.name}.mlxq-partial")
    with disk_faults(output):
        descriptor = _lock(root, output, waiting)
        try:
            # A kill between the two renames of `install` leaves the earlier output here.
            if (root / "replaced").exists() and not output.exists():
                (root / "replaced").rename(output)
            yield Workspace(output, root)
        finally:
            if not any(root.iterdir()):
                root.rmdir()
            os.close(descriptor)


@contextmanager
def discarded_if_spoiled(source: Source, space: Workspace) -> Iterator[None]:
    """Empty the workspace if the source proves faulty, or has changed by the end of this."""
    try:
        try:
            yield
        finally:
            source.require_unchanged()  # a change is also the true cause of any failure to read
    except SourceError:
        space.clear()
        raise

"""A run's folder, locked, and written through its file descriptor and never through its name.

The name may come to mean another run, when a user moves or deletes the folder and starts anew.
Every file is written in journal/ as a draft and then renamed, so a deleted run takes no writes.
"""

import contextlib
import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path, PurePath

from sidecar.protocol.folder import LOCK, current_path
from sidecar.store.entries import Bytes
from sidecar.store.sync import write_durably
from sidecar.terms.errors import UsageError

_LOCK_WAIT = 1.0  # readers take the lock for an instant, to see whether the run is live
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


class FolderLost(OSError):
    """The run's folder was deleted or emptied. No later write can succeed."""


class OpenFolder:
    """Writes files atomically and durably. Raises UsageError if another writer has the folder."""

    def __init__(self, path: Path) -> None:
        self._path = path
        (path / LOCK).parent.mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            self._root = stack.enter_context(_opened(path, os.O_RDONLY))
            self._drafts = stack.enter_context(
                _opened(PurePath(LOCK).parent, os.O_RDONLY, self._root)
            )
            self._lock = stack.enter_context(_opened(LOCK, os.O_RDWR | os.O_CREAT, self._root))
            _take_lock(self._lock, path)
            self.close = stack.pop_all().close

    def check(self) -> None:
        """Raises FolderLost unless the folder still has the lock that we hold."""
        try:
            has_lock = os.path.samestat(os.fstat(self._lock), os.stat(LOCK, dir_fd=self._root))
        except OSError as error:
            has_lock = error.errno not in _GONE  # a passing failure is for the next write to report
        if not has_lock:
            raise FolderLost(
                f"{self._path} was deleted while its run was being written. What it held is "
                "gone, and no more is stored"
            )

    def where(self) -> Path | None:
        """The folder's path now, or None if it cannot be found."""
        return current_path(self._root, self._path)

    def free_bytes(self) -> int:
        """The room that is left on its disk."""
        space = os.statvfs(self._root)
        return space.f_bavail * space.f_frsize

    def make_folder(self, name: str) -> None:
        """Makes a folder within the run, unless it is there."""
        self.check()
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, dir_fd=self._root)
            _sync(self._root)

    @contextlib.contextmanager
    def draft(self, name: str, mode: int = 0o666) -> Iterator[int]:
        """Gives the descriptor of an empty file, which is removed unless it is published."""
        self.check()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._drafts)  # one that a crash left may have another mode
        try:
            with _opened(
                name, os.O_RDWR | os.O_CREAT | os.O_EXCL, self._drafts, mode
            ) as descriptor:
                yield descriptor
        finally:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=self._drafts)

    def publish(self, draft: str, name: str) -> None:
        """Moves a draft that has been synced to its place within the run."""
        os.replace(draft, name, src_dir_fd=self._drafts, dst_dir_fd=self._root)
        with (
            contextlib.suppress(OSError),  # it is in place, so nothing may raise now
            _opened(PurePath(name).parent, os.O_RDONLY, self._root) as parent,
        ):
            _sync(parent)

    def replace(self, name: str, data: Bytes, mode: int = 0o666) -> None:
        """Gives a file within the run these contents."""
        with self.draft("scratch", mode) as descriptor:
            write_durably(descriptor, [data])
            self.publish("scratch", name)

    def remove(self, name: str) -> None:
        """Removes a file within the run, if it is there."""
        self.check()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._root)

    def take_own_file(self, prefix: str) -> tuple[str, bytes] | None:
        """Removes a file of this user's from journal/. Returns the rest of its name, and it."""
        for name in os.listdir(self._drafts):
            if not name.startswith(prefix):
                continue
            status = os.lstat(name, dir_fd=self._drafts)
            if stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid():
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                with _opened(name, flags, self._drafts) as descriptor:
                    data = os.read(descriptor, 1 << 16)
                os.unlink(name, dir_fd=self._drafts)  # raises if its writer has withdrawn it
                return name.removeprefix(prefix), data
        return None


@contextlib.contextmanager
def _opened(
    path: PurePath | str, flags: int, within: int | None = None, mode: int = 0o666
) -> Iterator[int]:
    descriptor = os.open(path, flags, mode, dir_fd=within)
    try:
        yield descriptor
    finally:
        with contextlib.suppress(OSError):  # whatever mattered was synced
            os.close(descriptor)


def _sync(folder: int) -> None:
    with contextlib.suppress(OSError):  # some network filesystems cannot, and need not
        os.fsync(folder)


def _take_lock(descriptor: int, path: Path) -> None:
    """Locks the run at `path` for this writer."""
    deadline = time.monotonic() + _LOCK_WAIT
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"another sidecar is already writing to {path}. "
                    "Stop it first, or choose another folder"
                ) from None
            time.sleep(0.02)
        except OSError as error:
            raise OSError(
                f"cannot lock {path}: {error.strerror}. Choose a filesystem that supports flock"
            ) from None

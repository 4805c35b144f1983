"""The temporary folder of an examination, which lasts as long as anything can read it."""

import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from sidecar.protocol.folder import MANIFEST, is_live

_PREFIX = "grad-sidecar-examine-"


class Scratch:
    """A private folder that is removed with this object, or when the process ends."""

    def __init__(self) -> None:
        _remove_abandoned()
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self.run = folder / "run"
        self._undo = ExitStack()
        self.remove = weakref.finalize(self, _undo_here, self._undo, os.getpid())
        """Removes it now."""
        self._undo.callback(shutil.rmtree, folder, ignore_errors=True)
        lock = os.open(folder, os.O_RDONLY)
        self._undo.callback(os.close, lock)
        with suppress(OSError):  # where there are no locks, nobody can take it for abandoned
            fcntl.flock(lock, fcntl.LOCK_SH)

    def before_removal(self, callback: Callable[[], None]) -> None:
        """Registers a function to call before the folder is removed. It must not refer to self."""
        self._undo.callback(callback)


def _undo_here(undo: ExitStack, pid: int) -> None:
    """A forked worker has a copy of the object, but the folder is its parent's."""
    if os.getpid() == pid:
        undo.close()


def _remove_abandoned() -> None:
    """Removes this user's folders whose process was killed, as a notebook's kernel may be."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), ExitStack() as undo:
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            undo.callback(os.close, lock)
            # One with no run yet may be so new that its owner has not locked it.
            if os.fstat(lock).st_uid == os.getuid() and (folder / "run" / MANIFEST).exists():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not is_live(folder / "run"):
                    shutil.rmtree(folder)

"""The folder of an export to a dashboard, and the note in it of what was exported."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sidecar.readers._data.staging import staged
from sidecar.terms.errors import UsageError

_NOTE = ".sidecar-export.json"


class ExportFolder:
    """A folder that is new or empty, or holds an earlier export of the same run to the same tool.

    It is made only when there is something to write. One export at a time may use it.
    """

    def __init__(self, path: Path, is_default: bool, tool: str, run_id: str | None) -> None:
        self.path, self.is_default, self.tool = path, is_default, tool
        self._owner = {"run": run_id, "to": tool}
        self._notes: dict[str, Any] = {}
        self._is_claimed = False
        self._undo = ExitStack()

    def recall(self, key: str) -> Any:
        """What `remember` was given for this key, in any export, or None."""
        if self.path.exists():
            self.claim()
        return self._notes.get(key)

    def remember(self, key: str, value: Any) -> None:
        """Stores a JSON value."""
        self.claim()
        self._notes[key] = value
        self._save()

    def claim(self) -> Path:
        """Makes the folder if need be, takes it for this export, and returns its path."""
        if not self._is_claimed:
            self._make()
            self._lock()
            self._load()
            self._is_claimed = True
        return self.path

    def close(self) -> None:
        """Lets another export use the folder."""
        self._is_claimed = False
        self._undo.close()

    def _make(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except FileExistsError:
            raise self._in_the_way("it is a file") from None
        except OSError as error:
            raise UsageError(
                f"cannot write {self.path}: {error.strerror}. Choose another place with -o"
            ) from None

    def _lock(self) -> None:
        try:
            import fcntl
        except ImportError:  # Windows
            return
        descriptor = os.open(self.path, os.O_RDONLY)
        self._undo.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another export is writing to {self.path}. Stop it, or choose a new folder with -o"
            ) from None
        except OSError:
            pass  # some network filesystems cannot lock a folder

    def _load(self) -> None:
        if not any(self.path.iterdir()):
            self._save()
            return
        try:
            found = json.loads((self.path / _NOTE).read_bytes())
            owner, self._notes = found["owner"], dict(found["notes"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise self._in_the_way("it holds files that this export cannot add to") from None
        if owner != self._owner:
            raise self._in_the_way("it holds the export of another run, or to another tool")

    def _save(self) -> None:
        with staged(self.path / _NOTE) as draft:
            draft.write_text(json.dumps({"owner": self._owner, "notes": self._notes}))

    def _in_the_way(self, why: str) -> UsageError:
        return UsageError(f"{self.path} is in the way: {why}. Choose a new folder with -o")

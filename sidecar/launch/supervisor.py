"""The launcher's own sidecar: started before the command, kept alive, and finished after it."""

import contextlib
import os
import platform
import signal
import subprocess
import time
from collections.abc import Sequence
from datetime import datetime
from itertools import count
from pathlib import Path

from sidecar.client.identity import process_name
from sidecar.client.spawn import close_pipes, spawn, wait_until_ready
from sidecar.client.telling import clean, say
from sidecar.protocol import folder
from sidecar.protocol.address import private_endpoint
from sidecar.protocol.launch import Start
from sidecar.protocol.notes import MAX_DETAIL
from sidecar.protocol.ring import tag_of
from sidecar.server import rings
from sidecar.terms.errors import UsageError

_FINISH_WAIT = 120.0
_LONGEST_PAUSE = 10.0


def new_folder() -> Path:
    """A folder under runs/ that nobody else has, named after this moment."""
    folder.make_writable(Path("runs"))
    name = datetime.now().strftime("%Y%m%d-%H%M%S")
    for number in count(1):
        path = Path("runs", name if number == 1 else f"{name}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


class Supervisor:
    """Starts the sidecar of `sidecar run`, restarts it if it dies, and stops it at the end."""

    def __init__(self, path: Path, command: Sequence[str], job: str | None, resume: bool) -> None:
        self.path = path
        folder.make_writable(path)
        self.resumed = (path / folder.MANIFEST).exists()
        if self.resumed:
            folder.check_job(path, job)
            if not resume:
                raise UsageError(
                    f"{path} already holds a run. Choose another --out, or add --resume to "
                    "add a new attempt to it"
                )
        manifest: dict[str, object] = {
            "command": [clean(word, MAX_DETAIL) for word in command],
            "started_by": {"host": platform.node(), "process": process_name(), "job": job},
            **({"job": job} if job else {}),
        }
        self._process = spawn(path.resolve(), Start(resume=self.resumed, manifest=manifest))
        wait_until_ready(self._process)
        self.run_id = folder.run_id(path)
        self._started, self._pause = time.monotonic(), 0.0
        self._folder = os.open(path, os.O_RDONLY)  # by which it is found if it is moved
        self._tag = tag_of(private_endpoint(path, self.run_id).address)
        self.is_lost = False
        """The run's folder was deleted."""

    def keep_alive(self) -> None:
        """Starts the sidecar again if it has ended, less and less eagerly if it keeps doing so."""
        lived = time.monotonic() - self._started
        if self._process.poll() is None or lived < self._pause or self._locate() != self.path:
            return
        failed_to_start = self._process.returncode > 0 and lived < 2 * _LONGEST_PAUSE
        if not (failed_to_start and self._pause):
            say(f"the sidecar ended with status {self._process.returncode}; starting it again")
        self._pause = min(2 * self._pause + 0.5, _LONGEST_PAUSE) if failed_to_start else 0.0
        self._started = time.monotonic()
        close_pipes(self._process)
        with contextlib.suppress(OSError):
            self._process = spawn(self.path.resolve(), Start(run_id=self.run_id))

    def finish(self) -> None:
        """Stops the sidecar, recovers the run if it failed, and removes the dead ranks' rings."""
        self._process.send_signal(signal.SIGTERM)
        self._process.send_signal(signal.SIGCONT)
        try:
            self._process.wait(_FINISH_WAIT)
        except subprocess.TimeoutExpired:
            say(f"the sidecar did not finish within {_FINISH_WAIT:g} s; taking over from it")
            self._process.kill()
            self._process.wait()
        close_pipes(self._process)
        path = self._locate()
        os.close(self._folder)
        self.path, self.is_lost = path or self.path, path is None
        try:
            if self._process.returncode != 0 and not self.is_lost:
                from sidecar.server.start import recover

                recover(self.path)
        finally:
            for name in rings.names():
                rings.sweep(name, self._tag)

    def _locate(self) -> Path | None:
        """Where our run is now. Its first name may have gone to another."""
        path = folder.current_path(self._folder, self.path)
        with contextlib.suppress(UsageError, OSError):
            if path is not None and folder.run_id(path) == self.run_id:
                return path
        return None

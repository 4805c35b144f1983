"""The launcher's own sidecar: started with the command, kept alive, and finished after it."""

import contextlib
import os
import platform
import secrets
import signal
import subprocess
import time
from collections.abc import Sequence
from datetime import datetime
from itertools import count
from pathlib import Path

from sidecar.client.identity import process_name
from sidecar.client.local import SidecarProcess, folder_lock
from sidecar.client.reporting import clean
from sidecar.protocol import folder
from sidecar.protocol.address import private_endpoint
from sidecar.protocol.launch import SidecarConfig
from sidecar.protocol.notes import MAX_DETAIL
from sidecar.server import rings
from sidecar.terms.errors import UsageError
from sidecar.terms.masking import mask_command
from sidecar.terms.terminal import say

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
    """Starts the sidecar of `sidecar run`, restarts it if it dies, and stops it at the end.

    The command starts without waiting for a new run's sidecar. Until that is ready we hold the
    folder's lock, for which ranks and other launchers wait.
    """

    def __init__(self, path: Path, command: Sequence[str], job: str | None, resume: bool) -> None:
        self.path = path
        self.is_lost = False
        """The run's folder was deleted."""
        self._folder: int | None = None  # by which the run is found if it is moved
        self._start_error: Exception | None = None
        self._is_restarted = False
        self._started, self._pause = time.monotonic(), 0.0
        folder.make_writable(path)
        with contextlib.ExitStack() as lock:
            lock.enter_context(folder_lock(path))
            self.resumed = (path / folder.MANIFEST).exists()
            if self.resumed:
                folder.check_job(path, job)
                if not resume:
                    raise UsageError(
                        f"{path} already holds a run. Choose another --out, or add --resume to "
                        "add a new attempt to it"
                    )
            self.run_id = folder.run_id(path) if self.resumed else secrets.token_hex(16)
            self.endpoint = private_endpoint(path, self.run_id)
            manifest: dict[str, object] = {
                "id": self.run_id,
                "command": [clean(word, MAX_DETAIL) for word in mask_command(command)],
                "started_by": {"host": platform.node(), "process": process_name(), "job": job},
                **({"job": job} if job else {}),
            }
            # The sidecar may refuse an old run, or a file where a table's folder must go. Then the
            # command must not start. No table's name has a suffix.
            may_refuse = self.resumed or not all(entry.suffix for entry in path.iterdir())
            config = SidecarConfig(resume=self.resumed, manifest=manifest)
            self._process = SidecarProcess(path.resolve(), config)
            self._start_lock: contextlib.ExitStack | None = lock.pop_all()
        if may_refuse:
            self.wait_until_ready()
        if self._start_error is not None:
            raise self._start_error

    def wait_until_ready(self) -> None:
        """Waits for the first sidecar to start, or to fail."""
        lock, self._start_lock = self._start_lock, None
        if lock is not None:
            with lock:
                try:
                    self._process.wait_until_ready()
                    self._folder = os.open(self.path, os.O_RDONLY)
                except (UsageError, OSError) as error:
                    self._start_error = error

    def keep_alive(self) -> None:
        """Starts the sidecar again if it has ended, less and less eagerly if it keeps doing so."""
        if self._start_lock is not None and self._process.has_answered():
            self.wait_until_ready()
        lived, status = time.monotonic() - self._started, self._process.poll()
        if status is None or lived < self._pause or self.locate() != self.path:
            return
        failed_to_start = status > 0 and lived < 2 * _LONGEST_PAUSE
        if status and not (failed_to_start and self._pause):
            say(f"the sidecar ended with status {status}; starting it again")
        self._pause = min(2 * self._pause + 0.5, _LONGEST_PAUSE) if failed_to_start else 0.0
        self._started = time.monotonic()
        self._process.close_pipes()
        with contextlib.suppress(OSError):
            self._process = SidecarProcess(self.path.resolve(), SidecarConfig(run_id=self.run_id))
            self._is_restarted = True

    def finish(self) -> None:
        """Stops the sidecar, recovers the run if it failed, and removes the dead ranks' rings.

        Raises UsageError or OSError if the run cannot be finished, and then keeps the rings.
        """
        self._process.send_signal(signal.SIGCONT)
        self.wait_until_ready()
        if self._is_restarted:  # it must have its signal handlers
            with contextlib.suppress(UsageError, OSError):
                self._process.wait_until_ready()
        self._process.send_signal(signal.SIGINT)  # SIGTERM would say that the job was stopped
        try:
            self._process.wait(_FINISH_WAIT)
        except subprocess.TimeoutExpired:
            say(f"the sidecar did not finish within {_FINISH_WAIT:g} s; taking over from it")
            self._process.kill()
            self._process.wait()
        self._process.close_pipes()
        if self._folder is None:
            raise self._start_error or OSError("the sidecar did not start")
        path = self.locate()
        os.close(self._folder)
        self.path, self.is_lost = path or self.path, path is None
        if self._process.returncode != 0 and not self.is_lost:
            from sidecar.server.start import recover

            recover(self.path)
        for name in rings.names():
            rings.sweep(name, self.endpoint.tag)

    def locate(self) -> Path | None:
        """Where our run is now. None if it was deleted, or the sidecar has not made it."""
        path = None if self._folder is None else folder.current_path(self._folder, self.path)
        with contextlib.suppress(UsageError, OSError):
            # Another run may have taken the folder's first name.
            if path is not None and folder.run_id(path) == self.run_id:
                return path
        return None

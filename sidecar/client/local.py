"""A run's own sidecar: start it or join it, and start it again if it dies."""

import contextlib
import fcntl
import os
import platform
import select
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

import sidecar
from sidecar.client import identity
from sidecar.client.reporting import clean
from sidecar.protocol import folder
from sidecar.protocol.address import private_endpoint
from sidecar.protocol.descriptors import TOO_MANY, TooManyOpenFiles
from sidecar.protocol.launch import VARIABLE, Destination, Launch, SidecarConfig
from sidecar.protocol.notes import MAX_NAME
from sidecar.terms.errors import UsageError

_START_WAIT = 120.0  # imports can be this slow from a cluster's network filesystem
_LOCK_WAIT = 150.0
_LONGEST_PAUSE = 30.0
SUPERVISED = "GRAD_SIDECAR_SUPERVISED"
"""The id of the run whose sidecar `sidecar run` keeps alive. If empty, the ranks start theirs."""


class SidecarProcess(subprocess.Popen[bytes]):
    """A sidecar that we start. sidecar/server/__main__.py is the other end of its pipes."""

    stdin: IO[bytes]
    stdout: IO[bytes]

    def __init__(self, path: Path, config: SidecarConfig) -> None:
        environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        root = Path(sidecar.__file__).parent.parent
        if not root.name.endswith("-packages"):  # a checkout, which may be on this sys.path alone
            paths = [str(root), environment.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        super().__init__(
            [sys.executable, "-P", "-m", "sidecar.server", str(path)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C and torchrun signal whole groups; it must outlast them
        )
        with contextlib.suppress(BrokenPipeError):  # wait_until_ready will say why
            self.stdin.write(msgspec.json.encode(config) + b"\n")

    def wait_until_ready(self) -> None:
        """Waits for the sidecar's answer. If it cannot start, ends it and raises its error."""
        try:
            while self.has_answered(_START_WAIT) and (line := self.stdout.readline()):
                # Any other line is from a sitecustomize that prints.
                kind, _, message = line.decode(errors="replace").strip().partition(" ")
                if kind == "sidecar:ready":
                    return
                if kind == "sidecar:UsageError":
                    raise UsageError(message)
                if kind == "sidecar:OSError":
                    raise (TooManyOpenFiles if message.startswith(TOO_MANY) else OSError)(message)
            raise OSError(f"the sidecar did not start: `{sys.executable} -m sidecar.server` failed")
        except BaseException:
            self.kill()
            self.wait()
            self.close_pipes()
            raise

    def has_answered(self, seconds: float = 0) -> bool:
        """Whether a sidecar that is starting has written something, or has ended."""
        poller = select.poll()  # select() cannot take the high descriptors of a busy process
        poller.register(self.stdout, select.POLLIN)
        return bool(poller.poll(1000 * seconds))

    def close_pipes(self) -> None:
        """Closes our pipes to the sidecar, which then ends when its last rank has gone."""
        self.stdin.close()
        self.stdout.close()


class LocalSidecar:
    """The sidecar of a folder on this host. Making one starts that sidecar, or joins it."""

    def __init__(self, path: Path, destination: Destination) -> None:
        self.path = path.resolve()
        self._reaper: threading.Thread | None = None
        self._pause, self._next_start = 1.0, 0.0
        folder.make_writable(path)
        with folder_lock(path):
            self._launched = _is_launcher_folder(self.path)
            if not self._launched and (start := plan_start(path, destination)) is not None:
                self._start(start)
        self._manifest = folder.read_manifest(path)
        self.endpoint = private_endpoint(self.path, folder.run_id(path))

    def revive(self, answered: bool) -> None:
        """Starts a new sidecar if the old one is gone and no launcher is there to do it."""
        if answered:
            self._pause = 1.0
        elif time.monotonic() >= self._next_start and not folder.is_live(self.path):
            if self._launched and identity.is_running(self._manifest["started_by"]["process"]):
                return
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._next_start = time.monotonic() + self._pause
            with contextlib.suppress(OSError, ValueError, RuntimeError), folder_lock(self.path):
                if not folder.is_live(self.path):
                    self._start(SidecarConfig(run_id=self._manifest["id"]))

    def wait_for_exit(self) -> None:
        """Waits briefly for a sidecar that we started and that has released the folder."""
        if self._reaper is not None and not folder.is_live(self.path):
            self._reaper.join(5)

    def _start(self, start: SidecarConfig) -> None:
        """Starts a sidecar that ends with its last rank, and a thread that reaps it."""
        process = SidecarProcess(self.path, start)
        process.wait_until_ready()
        process.close_pipes()
        self._reaper = threading.Thread(target=process.wait, name="grad-sidecar", daemon=True)
        self._reaper.start()


def plan_start(
    path: Path, destination: Destination, resume: str = "resume=True"
) -> SidecarConfig | None:
    """How to start a sidecar in a folder, or None to join the one that runs.

    `resume` is that option as the user would type it.
    """
    job, this_launch = clean(destination.job or identity.default_job(), MAX_NAME), identity.launch()
    started_by = {"host": platform.node(), "process": identity.starter(), "job": job}
    if this_launch is not None:
        started_by["launch"] = this_launch
    if not (path / folder.MANIFEST).exists():
        return SidecarConfig(manifest={"job": job, "started_by": started_by})
    folder.check_job(path, destination.job)
    before = folder.read_manifest(path).get("started_by") or {}
    is_same_launch = before.get("process") in identity.ancestors()
    is_same_job = before.get("job") == job
    if this_launch is not None and "launch" in before:
        is_same_launch = is_same_job = before["launch"] == this_launch
    is_live = folder.is_live(path)
    # Another host's lock may not show here, but a rank of this very launch must be holding it.
    if (is_live or is_same_launch) and before.get("host") != platform.node():
        raise UsageError(
            f"`sidecar serve`, or a sidecar on another host, is already writing to {path}. Ranks "
            "on several hosts share one `sidecar serve`: give its address as --connect (connect= "
            "in Python)"
        )
    if is_live:
        if is_same_launch or is_same_job or before.get("process") == identity.starter():
            return None
        raise UsageError(f"another job is already writing a run to {path}. Choose another folder")
    if is_same_launch:  # an elastic restart, or a rank that came after the others had left
        return SidecarConfig(run_id=folder.run_id(path))
    if destination.resume:
        return SidecarConfig(resume=True, manifest={"started_by": started_by})
    raise UsageError(
        f"{path} already holds a run. Choose another folder, or pass {resume} to add a new "
        "attempt to it"
    )


def _is_launcher_folder(path: Path) -> bool:
    """Whether `sidecar run` started this process, and runs the sidecar of this folder."""
    try:
        launched = msgspec.json.decode(os.environ.get(VARIABLE, ""), type=Launch)
    except msgspec.DecodeError:
        return False
    out, run_id = launched.destination.out, os.environ.get(SUPERVISED)
    if not (out and run_id and Path(out).resolve() == path and (path / folder.MANIFEST).exists()):
        return False
    return folder.run_id(path) == run_id  # another run may have taken the folder's name


@contextlib.contextmanager
def folder_lock(path: Path) -> Iterator[None]:
    """Locks a run's folder, so that the first process starts the sidecar and the rest find it."""
    descriptor = os.open(path, os.O_RDONLY)
    deadline = time.monotonic() + _LOCK_WAIT
    try:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.02)
            except OSError:
                break  # no locks on folders here; the journal's lock still admits one sidecar
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)

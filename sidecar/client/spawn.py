"""Starting a run's own sidecar, for `watch(out=...)` and for `sidecar run`."""

import contextlib
import os
import select
import subprocess
import sys
from pathlib import Path
from typing import IO

import msgspec

import sidecar
from sidecar.protocol.descriptors import TOO_MANY, TooManyOpenFiles
from sidecar.protocol.launch import VARIABLE, SidecarConfig
from sidecar.terms.errors import UsageError

_START_WAIT = 120.0  # imports can be this slow from a cluster's network filesystem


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

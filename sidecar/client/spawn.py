"""Starting a run's own sidecar, for `watch(out=...)` and for `sidecar run`."""

import contextlib
import os
import select
import subprocess
import sys
from pathlib import Path

import msgspec

import sidecar
from sidecar.protocol.descriptors import TOO_MANY, TooManyOpenFiles
from sidecar.protocol.launch import VARIABLE, SidecarConfig
from sidecar.terms.errors import UsageError

_START_WAIT = 120.0  # imports can be this slow from a cluster's network filesystem


def spawn(path: Path, start: SidecarConfig) -> "subprocess.Popen[bytes]":
    """Starts a sidecar. Once its stdin is closed, it ends when its last rank has gone."""
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    root = Path(sidecar.__file__).parent.parent
    if not root.name.endswith("-packages"):  # a checkout, which may be on this sys.path alone
        paths = [str(root), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "sidecar.server", str(path)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,  # Ctrl-C and torchrun signal whole groups; it must outlast them
    )
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):  # wait_until_ready will say why
        process.stdin.write(msgspec.json.encode(start) + b"\n")
    return process


def wait_until_ready(process: "subprocess.Popen[bytes]") -> None:
    """Waits for the sidecar's answer. If it cannot start, ends it and raises its error."""
    try:
        _read_answer(process)
    except BaseException:
        process.kill()
        process.wait()
        close_pipes(process)
        raise


def has_answered(process: "subprocess.Popen[bytes]", seconds: float = 0) -> bool:
    """Whether a sidecar that is starting has written something, or has ended."""
    assert process.stdout is not None
    poller = select.poll()  # select() cannot take the high descriptors of a busy process
    poller.register(process.stdout, select.POLLIN)
    return bool(poller.poll(1000 * seconds))


def close_pipes(process: "subprocess.Popen[bytes]") -> None:
    """Closes our pipes to a sidecar, which then ends when its last rank has gone."""
    for pipe in (process.stdin, process.stdout):
        if pipe is not None:
            pipe.close()


def _read_answer(process: "subprocess.Popen[bytes]") -> None:
    """Reads the line that sidecar/server/__main__.py writes, and raises the error that it names."""
    assert process.stdout is not None
    while has_answered(process, _START_WAIT) and (line := process.stdout.readline()):
        # Any other line is from a sitecustomize that prints.
        kind, _, message = line.decode(errors="replace").strip().partition(" ")
        if kind == "sidecar:ready":
            return
        if kind == "sidecar:UsageError":
            raise UsageError(message)
        if kind == "sidecar:OSError":
            raise (TooManyOpenFiles if message.startswith(TOO_MANY) else OSError)(message)
    raise OSError(f"the sidecar did not start: `{sys.executable} -m sidecar.server` failed")

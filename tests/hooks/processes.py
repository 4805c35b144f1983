"""Running scripts in processes of their own, alone or under `sidecar run`.

A script is a fork of a server that has imported torch, unless the test asks for a `fresh` Python.
tests/launch, tests/test_install.py and the demo start Python and torchrun as a user does.
"""

import atexit
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.client.rig import without_forecast

SCRIPTS = Path(__file__).with_name("scripts")
FORK_SERVER = (sys.executable, "-P", str(Path(__file__).with_name("fork_server.py")))


def python(*args, ranks=1, fresh=False, check=True):
    return _run(_command(args, ranks, fresh), check)


def launched(out, flags, *args, ranks=1, fresh=False, check=True):
    launcher = (sys.executable, "-m", "sidecar", "run", "--out", out, *flags.split(), "--")
    return _run((*launcher, *_command(args, ranks, fresh)), check)


def forked_python(ranks=1):
    """The words that take the place of `python` in a command."""
    return *FORK_SERVER, "run", _address(), str(ranks)


def _command(args, ranks, fresh):
    return (sys.executable, *args) if fresh else (*forked_python(ranks), *args)


def _run(command, check):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=240)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    done.stderr = without_forecast(done.stderr)
    return done


@functools.cache
def _address():
    """Starts the fork server, which ends with this process."""
    folder = tempfile.TemporaryDirectory(dir="/tmp")  # a socket's path holds only 107 bytes
    address, pipes = f"{folder.name}/socket", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([*FORK_SERVER, "serve", address], **pipes)
    atexit.register(lambda: (server.kill(), server.communicate(), folder.cleanup()))
    assert server.stdout.readline() == b"ready\n"
    return address

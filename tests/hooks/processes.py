"""Running scripts as a user would."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.client.rig import without_forecast

SCRIPTS = Path(__file__).with_name("scripts")


def python(*args, check=True):
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *map(str, args)], env=env, capture_output=True, text=True, timeout=240
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    done.stderr = without_forecast(done.stderr)
    return done


def launched(out, flags, *args, check=True):
    command = ["-m", "sidecar", "run", "--out", out, *flags.split(), "--", sys.executable, *args]
    return python(*command, check=check)


def torchrun(ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", port]
    return ["-m", "torch.distributed.run", "--nproc-per-node", ranks, *loopback]

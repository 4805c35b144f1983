"""The environment of the tests' own processes, and of those that they start."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def prepare():
    """Lets each new process import `tests`, and makes it run startup/sitecustomize.py."""
    paths = [str(ROOT / "tests/startup"), str(ROOT), *os.getenv("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

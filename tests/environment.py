"""The environment of the processes that the tests start."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def extend_python_path():
    """Lets each new process import `tests`, and makes it run startup/sitecustomize.py."""
    paths = [str(ROOT / "tests/startup"), str(ROOT), *os.getenv("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))

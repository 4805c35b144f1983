"""Compiles the device against the installed torch, once for each source and version."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = HERE / "__pycache__"
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC"]


class Unavailable(Exception):
    """The device cannot be built here."""


def library():
    """The path of the compiled device. It is built if need be, without importing torch."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if (torch / "lib" / "libtorch_cuda.so").exists():
        raise Unavailable("the test device needs the CPU build of torch, and this one has CUDA")
    sources = [(HERE / name).read_text() for name in ("device.cpp", "runtime.h")]
    key = repr([sources, FLAGS, importlib.metadata.version("torch"), str(torch)])
    path = CACHE / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if path.exists():
        return path
    if shutil.which("g++") is None:
        raise Unavailable("the test device needs g++ to be built: install it")
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():  # another process may have built it meanwhile
            _compile(torch, path)
    return path


def _compile(torch, path):
    partial, libraries = path.with_suffix(".partial"), torch / "lib"
    command = ["g++", *FLAGS, "-isystem", torch / "include", HERE / "device.cpp", "-o", partial]
    command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]
    subprocess.run(command, check=True)
    partial.rename(path)

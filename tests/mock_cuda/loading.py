"""Puts the device in place when a process imports torch."""

import ctypes
import importlib
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

from tests import environment
from tests.mock_cuda import build

VARIABLE = "MOCK_CUDA_LIBRARY"
native = None
"""The compiled device, once this process has loaded it."""


class _TorchLoader(SourceFileLoader):
    """Torch looks for CUDA once, as it loads, so the library must be there first."""

    def exec_module(self, module):
        global native
        native = ctypes.CDLL(os.environ[VARIABLE], ctypes.RTLD_GLOBAL)
        super().exec_module(module)
        for name in ("stubs", "cudnn"):
            importlib.import_module(f"tests.mock_cuda.{name}").install()


class _TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            spec.loader = _TorchLoader(name, spec.origin)
        return spec


def enable():
    """Gives the device to this process, and to every Python process that it starts."""
    if _TorchFinder in sys.meta_path:
        return
    if "torch" in sys.modules:
        raise RuntimeError("the test device must be enabled before torch is imported")
    if VARIABLE not in os.environ:
        os.environ[VARIABLE] = str(build.library())
        environment.prepare()
    # Last but for Python's own, so that it is complete before `sidecar run` attaches to torch.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _TorchFinder)

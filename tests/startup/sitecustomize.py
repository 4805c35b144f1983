"""Run by every Python process that the tests start, as they put this folder on PYTHONPATH."""

import atexit
import gc
import os
import sys


def skip_last_collection():
    if "torch" in sys.modules or "pyarrow" in sys.modules:
        gc.freeze()


# Up to half the time of a short process goes on garbage collections that visit its libraries'
# objects, while they are imported and at exit. tests/test_install.py trains without this file.
gc.set_threshold(50_000)
atexit.register(skip_last_collection)

if "MOCK_CUDA_LIBRARY" in os.environ:
    from tests.mock_cuda.loading import enable

    enable()

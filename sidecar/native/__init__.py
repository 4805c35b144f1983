"""The optional C extension. It needs neither torch nor numpy, so any command may ask about it.

An install without a compiler goes on without it, and torch ops then give the same numbers.
"""

import importlib
from types import ModuleType


def _load(name: str) -> ModuleType | None:
    """An extension module of this package, or None if it is not built for this machine."""
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ImportError:
        return None


STATISTICS = _load("_statistics")
LSTM = _load("_lstm")


def statistics_in_use() -> str:
    """Names the code that reduces gradients on the CPU."""
    if STATISTICS is None:
        return "torch ops (the C extension is not built)"
    return f"C ({STATISTICS.INSTRUCTIONS})"

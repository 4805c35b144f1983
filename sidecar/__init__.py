"""See and steer the gradient at every timestep of a recurrent PyTorch model.

Each public name is imported when it is first used, so that the commands and the sidecar load
neither torch nor pandas through this file. __init__.pyi shows the names to type checkers.
"""

import importlib

_HOOKS = ("capture", "clamp", "clip_norm", "route", "rule", "steer", "surrogate", "tap", "watch")
_HOMES = {
    "examine": "sidecar.notebook",
    "compare": "sidecar.readers",
    "open_run": "sidecar.readers",
    **dict.fromkeys(_HOOKS, "sidecar.hooks"),
}
_PACKAGES = ("hooks", "readers")

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_PACKAGES})

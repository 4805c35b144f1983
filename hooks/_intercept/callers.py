"""Finding modules on Python's call stack, for the calls that pass none of our wrappers."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn


def user_frames() -> Iterator[FrameType]:
    """The running frames that are not ours, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("sidecar."):
            yield frame
        frame = frame.f_back


def first_argument(frame: FrameType) -> Any:
    """A function's first argument, whatever it is called. For a method, that is the instance."""
    code = frame.f_code
    if not code.co_argcount:
        return None
    return frame.f_locals.get(code.co_varnames[0])


def being_copied() -> Any:
    """The object that the `copy` module is rebuilding just now, or None if this is unpickling."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(12):  # past our own frames, and the `__setstate__` of subclasses
        if frame is None:
            break
        if frame.f_globals.get("__name__") == "copy":
            return first_argument(frame)
        frame = frame.f_back
    return None


def running_modules() -> list[nn.Module]:
    """The modules that have a method running, innermost first."""
    methods = (frame for frame in user_frames() if _is_method(frame))
    return [each for each in map(first_argument, methods) if isinstance(each, nn.Module)]


def _is_method(frame: FrameType) -> bool:
    """A training function may take the model as its first argument too."""
    scopes = frame.f_code.co_qualname.split(".")
    return len(scopes) > 1 and scopes[-2] != "<locals>"

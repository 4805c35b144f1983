"""Reads Python's call stack, without changing any of its variables or keeping them alive."""

import ctypes
import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from types import CodeType, FrameType
from typing import Any

from torch import nn

_HAS_SNAPSHOTS = sys.version_info < (3, 13)
"""Before Python 3.13, `f_locals` is a copy that the frame keeps and `locals()` returns."""

_write_back = None
if sys.version_info < (3, 12):
    _write_back = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(
        ("PyFrame_LocalsToFast", ctypes.pythonapi)
    )


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_frames() -> Iterator[FrameType]:
    """The running frames that are not this package's, innermost first."""
    return (frame for frame in stack(sys._getframe(1)) if not _is_ours(frame))


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("sidecar.")


def uses_locals_dict(code: CodeType) -> bool:
    """Whether a function may hold the dict from `locals()`, which `variables_of` would empty."""
    if not (_HAS_SNAPSHOTS and code.co_flags & inspect.CO_OPTIMIZED):
        return False
    if "locals" in code.co_names or "exec" in code.co_names:
        return True
    if "vars" not in code.co_names:
        return False
    pairs = pairwise(dis.get_instructions(code))
    return any(one.argval == "vars" and "CALL" in after.opname for one, after in pairs)


def variables_of(frame: FrameType, names: Iterable[str]) -> dict[str, Any]:
    """The values of some local or global variables. An unassigned one is None."""
    local, outer = frame.f_locals, frame.f_globals
    is_snapshot = _HAS_SNAPSHOTS and local is not outer
    if _write_back is not None and type(frame) is FrameType:
        # Python 3.11 writes the copy back after a trace function, over whatever a signal handler
        # or a thread has assigned in the meantime. Doing so at once cancels that.
        _write_back(frame, 0)
    found = {name: local[name] if name in local else outer.get(name) for name in names}
    if is_snapshot and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        local.clear()  # it would keep tensors alive
    return found


def first_argument(frame: FrameType) -> Any:
    """A function's first argument, which for a method is the instance. None if it is not known."""
    code = frame.f_code
    if not code.co_argcount or uses_locals_dict(code):
        return None
    return variables_of(frame, code.co_varnames[:1])[code.co_varnames[0]]


def modules_around(frame: FrameType) -> Iterator[tuple[nn.Module, bool]]:
    """Each module with a method on the stack, innermost first, and whether that is `forward`."""
    for each in stack(frame):
        code = each.f_code
        scopes = code.co_qualname.split(".")
        # A training function may take the model as its first argument too.
        is_method = len(scopes) > 1 and scopes[-2] != "<locals>"
        if (is_method or code.co_varnames[:1] == ("self",)) and not _is_ours(each):
            first = first_argument(each)
            if issubclass(type(first), nn.Module):
                yield first, code.co_name == "forward"


def being_copied() -> Any:
    """Inside `__setstate__`: the object that `copy` is copying, or None if this is unpickling."""
    # The limit leaves room for our own frames, and for the `__setstate__` of subclasses.
    for frame in islice(stack(sys._getframe(1)), 12):
        if frame.f_globals.get("__name__") == "copy":
            return first_argument(frame)
    return None

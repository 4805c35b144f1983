"""Which frames to follow, and reading their variables without changing or keeping any."""

import ctypes
import dis
import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from torch import nn

from ..._base.private_loops import compiled_from
from .bytecode import LoopCode, has_loop, loops_in

_FOLDS = frozenset(("reduce", "accumulate"))
_NOT_THE_USERS = frozenset(("torch", "sidecar", "_pytest", "pluggy", "numpy", "sympy"))
_STANDARD_LIBRARY = (os.path.dirname(os.__file__), "<frozen")
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_HAS_SNAPSHOTS = sys.version_info < (3, 13)
"""A function's `f_locals` is a copy that the frame keeps, and that `locals()` returns."""
_write_back = None
if sys.version_info < (3, 12):
    _write_back = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(
        ("PyFrame_LocalsToFast", ctypes.pythonapi)
    )


class CodeInfo:
    """What is known of one code object. The costly parts are worked out on first use."""

    def __init__(self, frame: FrameType) -> None:
        self.code = code = frame.f_code
        is_users = not _is_library(frame) and not code.co_flags & _ASYNC
        self.has_folds = is_users and not _FOLDS.isdisjoint(code.co_names)
        """It may call a function again and again, through `functools.reduce` or the like."""
        self.has_loops = (
            is_users and has_loop(code) and not _is_import(frame) and not _uses_snapshot(code)
        )
        self.as_fold = _as_fold(code) if is_users else None
        self.asks_for_tracer = "gettrace" in code.co_names and is_users
        """Scripts do that to tell whether they are being debugged."""
        original = compiled_from(code) if is_users else None
        self.hides_loop = original is not None and has_loop(original) and not has_loop(code)
        """`torch.compile` made it from a function with a loop."""
        self.is_of_interest = bool(
            self.has_loops or self.has_folds or self.as_fold or self.asks_for_tracer
        )
        self.is_of_interest |= self.hides_loop

    @cached_property
    def loops_at(self) -> dict[int, tuple[LoopCode, ...]]:
        """The loops around each offset, outermost first. Equal tuples are the same object."""
        found: dict[int, tuple[LoopCode, ...]] = {}
        shared: dict[tuple[LoopCode, ...], tuple[LoopCode, ...]] = {}
        if self.has_loops:
            for loop in sorted(loops_in(self.code), key=lambda loop: -len(loop.body)):
                for offset in loop.body:
                    loops = (*found.get(offset, ()), loop)
                    found[offset] = shared.setdefault(loops, loops)
        return found


def _as_fold(code: CodeType) -> LoopCode | None:
    """A function as the body of a loop, whose result is its next first argument."""
    names = [name for name in code.co_varnames[: code.co_argcount] if name != "self"]
    return LoopCode(code, (names[0],)) if len(names) >= 2 else None


def _is_library(frame: FrameType) -> bool:
    name, file = frame.f_globals.get("__name__"), frame.f_code.co_filename
    if type(name) is str and name.partition(".")[0] in _NOT_THE_USERS:
        return True
    return file.startswith(_STANDARD_LIBRARY) and "-packages" not in file


def _is_import(frame: FrameType) -> bool:
    """The top level of an installed package runs once, and trains nothing."""
    code = frame.f_code
    is_main = frame.f_globals.get("__name__") == "__main__"
    return code.co_name == "<module>" and "-packages" in code.co_filename and not is_main


def _uses_snapshot(code: CodeType) -> bool:
    """Whether a function may hold the dict that reading its variables would change."""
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
    if _write_back is not None:
        # Python 3.11 writes the copy back after a trace function, over whatever a signal handler
        # or a thread has assigned in the meantime. Doing so at once cancels that.
        _write_back(frame, 0)
    found = {name: local[name] if name in local else outer.get(name) for name in names}
    if is_snapshot and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        local.clear()  # it would keep tensors alive
    return found


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def modules_around(frame: FrameType) -> Iterator[tuple[nn.Module, bool]]:
    """The modules that have a method running, innermost first, and whether it is `forward`."""
    for each in stack(frame):
        code = each.f_code
        scopes = code.co_qualname.split(".")
        is_method = len(scopes) > 1 and scopes[-2] != "<locals>"
        if code.co_argcount and (is_method or code.co_varnames[0] == "self"):
            is_ours = str(each.f_globals.get("__name__")).startswith("sidecar.")
            if not (is_ours or _uses_snapshot(code)):
                (first,) = variables_of(each, code.co_varnames[:1]).values()
                if issubclass(type(first), nn.Module):
                    yield first, code.co_name == "forward"

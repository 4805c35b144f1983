"""Classifies a function's code: whether it is the user's, and whether it has loops to follow."""

import inspect
import os
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType, FrameType
from typing import Any

from ..._base.frames import uses_locals_dict
from ..._base.private_compiler import SEEN_COMPILING
from ..._base.private_loops import compiled_from
from .bytecode import LoopCode, has_loop, loops_in

_FOLDS = frozenset(("reduce", "accumulate"))
_NOT_THE_USERS = {"torch", "sidecar", "_pytest", "pluggy", "hypothesis", "numpy", "sympy"}
_STANDARD_LIBRARY = (os.path.dirname(os.__file__), "<frozen")
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(slots=True)
class FrameCopy:
    """Takes the place of a frame that `torch.compile` has removed, so that its loops are traced."""

    f_code: CodeType
    f_globals: dict[str, Any]
    f_back: Any = None
    variables: dict[str, Any] = field(default_factory=dict)
    f_lasti: int = 0

    @property
    def f_locals(self) -> dict[str, Any]:
        return dict(self.variables)


class CodeInfo:
    """What is known of one code object. The costly parts are worked out on first use."""

    def __init__(self, frame: FrameType | FrameCopy) -> None:
        self.code = code = frame.f_code
        is_users = not _is_library(frame) and not code.co_flags & _ASYNC
        self.has_folds = is_users and not _FOLDS.isdisjoint(code.co_names)
        """It may call a function again and again, through `functools.reduce` or the like."""
        self.has_loops = (
            is_users and has_loop(code) and not _is_import(frame) and not uses_locals_dict(code)
        )
        self.as_fold = _as_fold(code) if is_users else None
        self.asks_for_tracer = "gettrace" in code.co_names and is_users
        """It calls `sys.gettrace`, as scripts do to detect a debugger. Tracing then pauses."""
        original = compiled_from(code) if is_users else None
        self.hides_loop = original is not None and _hides_loop(original, code)
        """`torch.compile` made it from a function with a loop, which cannot be followed now."""
        may_loop = self.has_loops or self.has_folds or self.as_fold is not None
        self.is_of_interest = may_loop or self.asks_for_tracer or self.hides_loop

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


def _hides_loop(original: CodeType, compiled: CodeType) -> bool:
    if has_loop(compiled):  # after a graph break inside `try`, it jumps into the middle of a loop
        return bool(loops_in(original)) and not loops_in(compiled)
    return has_loop(original) and original not in SEEN_COMPILING


def _as_fold(code: CodeType) -> LoopCode | None:
    """Treats a function as a loop body for `reduce`: its result is its next first argument."""
    names = [name for name in code.co_varnames[: code.co_argcount] if name != "self"]
    return LoopCode(code, (names[0],), is_fold=True) if len(names) >= 2 else None


def _is_library(frame: FrameType | FrameCopy) -> bool:
    name, file = frame.f_globals.get("__name__"), frame.f_code.co_filename
    if type(name) is str and name.partition(".")[0] in _NOT_THE_USERS:
        return True
    return file.startswith(_STANDARD_LIBRARY) and "-packages" not in file


def _is_import(frame: FrameType | FrameCopy) -> bool:
    """Whether a frame is the top level of an installed package, which trains nothing."""
    code = frame.f_code
    is_main = frame.f_globals.get("__name__") == "__main__"
    return code.co_name == "<module>" and "-packages" in code.co_filename and not is_main

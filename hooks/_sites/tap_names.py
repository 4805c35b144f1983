"""Tells the name of a tap that has not run yet from a mistyped site path.

A wrong path must raise at once, and a tap's name must not. The only evidence at that moment is
whether the user's code refers to the `tap` function, under whatever name.
"""

import dis
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .._base.frames import user_frames, uses_locals_dict, variables_of
from .._intercept.process import TRACER
from .._intercept.taps import tap
from .index import SiteIndex


def may_be_tapped(index: SiteIndex, name: str) -> bool:
    """True if a method of the model calls `tap`, or the calling script does so with this name."""
    if name in TRACER.tap_names or index.is_dict:
        return True
    classes = {base for target in index.paths for base in type(target.module).__mro__}
    for cls in (cls for cls in classes if not cls.__module__.startswith("torch.")):
        if any(_calls_tap(code, scope) for code, scope in _code_in(vars(cls))):
            return True
    for frame in user_frames():
        own, visible = frame.f_code, frame.f_globals
        if not uses_locals_dict(own):
            names = (*own.co_varnames, *own.co_cellvars, *own.co_freevars)
            visible = visible | variables_of(frame, names)
        running = ((code, visible) for code in _with_nested(frame.f_code))
        for code, scope in (*running, *_code_in(frame.f_globals)):
            if name in code.co_consts and _calls_tap(code, scope):
                return True
    return False


def _calls_tap(code: CodeType, scope: Mapping[str, Any]) -> bool:
    """Whether code loads `tap`, from a variable or as an attribute of a Python module."""
    value: Any = None
    imported: Any = None
    for instruction in dis.get_instructions(code):
        name, operation = instruction.argval, instruction.opname
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            value = _attribute(value, name)
        elif operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST"):
            value = scope.get(name)
        elif operation == "IMPORT_NAME":  # inside the function, so there is no variable yet
            imported = sys.modules.get(name)
        elif operation == "IMPORT_FROM":
            value = _attribute(imported, name)
        if value is tap:
            return True
    return False


def _attribute(module: Any, name: str) -> Any:
    """An attribute of a Python module, read without running its `__getattr__`."""
    if module is sys.modules["sidecar"] and name == "tap":
        return tap  # that package imports its names on demand
    return vars(module).get(name) if isinstance(module, ModuleType) else None


def _code_in(namespace: Mapping[str, Any]) -> Iterator[tuple[CodeType, Mapping[str, Any]]]:
    """The code of each function in a namespace, with the variables that it can see."""
    for function in list(namespace.values()):
        while type(function) is FunctionType:
            scope = function.__globals__
            if function.__closure__:
                cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
                scope = scope | {name: _contents(cell) for name, cell in cells}
            yield from ((code, scope) for code in _with_nested(function.__code__))
            function = TRACER.wrappers.unwrap(function) or getattr(function, "__wrapped__", None)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)

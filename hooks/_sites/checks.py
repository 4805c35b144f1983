"""Checks site and signal names when a handle opens, and raises for those that can never match."""

import dis
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from sidecar.terms.errors import UsageError
from sidecar.terms.signals import GROUPS, VALUE, Group, groups_of, is_loop_state, matches

from .._base.frames import user_frames, uses_locals_dict, variables_of
from .._graph.targets import OUTPUT_SIGNALS, Builtin, Target
from .._intercept.loops.variables import in_closure
from .._intercept.process import TRACER
from .._intercept.taps import tap
from .index import SiteIndex
from .select import (
    Patterns,
    callable_targets,
    candidates,
    exists,
    listing,
    may_choose_loop,
    shortlist,
    user_classes,
)


def check_sites(index: SiteIndex, option: str, patterns: Iterable[str]) -> None:
    """Raises UsageError for a pattern that chooses nothing, and cannot name a tap or a loop."""
    for pattern in patterns:
        is_known = exists(index, pattern) or may_choose_loop(index, [pattern])
        if not is_known and not _may_be_tapped(index, pattern):
            raise UsageError(
                f"{option}: no site matches {pattern!r}. This model has: "
                f"{shortlist(listing(index))}"
            )


def check_dims(index: SiteIndex) -> None:
    """Checks the sites that `time_dim` and `batch_dim` name."""
    options = index.options
    for option, dims in (("time_dim", options.time_dim), ("batch_dim", options.batch_dim)):
        check_sites(index, option, [site for site in dims if site != "*"])


def check_signals(index: SiteIndex, sites: Patterns, signals: tuple[str, ...]) -> None:
    """Raises UsageError for a signal that no site has. A group may be empty if others are not."""
    wrong = [signal for signal in signals if not could_give(index, sites, signal)]
    if len(wrong) < len(signals):
        wrong = [signal for signal in wrong if signal not in GROUPS]
    if not wrong:
        return
    chosen = _chosen(index, sites)
    chosen = [target for target in chosen if isinstance(target, Builtin)] or chosen
    names = [name for target in (*chosen, *index.tensors.values()) for name in target.signals()]
    raise UsageError(f"no site here has the signal {wrong[0]!r}. They have: {shortlist(names)}")


def could_give(index: SiteIndex, sites: Patterns, signal: str) -> bool:
    """Whether any chosen site could have a signal. Custom outputs are unknown before a call."""
    if signal in ("all", "params", "param") and index.tensors:
        return True
    if groups_of(signal) == {Group.INFLUENCE}:
        return any(target.module is not None for target in _chosen(index, sites))
    if is_loop_state(signal):
        return may_choose_loop(index, sites)
    side = signal.removeprefix("reach.").removeprefix(VALUE).partition(".")[0]
    is_numbered = side in ("input", "output") and bool(groups_of(signal))
    for target in _chosen(index, sites):
        if is_numbered and target.has_numbered_signals():
            return True
        if any(matches(signal, name) for name in target.signals()):
            return True
    tap_may_appear = sites is None or not all(exists(index, pattern) for pattern in sites)
    return tap_may_appear and any(matches(signal, name) for name in OUTPUT_SIGNALS)


def _chosen(index: SiteIndex, sites: Patterns) -> list[Target]:
    return [target for target in callable_targets(index) if candidates(index, target, sites)]


def _may_be_tapped(index: SiteIndex, name: str) -> bool:
    """True if a method of the model calls `tap`, or the calling script does so with this name.

    A mistyped path must raise at once, and the name of a tap that has not run yet must not. The
    only evidence is whether the user's code refers to the `tap` function, under whatever name.
    """
    if name in TRACER.tap_names or index.is_dict:
        return True
    for cls in user_classes(index.paths):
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
            if names := function.__code__.co_freevars:
                scope = scope | {name: in_closure(function, name) for name in names}
            yield from ((code, scope) for code in _with_nested(function.__code__))
            function = TRACER.wrappers.unwrap(function) or getattr(function, "__wrapped__", None)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)

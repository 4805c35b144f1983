"""Finds the tensors in a loop's variables, without running any of the user's code.

That is why it avoids `getattr` and `isinstance`, which can call properties and `__class__`.
"""

from collections import deque
from collections.abc import Container, Iterator, Mapping
from enum import IntEnum, auto
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from ..._base.private_loops import MODULE_INTERNALS, buffers_and_children
from .bytecode import LoopCode

_DEPTH = 3
_DEEPEST_MODULE = 6  # down to here, a step to a submodule does not count for the depth
_MOST_ITEMS = 32  # of a longer list or dict, only the newest item is looked at
_MOST_VALUES = 2000
_SEQUENCES = (list, tuple, deque)
_OPAQUE = (type, ModuleType, str, int, float, type(None))


class AccessKind(IntEnum):
    """One step from a value to a value inside it. If two reach a tensor, the earlier names it."""

    ATTRIBUTE = auto()
    ITEM = auto()
    LAST = auto()
    """The item that was added last: `hs[-1]`."""
    COUNTED = auto()
    """The item at one of the loop's counters, plus an offset: `hs[t + 1]`."""


Step: TypeAlias = tuple[AccessKind, Any]
Scope: TypeAlias = Mapping[str, Any]


class Variable(NamedTuple):
    """A place that may hold a tensor: a variable's name, and the steps into its value."""

    name: str
    steps: tuple[Step, ...] = ()

    def label(self) -> str:
        """`hs.0` for `hs[0]`, `hs` for `hs[-1]`, and `h` for `self.h`."""
        parts = [
            str(key) for kind, key in self.steps if kind in (AccessKind.ATTRIBUTE, AccessKind.ITEM)
        ]
        if self.name != "self" or not parts:
            parts.insert(0, self.name)
        return ".".join(parts)

    def fetch(self, scope: Scope) -> Tensor | None:
        """The tensor that it holds now, if any."""
        value = scope.get(self.name)
        for step in self.steps:
            value = _take(value, step, scope)
        return value if issubclass(type(value), Tensor) else None


def scan(
    loop: LoopCode, scope: Scope, called: Container[int] | None
) -> list[tuple[Variable, Tensor]]:
    """Finds every tensor inside the variables that a loop may carry, the shallowest first.

    It looks into a submodule only if the loop mentions it or its `id` is in `called`. With
    `called=None` it looks into all.
    """
    counters = [name for name in loop.assigned if type(scope.get(name)) is int]
    values = [(Variable(name), scope.get(name), _DEPTH) for name in loop.carried]
    found: list[tuple[Variable, Any]] = []
    for variable, value, depth in values:
        if issubclass(type(value), Tensor):
            found.append((variable, value))
        elif depth and len(values) < _MOST_VALUES:
            for step in _steps_into(value, counters):
                inner = _take(value, step, scope)
                if issubclass(type(inner), _OPAQUE):
                    continue
                left = depth - 1
                if issubclass(type(inner), nn.Module):
                    if not (step[1] in loop.attributes or _holds_any(inner, called)):
                        continue
                    if len(variable.steps) < _DEEPEST_MODULE:
                        left = depth
                values.append((Variable(variable.name, (*variable.steps, step)), inner, left))
    return found


def _holds_any(module: nn.Module, called: Container[int] | None) -> bool:
    """Whether a module or one of its children was called. A ModuleList itself never is."""
    _, children = buffers_and_children(module)
    if called is None or id(module) in called:
        return True
    return type(children) is dict and any(id(child) in called for child in children.values())


def _steps_into(value: Any, counters: list[str]) -> Iterator[Step]:
    """Each way to get a value out of this one: its attributes, or its items."""
    cls = type(value)
    base: Any = next((each for each in (*_SEQUENCES, dict) if issubclass(cls, each)), None)
    if base is None or _fields(cls):
        if not issubclass(cls, _OPAQUE):
            yield from ((AccessKind.ATTRIBUTE, name) for name in _attribute_names(value))
        return
    if base.__len__(value) <= _MOST_ITEMS:
        keys = list(dict.keys(value)) if base is dict else range(base.__len__(value))
        yield from ((AccessKind.ITEM, key) for key in keys if type(key) in (int, str))
    if base is not tuple:
        yield AccessKind.LAST, None
        yield from (
            (AccessKind.COUNTED, (name, offset)) for name in counters for offset in (0, 1, -1)
        )


def _fields(cls: type) -> tuple[str, ...]:
    """The field names of a named tuple. Empty for any other class."""
    return getattr(cls, "_fields", ()) if cls is not tuple and issubclass(cls, tuple) else ()


def _attribute_names(value: Any) -> list[str]:
    cls = type(value)
    if cls is FunctionType:
        return list(value.__code__.co_freevars)
    names = [name for name in _own_attributes(value) if type(name) is str]
    if issubclass(cls, nn.Module):
        buffers, children = buffers_and_children(value)
        names = [name for name in names if name not in MODULE_INTERNALS]
        if type(buffers) is dict:  # TorchScript has wrappers
            names += [*buffers, *children]
    elif "__slots__" in vars(cls):
        names += [name for name, each in vars(cls).items() if type(each) is MemberDescriptorType]
    return [*_fields(cls), *names]


def _own_attributes(value: Any) -> dict[Any, Any]:
    if not type(value).__dictoffset__:
        return {}
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


def _take(value: Any, step: Step, scope: Scope) -> Any:
    """One step into a value. None if there is nothing."""
    kind, key = step
    if kind is AccessKind.ATTRIBUTE:
        return _attribute(value, key)
    if kind is AccessKind.COUNTED:
        counter = scope.get(key[0])
        if type(counter) is not int:
            return None
        key = counter + key[1]
    cls = type(value)
    if issubclass(cls, dict):
        if kind is AccessKind.LAST:
            return next(reversed(dict.values(value)), None)
        return dict.get(value, key)
    base: Any
    for base in _SEQUENCES:
        if issubclass(cls, base):
            index = base.__len__(value) - 1 if kind is AccessKind.LAST else key
            if type(index) is int and 0 <= index < base.__len__(value):
                return base.__getitem__(value, index)
    return None


def _attribute(value: Any, name: str) -> Any:
    """Like `getattr`, but it runs no property or `__getattr__`. None if there is none."""
    cls = type(value)
    if cls is FunctionType:
        return in_closure(value, name)
    attributes = _own_attributes(value)
    if name in attributes:
        return attributes[name]
    if issubclass(cls, nn.Module):
        for table in buffers_and_children(value):
            if type(table) is dict and name in table:
                return table[name]
    if name in _fields(cls):
        return tuple.__getitem__(value, _fields(cls).index(name))
    slot = vars(cls).get(name)
    if type(slot) is not MemberDescriptorType:
        return None
    try:
        return slot.__get__(value)
    except AttributeError:  # not assigned yet
        return None


def in_closure(function: FunctionType, name: str) -> Any:
    """The value of a variable that a function takes from the one around it, or None."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    try:
        return cells[name].cell_contents
    except (KeyError, ValueError):  # another function by now, or not assigned yet
        return None

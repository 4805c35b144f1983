"""Replacing attributes of torch and of the user's classes, and putting them back."""

import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeAlias

from torch import nn

Function: TypeAlias = Callable[..., Any]
_ABSENT = object()
_MOST_KEPT = 256


class Patches:
    """A set of changes that are undone together."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, str, Any, Any]] = []  # owner, name, before, ours
        self._handles: list[Any] = []

    def set(self, owner: Any, name: str, ours: Any) -> None:
        """Replaces an attribute."""
        self._replaced.append((owner, name, vars(owner).get(name, _ABSENT), ours))
        setattr(owner, name, ours)

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Function], Function]) -> None:
        """Replaces a function with `wrapper(function)`."""
        self.set(owner, name, wrapper(getattr(owner, name)))

    def keep(self, handle: Any) -> None:
        """Takes a hook's handle, to remove the hook in `undo`."""
        self._handles.append(handle)

    def undo(self) -> None:
        """Leaves everything as it was found."""
        while self._handles:
            self._handles.pop().remove()
        while self._replaced:
            owner, name, before, ours = self._replaced.pop()
            if vars(owner).get(name) is not ours:
                continue  # someone has wrapped ours, which passes every call through from now on
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


class WrapperCache:
    """Gives a function the same wrapper every time, or torch.compile would compile it again."""

    def __init__(self) -> None:
        self._wrappers: weakref.WeakValueDictionary[int, Function] = weakref.WeakValueDictionary()
        self._recent: dict[int, Function] = {}

    def get(self, original: Function, wrap: Callable[[Function], Function]) -> Function:
        """The wrapper of a function, made by `wrap` if there is none."""
        wrapper = self._wrappers.get(id(original))
        if wrapper is None:
            wrapper = self._wrappers[id(original)] = wrap(original)
        self._recent[id(original)] = wrapper
        return wrapper

    def is_wrapper(self, function: Any) -> bool:
        """Whether a function is one of ours."""
        return self._wrappers.get(id(getattr(function, "__wrapped__", None))) is function

    def trim(self) -> None:
        """Lets go of the oldest wrappers, which keep the user's classes alive."""
        while len(self._recent) > _MOST_KEPT:
            del self._recent[next(iter(self._recent))]


def own_forward(cls: type) -> Function | None:
    """The `forward` that a module class itself defines, if it is a plain function."""
    forward = vars(cls).get("forward")
    if cls is not nn.Module and type(forward) is FunctionType:
        return forward
    return None

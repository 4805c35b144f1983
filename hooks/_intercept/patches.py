"""Replacing attributes of torch and of the user's classes, and putting them back."""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeAlias

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._base.private import eager, eager_shell

Function: TypeAlias = Callable[..., Any]
_ABSENT = object()
_MOST_KEPT = 256
_TORCH_LAYERS = ("torch.nn.modules.", "torch.nn.utils.", "torch.ao.nn.")
_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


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

    def call_after(self, owner: Any, name: str, hook: Function) -> None:
        """Makes a method call `hook` with the same arguments, except in a `torch.compile` graph."""
        method, hook = getattr(owner, name), eager(hook)

        @functools.wraps(method)
        @eager_shell
        def call_and_hook(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if not is_dynamo_compiling():
                hook(*args, **kwargs)
            return result

        self.set(owner, name, call_and_hook)

    def keep(self, handle: Any) -> None:
        """Keeps a hook's handle, so that `undo` removes the hook."""
        self._handles.append(handle)

    def make_lasting(self, owner: Any, name: str) -> None:
        """Has `undo` leave one replacement in place."""
        self._replaced = [each for each in self._replaced if each[:2] != (owner, name)]

    def undo(self) -> None:
        """Leaves everything as it was found."""
        while self._handles:
            self._handles.pop().remove()
        while self._replaced:
            owner, name, before, ours = self._replaced.pop()
            if vars(owner).get(name) is not ours:
                continue  # someone has wrapped ours, so it stays, and only passes calls through
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


class WrapperCache:
    """Gives a function the same wrapper every time, or torch.compile would compile it again."""

    def __init__(self) -> None:
        self._wrappers: weakref.WeakValueDictionary[int, Function] = weakref.WeakValueDictionary()
        self._originals: weakref.WeakKeyDictionary[Function, weakref.ref[Function]] = (
            weakref.WeakKeyDictionary()
        )
        self._recent: dict[int, Function] = {}

    def get(self, original: Function, wrap: Callable[[Function], Function]) -> Function:
        """The wrapper of a function, made by `wrap` if there is none."""
        wrapper = self._wrappers.get(id(original))
        if wrapper is None:
            wrapper = self._wrappers[id(original)] = wrap(original)
            self._originals[wrapper] = weakref.ref(original)
        self._recent[id(original)] = wrapper
        return wrapper

    def unwrap(self, function: Function) -> Function | None:
        """The function that one of our wrappers stands for. None if it is not one of ours."""
        original = self._originals.get(function)
        return None if original is None else original()

    def trim(self) -> None:
        """Lets go of the oldest wrappers, which keep the user's classes alive."""
        while len(self._recent) > _MOST_KEPT:
            del self._recent[next(iter(self._recent))]


def own_forward(cls: type) -> Function | None:
    """The `forward` that a module class itself defines, if it is a plain function or method."""
    forward = vars(cls).get("forward")
    # Torch's compiler, exporter and wrappers have modules of their own, which are never sites.
    package = str(cls.__module__)
    if package.startswith("torch.") and not package.startswith(_TORCH_LAYERS):
        return None
    if cls is nn.Module or type(forward) is not FunctionType or not forward.__code__.co_nlocals:
        return None
    # The body of a generator or coroutine runs after the call has returned.
    return None if forward.__code__.co_flags & _RUNS_LATER else forward

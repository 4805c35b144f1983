"""Remembers which module is a copy of which, and which holds which, from the tracer's events."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import nn

from .._base.private import children
from .._graph.events import ChildAdded, ModuleCopied, TracerEvent, WeightsLoaded

Value = TypeVar("Value")


class ByModule(Generic[Value]):
    """A weak dict of modules. It goes by `id`, as a module may define `__eq__`."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[nn.Module], Value]] = {}

    def get(self, module: nn.Module) -> Value | None:
        item = self._items.get(id(module))
        return None if item is None else item[1]

    def set(self, module: nn.Module, value: Value) -> None:
        key, items = id(module), self._items
        items[key] = weakref.ref(module, lambda _: items.pop(key, None)), value


@dataclass(eq=False)
class CopyGroup:
    """A module, the `source`, and all its copies."""

    source: "weakref.ref[nn.Module]"
    has_copies: bool = False
    is_used: bool = False
    """One of them has been called with gradients."""
    optimized: set[int] | None = None
    """The `id` of each parameter that had an optimizer when the group's training began."""
    models: dict[Hashable, Any] = field(default_factory=dict)
    """The group's `Model` for each `ModelSignature`, as a copy may be wrapped or changed."""


@dataclass(frozen=True, slots=True)
class CopyInfo:
    """A module's place in its group."""

    group: CopyGroup
    is_copy: bool = False
    is_late: bool = False
    """It was copied after the group's training had begun."""


class CopyTracker:
    """Groups the modules made by `copy.deepcopy(a)` or `b.load_state_dict(a.state_dict())`."""

    def __init__(self) -> None:
        self._infos: ByModule[CopyInfo] = ByModule()
        self._parents: ByModule[weakref.ref[nn.Module]] = ByModule()

    def on_event(self, event: TracerEvent) -> None:
        """Notes a new copy, or a new submodule."""
        if isinstance(event, ChildAdded) and self.parent(event.child) is None:
            self._parents.set(event.child, weakref.ref(event.parent))
        elif isinstance(event, ModuleCopied):
            self.note_copy(event.source, event.copy)
        elif isinstance(event, WeightsLoaded):
            # A target network is loaded again and again, and stays the model that it is.
            info = self._infos.get(event.copy)
            if not (info and info.group.models):
                self.note_copy(event.source, event.copy)

    def of(self, module: nn.Module) -> CopyInfo:
        """A module's place in its group. One that is no copy starts a group of its own."""
        return self._infos.get(module) or self.start_group(module)

    def is_related(self, module: nn.Module) -> bool:
        """Whether a module is a copy, or has been copied."""
        info = self._infos.get(module)
        return info is not None and info.group.has_copies

    def start_group(self, module: nn.Module) -> CopyInfo:
        """Makes a module the source of a new group."""
        info = CopyInfo(CopyGroup(weakref.ref(module)))
        self._infos.set(module, info)
        return info

    def note_copy(self, source: nn.Module, copy: nn.Module) -> None:
        """Adds a module to the group of the one that it was made from."""
        group = self.of(source).group
        group.has_copies = True
        self._infos.set(copy, CopyInfo(group, is_copy=True, is_late=group.is_used))

    def parent(self, module: nn.Module) -> nn.Module | None:
        """The module that this one was added to, if it still holds it."""
        ref = self._parents.get(module)
        parent = None if ref is None else ref()
        if parent is not None and any(child is module for child in children(parent).values()):
            return parent
        return None

"""The targets that are being listened to, and who listens to each."""

import weakref
from collections.abc import Hashable, Iterable

from torch import nn

from .._graph.protocols import Listener
from .._graph.targets import Tap, Target, new_target
from .patches import Function
from .plans import Plan
from .running import CallContext


class Entry:
    """One target's listeners, and what has been worked out from them."""

    __slots__ = (
        "context",
        "is_claimed",
        "is_discovered",
        "listeners",
        "log",
        "owner",
        "plan",
        "target",
    )

    def __init__(self, target: Target, owner: "weakref.ref[nn.Module] | None") -> None:
        self.target = target
        self.owner = owner
        """Its callback removes the entry when the module dies, before the `id` is used again."""
        self.listeners: list[Listener] = []
        self.plan: Plan | None = None
        """None if it has to be worked out again."""
        self.context: CallContext | None = None
        """That of a traced call outside any checkpoint, made with the plan."""
        self.log: Function | None = None
        """What is called in place of `forward`, if the plan lets the calls be logged."""
        self.is_discovered = False
        """`sidecar run` has been told of it."""
        self.is_claimed = False
        """The script watches it itself, so `sidecar run` does not."""


class Registry:
    """Holds a target only while someone listens, so what was learnt ends with its handles."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self.routes: dict[Hashable, Function | None] = {}
        """By a module's `id`: what our proxy of its `forward` calls, in place of the tracer.

        None stands for the module's own `forward`.
        """
        self._paused_routes: dict[Hashable, Function | None] | None = None
        self.changes = 0
        """Counts the times that plans have been dropped."""

    def remove(self, key: Hashable) -> None:
        """Forgets a target."""
        if (entry := self.entries.get(key)) is not None:
            self.invalidate([entry.target])
            self.entries.pop(key, None)

    def add_route(self, entry: Entry) -> None:
        """Lets a module's calls skip the tracer, for as long as its plan holds."""
        routes = self.routes if self._paused_routes is None else self._paused_routes
        routes[entry.target.key] = entry.log

    def pause_routes(self, is_paused: bool) -> None:
        """While loops are traced, the tracer must see every call."""
        if is_paused and self._paused_routes is None:
            self._paused_routes = self.routes.copy()
            self.routes.clear()
        elif not is_paused and self._paused_routes is not None:
            self.routes.update(self._paused_routes)
            self._paused_routes = None

    def target_of(self, module: nn.Module) -> Target:
        """A module's target. A new one is not registered until it is subscribed to."""
        entry = self.entries.get(id(module))
        return new_target(module) if entry is None else entry.target

    def add(self, target: Target, owner: nn.Module | None) -> Entry:
        """The entry of a target, made if need be. It lasts no longer than `owner`."""
        key, entries = target.key, self.entries
        if key not in entries:
            ref = None if owner is None else weakref.ref(owner, lambda _: self.remove(key))
            entries[key] = Entry(target, ref)
        return entries[key]

    def subscribe(self, listener: Listener, target: Target) -> None:
        """Makes a listener one of a target's."""
        entry = self.add(target, target.module)
        if listener not in entry.listeners:
            entry.listeners.append(listener)
            self.invalidate([entry.target])

    def unsubscribe(self, listener: Listener, target: Target) -> None:
        """Undoes `subscribe`."""
        entry = self.entry_of(target)
        if entry is not None and listener in entry.listeners:
            entry.listeners.remove(listener)
            self.invalidate([entry.target])
            if not (entry.listeners or entry.is_discovered):
                self.remove(target.key)

    def entry_of(self, target: Target) -> Entry | None:
        """A target's entry, if it is still registered."""
        entry = self.entries.get(target.key)
        return entry if entry is not None and entry.target is target else None

    def listeners_of(self, target: Target) -> list[Listener]:
        """Those who subscribe to a target."""
        entry = self.entry_of(target)
        return [] if entry is None else list(entry.listeners)

    def invalidate(self, targets: Iterable[Target]) -> None:
        """Has the listeners of these targets asked again what they need."""
        self.changes += 1
        paused = self._paused_routes or {}
        for target in targets:
            if (entry := self.entries.get(target.key)) is not None:
                entry.plan = entry.log = None
                self.routes.pop(target.key, None)
                paused.pop(target.key, None)

    def taps(self) -> list[Target]:
        """Every tap that has been called."""
        targets = (entry.target for entry in list(self.entries.values()))
        return [target for target in targets if isinstance(target, Tap)]

    def claim(self, targets: Iterable[Target]) -> None:
        """Tells `sidecar run` to leave these targets to the script's own `watch`."""
        for target in targets:
            self.add(target, target.module).is_claimed = True

    def is_claimed(self, target: Target) -> bool:
        """Whether `claim` was called on a target."""
        entry = self.entry_of(target)
        return entry is not None and entry.is_claimed

    def forget_discovery(self) -> None:
        """Has every target reported as new at its next call."""
        for entry in list(self.entries.values()):
            entry.is_discovered = False
            self.invalidate([entry.target])

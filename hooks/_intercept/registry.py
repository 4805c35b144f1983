"""The targets that are being listened to, and who listens to each."""

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from torch import nn

from .._graph.protocols import Listener
from .._graph.targets import Target, new_target
from .patches import Function
from .plans import Plan
from .running import CallContext


@dataclass(slots=True, eq=False)
class Entry:
    """One target, its listeners, and their cached `Plan`."""

    target: Target
    owner: weakref.ref[nn.Module] | None
    """Its callback removes the entry when the module dies, before the `id` is reused."""
    listeners: list[Listener] = field(default_factory=list)
    plan: Plan | None = None
    """None until the listeners have been asked again."""
    context: CallContext | None = None
    """The context that all traced calls outside checkpoints share."""
    log: Function | None = None
    """What is called in place of `forward`, if the plan lets the calls be logged."""
    is_discovered: bool = False
    """Whether `TargetFound` has been sent for it."""
    is_claimed: bool = False
    """The script watches it itself, so `sidecar run` does not."""


class Registry:
    """Maps each module's `id` to its `Entry`. An entry goes with its last listener."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self.routes: dict[Hashable, Function | None] = {}
        """Shortcuts past the tracer: by a module's `id`, what the proxy of its `forward` calls.

        It is the module's `CallLog`, or None for the original `forward`.
        """
        self._paused_routes: dict[Hashable, Function | None] | None = None
        self.changes = 0
        """How many times `invalidate` has been called, by which others check their caches."""

    def remove(self, key: Hashable) -> None:
        """Forgets a target."""
        if (entry := self.entries.get(key)) is not None:
            self.invalidate([entry.target])
            self.entries.pop(key, None)

    def add_route(self, entry: Entry) -> None:
        """Lets a module's calls skip the tracer, until its plan is invalidated."""
        routes = self.routes if self._paused_routes is None else self._paused_routes
        routes[entry.target.key] = entry.log

    def pause_routes(self, is_paused: bool) -> None:
        """Turns the shortcuts off or on. While loops are traced, we must see every call."""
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
        """Adds a listener to a target."""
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
        """The listeners that subscribe to a target."""
        entry = self.entry_of(target)
        return [] if entry is None else list(entry.listeners)

    def invalidate(self, targets: Iterable[Target]) -> None:
        """Drops the cached plans of these targets, so that their listeners are asked again."""
        self.changes += 1
        paused = self._paused_routes or {}
        for target in targets:
            if (entry := self.entries.get(target.key)) is not None:
                entry.plan = entry.log = None
                self.routes.pop(target.key, None)
                paused.pop(target.key, None)

    def targets(self) -> list[Target]:
        """Every registered target."""
        return [entry.target for entry in list(self.entries.values())]

    def claim(self, targets: Iterable[Target]) -> None:
        """Tells `sidecar run` to leave these targets to the script's own `watch`."""
        for target in targets:
            self.add(target, target.module).is_claimed = True

    def is_claimed(self, target: Target) -> bool:
        """Whether `claim` was called on a target."""
        entry = self.entry_of(target)
        return entry is not None and entry.is_claimed

    def forget_discovery(self, targets: Iterable[Target]) -> None:
        """Makes these targets be reported to `sidecar run` again at their next call."""
        for target in targets:
            if (entry := self.entry_of(target)) is not None:
                entry.is_discovered = False
                self.invalidate([target])

"""The loops that have become sites. One `for` statement is a site for each set of weights."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NamedTuple

from ..._base.frames import modules_around
from ..._base.modules import unwrap
from ..._base.private import Node, own_parameters
from ..._graph.nodes import leaves_of, walk
from ..._graph.protocols import Listener
from ..._graph.targets import Target
from ..contexts import plan_for
from ..registry import Entry
from ..tracer import Tracer
from .bytecode import LoopCode
from .target import Loop, LoopCalled, LoopWeight
from .variables import Variable


class LoopLocation(NamedTuple):
    """Which module runs a loop."""

    owner: Target | None
    is_in_forward: bool
    """It runs inside that module's `forward`, whose call resumes a paused tracing in time."""
    caller: CodeType | None
    """For a fold: the code that calls `reduce`."""


@dataclass(eq=False)
class KnownLoop:
    """A loop that is a site, with its weights and the variables that are its state."""

    loop: Loop
    code: LoopCode
    location: LoopLocation
    weights: frozenset[LoopWeight]
    variables: list[Variable] = field(default_factory=list)
    offered_to: weakref.WeakSet[Listener] = field(default_factory=weakref.WeakSet)


class KnownLoops:
    """Finds the site of a running loop. A loop is forgotten when the registry drops its target."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._by_code: dict[LoopCode, list[KnownLoop]] = {}

    def of(self, code: LoopCode) -> list[KnownLoop]:
        """The sites of one loop statement."""
        return self._by_code.get(code, [])

    def needs_whole_states(self, code: LoopCode) -> bool:
        """Whether a listener needs more of a loop's forward states than a summary."""
        entries = (self._tracer.registry.entry_of(known.loop) for known in self.of(code))
        spec = (plan_for(self._tracer, entry).spec for entry in entries if entry is not None)
        return any(each.statistics and not each.may_summarise for each in spec)

    def wanted(self) -> list[KnownLoop]:
        """The loops that a listener records or steers just now. It forgets those that are gone."""
        tracer, found = self._tracer, []
        for code, loops in list(self._by_code.items()):
            entries = {known: tracer.registry.entry_of(known.loop) for known in loops}
            loops[:] = [known for known, entry in entries.items() if entry is not None]
            if not loops:
                self._by_code.pop(code, None)
            for known, entry in entries.items():
                if entry is not None and plan_for(tracer, entry).is_active:
                    found.append(known)
        return found

    def location_of(self, frame: FrameType, caller: CodeType | None = None) -> LoopLocation:
        """A loop's owner is the innermost running module that has weights or has a listener."""
        tracer, owner = self._tracer, None
        for module, is_forward in modules_around(frame):
            module = unwrap(module)
            is_in_model = id(module) in tracer.registry.entries and bool(
                tracer.registry.entries[id(module)].listeners
            )
            if owner is None and (is_in_model or next(module.parameters(), None) is not None):
                if (entry := tracer.find(module)) is not None:
                    plan_for(tracer, entry)  # under `sidecar run`, this finds the model
                    owner = entry.target
                else:
                    owner = _UnwatchedModule(id(module), module)
            if owner is not None and is_forward:
                return LoopLocation(owner, not isinstance(owner, _UnwatchedModule), caller)
        return LoopLocation(owner, False, caller)

    def match(
        self, code: LoopCode, location: LoopLocation, weights: frozenset[LoopWeight]
    ) -> KnownLoop | None:
        """The known loop with these weights, or more or fewer, as a branch may skip some."""
        alike = [
            each for each in self.of(code) if _key(each.location.owner) == _key(location.owner)
        ]
        alike = [each for each in alike if self._tracer.registry.entry_of(each.loop)]
        for known in alike:
            if known.weights == weights:
                return known
        for known in alike:
            if known.weights <= weights or weights <= known.weights:
                return known
        for known in alike:
            if known.loop.last_called != self._tracer.passes.begun and _may_be_replaced(known):
                known.weights = weights
                return known
        return None

    def add(
        self,
        code: LoopCode,
        location: LoopLocation,
        weights: frozenset[LoopWeight],
        roots: Iterable[Node],
    ) -> KnownLoop:
        """Registers a new loop. It is removed again unless `offer` finds it a listener."""
        loop = Loop(location.owner)
        loop.leaves = frozenset(weight.leaf for weight in weights)
        if location.owner is None and not weights:
            loop.leaves = _leaves_behind(roots)
        self._tracer.registry.add(loop, None if location.owner is None else location.owner.module)
        known = KnownLoop(loop, code, location, weights)
        self._by_code.setdefault(code, []).append(known)
        return known

    def offer(self, known: KnownLoop, may_have_run_unseen: bool) -> Entry | None:
        """Lets the listeners adopt a loop. Returns its entry, if it has a listener."""
        tracer = self._tracer
        entry = tracer.registry.entry_of(known.loop)
        unasked = [each for each in tracer.everyone() if each not in known.offered_to]
        known.offered_to.update(unasked)
        tracer.send_event(unasked, LoopCalled(known.loop, may_have_run_unseen))
        if entry is not None and not entry.listeners:
            tracer.registry.remove(known.loop.key)
            self._by_code[known.code].remove(known)
            return None
        return entry


class _UnwatchedModule(Target):
    """A module that nobody listens to. Its loop may still run the weights of a model."""


def _key(owner: Target | None) -> object:
    return None if owner is None else owner.key


def _may_be_replaced(known: KnownLoop) -> bool:
    """Whether a loop's weights may be gone, as when a script makes new tensors at each update."""
    if not any(weight.is_parameter for weight in known.weights):
        return True
    owner = known.location.owner
    if owner is None or owner.module is None:
        return False
    held = {id(each) for part in owner.module.modules() for each in own_parameters(part).values()}
    return held.isdisjoint(weight.leaf for weight in known.weights)


def _leaves_behind(roots: Iterable[Node]) -> frozenset[int]:
    return frozenset(map(id, leaves_of(walk(roots))))

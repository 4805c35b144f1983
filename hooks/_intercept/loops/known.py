"""Remembers, from step to step, the Python loops that were found to be recurrent.

One `for` statement that runs with two sets of weights, as in two layers, counts as two sites.
"""

from collections.abc import Iterable
from types import CodeType, FrameType

from ..._base.frames import modules_around
from ..._base.modules import unwrap
from ..._base.private import Node, own_parameters
from ..._graph.nodes import leaves_of, walk
from ..._graph.targets import Target
from ..contexts import plan_for
from ..registry import Entry
from ..tracer import TRACER
from .bytecode import LoopCode
from .frames import CodeInfo
from .target import Loop, LoopCalled, LoopLocation, LoopWeight


class KnownLoops:
    """Finds the site of a running loop. A loop is forgotten when the registry drops its target."""

    def __init__(self) -> None:
        self._by_code: dict[LoopCode, list[Loop]] = {}
        self.rejected: set[LoopCode] = set()
        """The loops that were examined and are not sites, such as a loop over a stack of layers."""
        self.infos: dict[int, CodeInfo] = {}
        """By the code's `id`, since hashing a code object is slow."""
        self.may_be_incomplete = False
        """Autograd nodes have been made while tracing was paused, so a loop may have run unseen."""

    def of(self, code: LoopCode) -> list[Loop]:
        """The sites of one loop statement."""
        return self._by_code.get(code, [])

    def needs_whole_states(self, code: LoopCode) -> bool:
        """Whether a listener needs more of a loop's forward states than a summary."""
        entries = filter(None, map(TRACER.registry.entry_of, self.of(code)))
        specs = (plan_for(entry).spec for entry in entries)
        return any(spec.statistics and not spec.may_summarise for spec in specs)

    def wanted(self) -> list[Loop]:
        """Returns the loops now being recorded or steered, and forgets unregistered loops."""
        found = []
        for code, loops in list(self._by_code.items()):
            entries = {loop: entry for loop in loops if (entry := TRACER.registry.entry_of(loop))}
            loops[:] = entries
            if not loops:
                self._by_code.pop(code, None)
            found += [loop for loop, entry in entries.items() if plan_for(entry).is_active]
        return found

    def match(
        self, code: LoopCode, location: LoopLocation, weights: frozenset[LoopWeight]
    ) -> Loop | None:
        """Finds the loop with these weights, or a subset or superset: a branch may skip some."""
        registered = filter(TRACER.registry.entry_of, self.of(code))
        alike = [loop for loop in registered if _key(loop.owner) == _key(location.owner)]
        for loop in alike:
            if loop.weights == weights:
                return loop
        for loop in alike:
            if loop.weights <= weights or weights <= loop.weights:
                return loop
        for loop in alike:
            if loop.last_called != TRACER.passes.begun and _may_be_replaced(loop):
                loop.weights = weights
                return loop
        return None

    def add(self, loop: Loop, roots: Iterable[Node]) -> None:
        """Registers a new loop. It is removed again unless `offer` finds it a listener."""
        if loop.owner is None and not loop.weights:
            loop.leaves = frozenset(map(id, leaves_of(walk(roots))))
        TRACER.registry.add(loop, None if loop.owner is None else loop.owner.module)
        self._by_code.setdefault(loop.code, []).append(loop)

    def offer(self, loop: Loop, is_new: bool) -> Entry | None:
        """Asks each listener once to subscribe to a loop. Returns its registry entry if any has."""
        entry = TRACER.registry.entry_of(loop)
        unasked = [each for each in TRACER.everyone() if each not in loop.offered_to]
        loop.offered_to.update(unasked)
        may_have_run_unseen = is_new and self.may_be_incomplete and not loop.location.is_in_forward
        TRACER.send_event(unasked, LoopCalled(loop, may_have_run_unseen))
        if entry is not None and not entry.listeners:
            TRACER.registry.remove(loop.key)
            self._by_code[loop.code].remove(loop)
            return None
        return entry


def location_of(frame: FrameType, caller: CodeType | None = None) -> LoopLocation:
    """Locates a loop by its owner: the innermost running module with weights or a listener."""
    owner = None
    for module, is_forward in modules_around(frame):
        module = unwrap(module)
        entry = TRACER.registry.entries.get(id(module))
        is_in_model = entry is not None and bool(entry.listeners)
        if owner is None and (is_in_model or next(module.parameters(), None) is not None):
            if (entry := TRACER.find(module)) is not None:
                plan_for(entry)  # under `sidecar run`, this finds the model
                owner = entry.target
            else:
                owner = _UnwatchedModule(id(module), module)
        if owner is not None and is_forward:
            return LoopLocation(owner, not isinstance(owner, _UnwatchedModule), caller)
    return LoopLocation(owner, False, caller)


class _UnwatchedModule(Target):
    """A module that nobody listens to. Its loop may still run the weights of a model."""


def _key(owner: Target | None) -> object:
    return None if owner is None else owner.key


def _may_be_replaced(loop: Loop) -> bool:
    """Whether a loop's weights may be gone, as when a script makes new tensors at each update."""
    if not any(weight.is_parameter for weight in loop.weights):
        return True
    owner = loop.owner
    if owner is None or owner.module is None:
        return False
    held = {id(each) for part in owner.module.modules() for each in own_parameters(part).values()}
    return held.isdisjoint(weight.leaf for weight in loop.weights)

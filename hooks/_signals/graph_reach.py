"""`reach` through the user's own operations between timesteps, by means of a `SideBackward`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched
from .._base.private import Node, node_id
from .._graph.backward import Graph
from .._graph.builtin_call import BuiltinCall, LayerKeys
from .._graph.module_call import ModuleCall, Paths
from .._graph.node_hooks import receivers_of
from .._graph.nodes import Key
from .._graph.sequences import Sequence
from .._graph.stack_call import unstack
from .._graph.targets import Builtin, Custom
from .._replay.scan import plain_maths
from .collector import Collector, Reached, SitePass
from .masks import nonzero, resized
from .reach import Reach
from .safe_nodes import Refusal
from .side_backward import Grads, SideBackward, path_between

_Calls: TypeAlias = dict[Any, list[Node]]
"""The calls of one sequence, each with the nodes that made its outputs."""


class ReachThroughGraph(Collector):
    """The `reach` of a custom target, or of a built-in with other operations between its calls."""

    def __init__(self, at: SitePass) -> None:
        super().__init__(at)
        self._sequences: list[SequenceReach] = []

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        target = at.site.target
        if "reach" not in at.choice.groups:
            return False
        if isinstance(target, Builtin):
            states = target.family.states
            return target.history.indirect and any(at.wants(f"reach.{name}") for name in states)
        return isinstance(target, Custom) and at.choice.names_reach(at.site)

    def attach(self, graph: Graph) -> None:
        at = self.at
        for each in sequence_reaches(at, graph, Reach, SideBackward):
            refusal = each.refusal(is_asked_for=at.choice.names_reach(at.site))
            if refusal is None:
                each.side.attach(at.listen, each.seed)
                self._sequences.append(each)
            elif refusal.can_be_allowed:
                at.miss("reach", f"{refusal.reason}. Ask for `reach` by name to allow it")
            else:
                at.miss("reach", refusal.reason)

    def reduce(self, calls: Reached) -> None:
        for each in self._sequences:
            if each.side.failure is None:
                each.finish()
            else:
                self.at.miss("reach", each.side.failure)


def sequence_reaches(
    at: SitePass,
    graph: Graph,
    reducer: type[Reach],
    side: type[SideBackward],
    most_calls: float = math.inf,
) -> Iterator["SequenceReach"]:
    """Yields a `SequenceReach` for the last `most_calls` of each of a site's sequences.

    It skips a built-in's sequence whose calls pass the state straight on, as the replay gives that.
    """
    site = at.site
    sequences: dict[Sequence, _Calls] = {}
    for node in graph.nodes:
        for call, _, _ in receivers_of(node):
            if call.target is site.target:
                sequence, index = call.position.locate(site.named)
                if len(sequence.shapes) - index <= most_calls:
                    sequences.setdefault(sequence, {}).setdefault(call, []).append(node)
    for sequence, calls in sequences.items():
        if not isinstance(site.target, Builtin):
            yield _CustomReach(reducer(at, sequence), side, calls)
        elif not sequence.direct:
            yield _BuiltinReach(reducer(at, sequence), side, calls, graph)


class SequenceReach(ABC):
    """Starts a second gradient at each sample's origin, and adds it to `reach` at every call."""

    side: SideBackward

    def __init__(self, reach: Reach) -> None:
        self.at, self.sequence, self.reach = reach.at, reach.sequence, reach
        self._obstacle: str | None = None

    def refusal(self, is_asked_for: bool) -> Refusal | None:
        """Why this sequence has no `reach`, if it has none."""
        refusal = self.side.refusal(self.sequence.checkpointed, is_asked_for)
        return refusal or (None if self._obstacle is None else Refusal(self._obstacle))

    @abstractmethod
    def seed(self, node: Node, real: Grads) -> None:
        """The `Seed` to attach `side` with. It runs before each node, and puts gradients in."""

    @abstractmethod
    def finish(self) -> None:
        """Takes the last timesteps, and finishes `reach`. Call it after the pass."""


class _BuiltinReach(SequenceReach):
    """The replay goes through each call, and `side` from its initial state to the call before."""

    def __init__(self, reach: Reach, side: type[SideBackward], calls: _Calls, graph: Graph) -> None:
        super().__init__(reach)
        if not self.at.backward.second_order.isdisjoint(calls):
            self._obstacle = "a create_graph pass went through it"
        self._layer = self.at.site.layer // next(iter(calls)).directions
        kept = [call for call in calls if call.layers and call.layers[self._layer].keys]
        kept.sort(key=lambda call: call.position.index)
        keys: list[LayerKeys] = [call.layers[self._layer].keys for call in kept]
        self._waiting = list(zip(kept, keys, strict=True))
        given = {key[0] for each in keys for key in each.initial if isinstance(key, tuple)}
        starts = [node for node in graph.nodes if node_id(node) in given]
        outputs = {node for nodes in calls.values() for node in nodes}
        floor = min((call.position.first_node for call in kept), default=0)
        path = path_between(starts, lambda edge: edge[0] in outputs, floor, stop=outputs)
        self.side = side(path, ends={key for each in keys for key in each.slots})

    def seed(self, node: Node, real: Grads) -> None:
        self._cross_calls_after(node_id(node))

    def finish(self) -> None:
        self._cross_calls_after(-1)
        self.reach.finish()

    def _cross_calls_after(self, node: int) -> None:
        """The engine runs later nodes first, so each later call has had all its gradients."""
        while self._waiting and self._waiting[-1][1].first_node > node:
            self._cross(*self._waiting.pop())

    def _cross(self, call: BuiltinCall, keys: LayerKeys) -> None:
        """Replays one call, taking the second gradient from its outputs to its initial states."""
        site = self.at.site.layer
        gradients = self.at.backward.reached.get(call)
        if gradients is None:
            return
        unstack([(call, gradients)])
        if (real := call.incoming(site, gradients.grads)) is None:
            return
        grads = self.side.grads
        arrived: dict[tuple[int, int], Tensor] = {}
        for key in keys.slots.keys() & grads.keys():
            arrived |= call.by_layer((self._layer, keys.slots[key]), grads.pop(key))
        if (later := call.incoming(site, arrived)) is not None:
            later.c_is_total = False
        self.reach.carry = []
        plain_maths(lambda: self.reach.advance(call.replay(site, gradients), real, later))
        for key, grad in zip(keys.initial, self.reach.carry, strict=True):
            self.side.add(key, call.as_initial(site, grad))


class _CustomReach(SequenceReach):
    """At each call's outputs, a sample that has not yet met its origin takes its real gradient."""

    def __init__(self, reach: Reach, side: type[SideBackward], calls: _Calls) -> None:
        super().__init__(reach)
        if self.at.site.time_dim is not None:
            self._obstacle = "one call covers many timesteps, and its recurrence is not known"
        elif any(call.has_changed_view() for call in calls):
            self._obstacle = "an output is a view, and was changed in place"
        self._calls = calls
        self._call: ModuleCall | None = None
        self._values: dict[str, Tensor] = {}
        self._active: Tensor | None = None
        outputs = {node for nodes in calls.values() for node in nodes}
        path = path_between(outputs, lambda edge: edge[0] in outputs, min(map(node_id, outputs)))
        self.side = side(outputs.union(path))

    def seed(self, node: Node, real: Grads) -> None:
        for call, slot, output in receivers_of(node):
            if call not in self._calls or slot[0] != "output":
                continue
            assert isinstance(call, ModuleCall)
            paths, grad = slot[1], real[output]
            if (gradients := self.at.backward.reached.get(call)) is not None:
                grad = gradients.before_rules.pop(paths, grad)
            if grad is not None:
                self._at_output(call, paths, (node_id(node), output), grad.detach())

    def _at_output(self, call: ModuleCall, paths: Paths, key: Key, real: Tensor) -> None:
        site = self.at.site
        if call is not self._call:
            self._end_call()
            self._call = call
        carried = self.side.grads.get(key)
        carried = torch.zeros_like(real) if carried is None else carried.clone()
        try:
            ours, theirs = (batched(x[None], None, site.batch_dim) for x in (carried, real))
        except NoSuchAxis as problem:
            self.at.miss("reach", str(problem))
            return
        seen = self.reach.seen(ours.shape[1], real.device)
        ours.copy_(torch.where(seen.view(1, -1, *[1] * (ours.dim() - 2)), ours, theirs))
        self.side.grads[key] = carried
        active = seen | nonzero(theirs, 2)[0]
        if self._active is not None:
            batch = max(len(active), len(self._active))
            active = resized(active, 0, batch) | resized(self._active, 0, batch)
        self._active = active
        for path in paths:
            self._values[f"reach.{site.names.name('output', path)}"] = ours

    def _end_call(self) -> None:
        if self._active is not None:
            self.reach.add(self._active[None], self._values)
        self._values, self._active = {}, None

    def finish(self) -> None:
        self._end_call()
        self.reach.finish()

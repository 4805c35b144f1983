"""`reach` where the way back leads through the user's own operations."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched
from .._base.private import LEAF, Node, node_id
from .._graph.backward import Graph
from .._graph.builtin_call import BuiltinCall, FusedCall, LayerKeys
from .._graph.module_call import ModuleCall, Paths
from .._graph.node_hooks import ports_of
from .._graph.nodes import Key
from .._graph.sequences import Sequence
from .._graph.targets import Builtin, Custom
from .._replay.scan import Replay, plain_maths
from .collector import Collector, Reached, SitePass
from .masks import nonzero, resized
from .reach import Reach
from .shadow import Shadow, refusal

CallNodes: TypeAlias = dict[Any, list[Node]]
"""The calls of one sequence, each with the nodes that made its outputs."""


class ReachThroughGraph(Collector):
    """For custom targets, and for built-ins with other operations between their calls."""

    def __init__(self, at: SitePass) -> None:
        super().__init__(at)
        self._followers: list[_Follower] = []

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
        at, site = self.at, self.at.site
        sequences: dict[Sequence, CallNodes] = {}
        for node in graph.nodes:
            for call, _, _ in ports_of(node):
                if call.target is site.target:
                    calls = sequences.setdefault(site.locate(call.position).sequence, {})
                    calls.setdefault(call, []).append(node)
        for sequence, calls in sequences.items():
            follower: _Follower
            if not isinstance(site.target, Builtin):
                follower = _CustomFollower(at, sequence, calls)
            elif not sequence.direct:
                follower = _BuiltinFollower(at, sequence, calls, graph)
            else:
                continue  # the replay alone crosses it
            if (reason := self._refusal(follower, sequence)) is not None:
                at.miss("reach", reason)
                continue
            for node in follower.nodes:
                at.listen(node.register_prehook, partial(follower.visit, node))
            self._followers.append(follower)

    def _refusal(self, follower: "_Follower", sequence: Sequence) -> str | None:
        is_named = self.at.choice.names_reach(self.at.site)
        refused = refusal(follower.nodes, sequence.checkpointed, allow_functions=is_named)
        if refused is None:
            return follower.refusal()
        if refused.is_users_function:
            return f"{refused.reason}. Ask for `reach` by name to allow it"
        return refused.reason

    def reduce(self, calls: Reached) -> None:
        for follower in self._followers:
            follower.finish()


class _Follower(ABC):
    """Carries one sequence's `reach` back while the real pass runs."""

    nodes: list[Node]
    """Those at which `visit` must be called."""
    receivers: set[Node]
    """Those whose gradient is of use. A weight's would wait to the end, once for each timestep."""

    def __init__(self, at: SitePass, sequence: Sequence) -> None:
        self.at, self.shadow, self.reach = at, Shadow(), Reach(at, sequence)

    @abstractmethod
    def refusal(self) -> str | None:
        """Why this sequence cannot be followed, if it cannot."""

    @abstractmethod
    def visit(self, node: Node, grads: tuple[Tensor | None, ...]) -> None:
        """Called just before the engine runs a node, with its real gradients."""

    @abstractmethod
    def finish(self) -> None:
        """Gives the blocks to the sink."""


def between(starts: list[Node], ends: set[Node], floor: int, stop: set[Node]) -> list[Node]:
    """The nodes on a path from one of `starts` to one of `ends`. No path crosses `stop`."""
    found = [node for node in dict.fromkeys(starts) if node not in stop]
    seen = {None, *found, *stop}
    for node in found:
        for source, _ in node.next_functions:
            if source not in seen and floor <= node_id(source) != LEAF:
                seen.add(source)
                found.append(source)
    leading, way = set(ends), []
    for node in sorted(found, key=node_id):
        if any(source in leading for source, _ in node.next_functions):
            leading.add(node)
            way.append(node)
    return way


class _BuiltinFollower(_Follower):
    """The replay crosses each call, and the graph's nodes lead from its state to the last one's."""

    def __init__(self, at: SitePass, sequence: Sequence, calls: CallNodes, graph: Graph) -> None:
        super().__init__(at, sequence)
        self._is_second_order = not at.backward.second_order.isdisjoint(calls)
        self._layer = at.site.layer // next(iter(calls)).directions
        kept = [call for call in calls if call.layers and call.layers[self._layer].keys]
        self._calls: list[BuiltinCall] = sorted(kept, key=lambda call: call.position.index)
        self.nodes, self.receivers = [], set()
        if self._calls:
            given = [key for call in self._calls for key in self._keys(call).initial]
            ids = {key[0] for key in given if isinstance(key, tuple)}
            ports = {node for nodes in calls.values() for node in nodes}
            starts = [node for node in graph.nodes if node_id(node) in ids]
            self.nodes = between(starts, ports, self._calls[0].position.first_node, stop=ports)
            self.receivers = ports.union(self.nodes)

    def _keys(self, call: BuiltinCall) -> LayerKeys:
        keys: LayerKeys | None = call.layers[self._layer].keys
        assert keys is not None
        return keys

    def refusal(self) -> str | None:
        return "a create_graph pass went through it" if self._is_second_order else None

    def visit(self, node: Node, grads: tuple[Tensor | None, ...]) -> None:
        self._cross_calls_after(node_id(node))
        self.shadow.run(node, self.receivers)

    def finish(self) -> None:
        self._cross_calls_after(-1)
        self.reach.finish()

    def _cross_calls_after(self, node: int) -> None:
        """The engine runs later nodes first, so each later call has had all its gradients."""
        while self._calls and self._keys(self._calls[-1]).first_node > node:
            self._cross(self._calls.pop())

    def _cross(self, call: BuiltinCall) -> None:
        site, keys = self.at.site.layer, self._keys(call)
        gradients = self.at.backward.reached.get(call)
        real = None if gradients is None else call.incoming(site, gradients.grads)
        if real is None:
            return
        waiting = self.shadow.waiting
        arrived = {(self._layer, s): waiting.pop(k) for k, s in keys.slots.items() if k in waiting}
        with plain_maths():
            later = call.incoming(site, arrived)
            if later is not None:
                later.c_is_total = False
            self.reach.carry = []
            self.reach.advance(Replay(call.tape(site)), real, later)
        initial = call.layers[self._layer].initial
        for key, state, grad in zip(keys.initial, initial, self.reach.carry, strict=True):
            if isinstance(call, FusedCall):
                both_directions = grad.new_zeros(state.shape)
                both_directions[site % call.directions] = grad
                grad = both_directions
            self.shadow.send(key, grad)


class _CustomFollower(_Follower):
    """Until a sample's origin has been passed, its shadow is its real gradient."""

    def __init__(self, at: SitePass, sequence: Sequence, calls: CallNodes) -> None:
        super().__init__(at, sequence)
        self._calls = calls
        self._call: ModuleCall | None = None
        self._values: dict[str, Tensor] = {}
        self._active: Tensor | None = None
        ports = {node for nodes in calls.values() for node in nodes}
        self._way = set(between(list(ports), ports, min(map(node_id, ports)), stop=set()))
        self.receivers = self._way | ports
        self.nodes = list(self.receivers)

    def refusal(self) -> str | None:
        if self.at.site.time_dim is not None:
            return "one call covers many timesteps, and the recurrence inside it is not known"
        if any(call.has_changed_view() for call in self._calls):
            return "an output is a view, and was changed in place"
        return None

    def visit(self, node: Node, grads: tuple[Tensor | None, ...]) -> None:
        for call, slot, output in ports_of(node):
            if call not in self._calls or slot[0] != "output":
                continue
            assert isinstance(call, ModuleCall)
            paths, real = slot[1], grads[output]
            if (gradients := self.at.backward.reached.get(call)) is not None:
                real = gradients.before_rules.pop(paths, real)
            if real is not None:
                with torch.no_grad():
                    self._at_output(call, paths, (node_id(node), output), real.detach())
        if node in self._way:
            self.shadow.run(node, self.receivers)

    def _at_output(self, call: ModuleCall, paths: Paths, key: Key, real: Tensor) -> None:
        site = self.at.site
        if call is not self._call:
            self._end_call()
            self._call = call
        shadow = self.shadow.waiting.get(key)
        shadow = torch.zeros_like(real) if shadow is None else shadow.clone()
        try:
            ours, theirs = (batched(x[None], None, site.batch_dim) for x in (shadow, real))
        except NoSuchAxis as problem:
            self.at.miss("reach", str(problem))
            return
        seen = self.reach.seen(ours.shape[1], real.device)
        ours.copy_(torch.where(seen.view(1, -1, *[1] * (ours.dim() - 2)), ours, theirs))
        self.shadow.waiting[key] = shadow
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

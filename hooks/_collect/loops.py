"""`reach` where the way back leads through the user's own operations."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched
from .._base.private import LEAF, Node, number
from .._replay.scan import Replay, plain_maths
from .._sites import Site
from .._trace.builtin import BuiltinCall
from .._trace.calls import Call, listeners
from .._trace.generic import GenericCall
from .._trace.graph import Key
from .._trace.passes import Graph, Pass
from .._trace.sequences import Sequence
from .pieces import Sink
from .reach import Reach, nonzero, resized
from .shadow import Shadow, refusal


def follow(sink: Sink, site: Site, now: Pass, graph: Graph) -> list["_Follower"]:
    """Hooks the nodes between the calls of each sequence. Call `finish` after the pass."""
    sequences: dict[Sequence, dict[Any, list[Node]]] = {}
    for node in graph.nodes:
        for call, _, _ in listeners(node):
            if call.track is site.track:
                calls = sequences.setdefault(site.locate(call.place)[0], {})
                calls.setdefault(call, []).append(node)
    followers: list[_Follower] = []
    for sequence, calls in sequences.items():
        built_in = site.track.kind is not None
        if built_in and sequence.direct:
            continue
        follower = (_BuiltinFollower if built_in else _GenericFollower)(sink, site, now, sequence)
        nodes = follower.way(graph, calls)
        by_name = sink.asked_by_name("reach.h" if built_in else "reach.output")
        reason = refusal(nodes, sequence.checkpointed, by_name) or follower.refusal(calls)
        if reason is not None:
            sink.miss(site, "reach", reason)
            continue
        for node in nodes:
            now.listen(node.register_prehook, partial(follower.visit, node))
        followers.append(follower)
    return followers


class _Follower:
    def __init__(self, sink: Sink, site: Site, now: Pass, sequence: Sequence) -> None:
        self.sink, self.site, self.now = sink, site, now
        self.shadow, self.reach = Shadow(), Reach(sink, site, sequence)

    def way(self, graph: Graph, calls: dict[Any, list[Node]]) -> list[Node]:
        raise NotImplementedError

    def refusal(self, calls: dict[Any, list[Node]]) -> str | None:
        return None

    def visit(self, node: Node, grads: tuple[Tensor | None, ...]) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        self.reach.finish()


def _between(starts: list[Node], ends: set[Node], floor: float, stop: set[Node]) -> list[Node]:
    """The nodes on a path from one of `starts` to one of `ends`. No path crosses `stop`."""
    found = [node for node in dict.fromkeys(starts) if node not in stop]
    seen = {None, *found, *stop}
    for node in found:
        for source, _ in node.next_functions:
            if source not in seen and floor <= number(source) != LEAF:
                seen.add(source)
                found.append(source)
    leading, way = set(ends), []
    for node in sorted(found, key=number):
        if any(source in leading for source, _ in node.next_functions):
            leading.add(node)
            way.append(node)
    return way


class _BuiltinFollower(_Follower):
    """The replay crosses each call, and the graph's nodes lead from its state to the last one's."""

    def way(self, graph: Graph, calls: dict[BuiltinCall, list[Node]]) -> list[Node]:
        self._calls = sorted((call for call in calls if call.layers), key=lambda c: c.place.index)
        if not self._calls:
            return []
        self._layer = self.site.layer // self._calls[0].directions
        given = {key for call in self._calls for key in call.layers[self._layer].given}
        numbers = {key[0] for key in given if isinstance(key, tuple)}
        ports = {node for nodes in calls.values() for node in nodes}
        starts = [node for node in graph.nodes if number(node) in numbers]
        return _between(starts, ports, self._calls[0].place.lo, stop=ports)

    def refusal(self, calls: dict[Any, list[Node]]) -> str | None:
        return (
            "a create_graph pass went through it"
            if any(map(self.now.second_order, calls))
            else None
        )

    def visit(self, node: Node, grads: tuple[Tensor | None, ...]) -> None:
        self._catch_up(number(node))
        self.shadow.run(node)

    def finish(self) -> None:
        self._catch_up(-1)
        super().finish()

    def _catch_up(self, until: float) -> None:
        """The engine runs later nodes first, so each later call has had all its gradients."""
        while self._calls and self._calls[-1].layers[self._layer].start > until:
            call, site = self._calls.pop(), self.site.layer
            layer, arrival = call.layers[self._layer], self.now.arrivals.get(call)
            real = None if arrival is None else call.incoming(site, arrival.grads)
            if real is None:
                continue
            waiting = self.shadow.waiting
            later = {
                (self._layer, slot): waiting.pop(key, None) for key, slot in layer.made.items()
            }
            with plain_maths():
                incoming = call.incoming(site, {k: g for k, g in later.items() if g is not None})
                if incoming is not None:
                    incoming.c_is_total = False
                self.reach.carry = []
                self.reach.advance(Replay(call.trace(site)), real, incoming)
            for key, state, grad in zip(layer.given, layer.initial, self.reach.carry, strict=True):
                if call.layout is not None:
                    whole = grad.new_zeros(state.shape)
                    whole[site % call.directions] = grad
                    grad = whole
                self.shadow.send(key, grad)


class _GenericFollower(_Follower):
    """Until a sample's origin has been passed, its shadow is its real gradient."""

    def way(self, graph: Graph, calls: dict[GenericCall, list[Node]]) -> list[Node]:
        self._calls = calls
        self._call: Call | None = None
        self._values: dict[str, Tensor] = {}
        self._active: Tensor | None = None
        ports = {node for nodes in calls.values() for node in nodes}
        floor = min(map(number, ports))
        self._way = set(_between(list(ports), ports, floor, stop=set()))
        return [*self._way, *(ports - self._way)]

    def refusal(self, calls: dict[GenericCall, list[Node]]) -> str | None:
        if self.site.time_dim is not None:
            return "one call covers many timesteps, and the recurrence inside it is not known"
        if any(view.changed() for call in calls for view in call.views.values()):
            return "an output is a view, and was changed in place"
        return None

    def visit(self, node: Node, grads: tuple[Tensor | None, ...]) -> None:
        for call, (family, paths), output in (x for x in listeners(node) if x[0] in self._calls):
            arrival, real = self.now.arrivals.get(call), grads[output]
            real = real if arrival is None else arrival.unruled.pop(paths, real)
            if family == "output" and real is not None:
                with torch.no_grad():
                    self._port(call, paths, (number(node), output), real.detach())
        if node in self._way:
            self.shadow.run(node)

    def _port(self, call: Call, paths: Any, key: Key, real: Tensor) -> None:
        if call is not self._call:
            self._next_call()
            self._call = call
        shadow = self.shadow.waiting.get(key)
        shadow = torch.zeros_like(real) if shadow is None else shadow.clone()
        try:
            ours, theirs = (batched(x[None], None, self.site.batch_dim) for x in (shadow, real))
        except NoSuchAxis as problem:
            self.sink.miss(self.site, "reach", str(problem))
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
            self._values[f"reach.{call.track.signal('output', path)}"] = ours

    def _next_call(self) -> None:
        if self._active is not None:
            self.reach.add(self._active[None], self._values)
        self._values, self._active = {}, None

    def finish(self) -> None:
        self._next_call()
        super().finish()

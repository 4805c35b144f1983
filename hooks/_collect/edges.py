"""What the calls of a module that is not built in send to its inputs and parameters.

Read-only hooks on the graph's edges see each part before autograd adds them up.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched, sample_axis, timed
from .._base.private import CHECKPOINT_NODE, Node, number
from .._replay.scan import precise
from .._sites import Site
from .._trace.calls import listeners
from .._trace.generic import GenericCall, is_plain_linear
from .._trace.graph import Key, cast_leaf, is_weight, key_at
from .._trace.passes import Graph, Pass
from .._trace.sequences import Place, Sequence
from .generic import add_row
from .pieces import Rows, Sink, dense
from .shadow import Shadow, refusal


@dataclass(slots=True)
class _Tally:
    """The sum over the edges from one call into one tensor."""

    place: Place
    signals: list[tuple[str, Any]]
    pending: int = 0
    total: Tensor | None = None


def keys_at(source: Node, output: int) -> tuple[Key, ...]:
    leaf = cast_leaf(source)
    return (key_at(source, output),) if leaf is None else (key_at(source, output), key_at(leaf, 0))


class Edges:
    def __init__(self, sink: Sink, site: Site, now: Pass) -> None:
        self._sink, self._site, self._now = sink, site, now
        self._rows: dict[tuple[Sequence, str], Rows] = {}
        self._tallies: list[_Tally] = []
        self._checkpoints: dict[float, tuple[Place, dict[Key, _Tally]]] = {}
        self._used: set[str] = set()
        self._bypassed: set[str] = set()

    def attach(self, graph: Graph) -> None:
        spans = graph.spans(self._site.track)
        tallies: dict[Place, dict[Key, _Tally]] = {}
        inside: dict[Place, list[Node]] = {}
        outside, around = [], None
        if graph.recomputation is not None and graph.recomputation.number in self._checkpoints:
            around, theirs = self._checkpoints[graph.recomputation.number]
            tallies[around] = theirs
        for node in graph.nodes:
            if is_weight(node):
                continue  # shared by all calls, so its sum belongs to none
            place = spans.at(number(node)) or around
            if place is None:
                outside.append(node)
                continue
            if place not in tallies:
                tallies[place] = self._targets(place)
            inside.setdefault(place, []).append(node)
            found: list[tuple[int | None, _Tally]] = []
            if type(node) is CHECKPOINT_NODE:  # its edges appear only when it is recomputed
                self._checkpoints[number(node)] = place, tallies[place]
                found += [(None, tally) for tally in tallies[place].values()]
            for k, (source, output) in enumerate(node.next_functions):
                keys = keys_at(source, output) if source is not None else ()
                if tally := next((tallies[place][k] for k in keys if k in tallies[place]), None):
                    found.append((k, tally))
            for _, tally in found:
                tally.pending += 1
            if found:
                self._now.listen(node.register_hook, partial(self._add, found))
        self._tallies += [tally for some in tallies.values() for tally in some.values()]
        names = {key: name for place in tallies for key, name in place.parameters.items()}
        for source, output in (edge for node in outside if names for edge in node.next_functions):
            if source is not None:
                self._bypassed.update(names[key] for key in keys_at(source, output) if key in names)
        for place, nodes in (
            inside.items() if self._site.time_dim is not None and not around else ()
        ):
            self._split_over_time(place, nodes)

    def _targets(self, place: Place) -> dict[Key, _Tally]:
        site, targets = self._site, dict[Key, _Tally]()
        named = [(site.track.signal("input", path), path, key) for path, key in place.inputs]
        if site.time_dim is None:
            named += [(f"param.{name}", None, key) for key, name in place.parameters.items()]  # type: ignore[misc]
        returned = {key for _, key in place.outputs}
        for signal, path, key in named:
            if self._sink.wants(site, signal) and path is not None and key in returned:
                self._sink.miss(site, signal, "the module returns it unchanged")
            elif self._sink.wants(site, signal):
                targets.setdefault(key, _Tally(place, [])).signals.append((signal, path))
        return targets

    def _add(self, found: list[tuple[int | None, _Tally]], sent: Any, _: Any) -> None:
        for k, tally in found:
            if k is not None and sent[k] is not None:
                grad = dense(sent[k].detach())
                if tally.total is None:
                    tally.total = grad.to(precise(grad.dtype), copy=True)
                else:
                    tally.total += grad
            tally.pending -= 1
            if not tally.pending and all(path is None for _, path in tally.signals):
                self._settle(tally, {})  # at once, so that the shares never pile up

    def _settle(self, tally: _Tally, changed: dict[Any, Tensor]) -> None:
        total, tally.total = tally.total, None
        if total is None:
            return
        sequence, first, steps = self._site.locate(tally.place)
        for signal, path in tally.signals:
            rows = self._stream(sequence, signal, share=path is None)
            if path is None:
                rows.add(first, total, batch=self._batch(tally.place))
            else:
                add_row(rows, first, steps, total, changed.get(("input", path)), None)

    def _stream(self, sequence: Sequence, signal: str, share: bool) -> Rows:
        self._used.add(signal)
        if (sequence, signal) not in self._rows:
            self._rows[sequence, signal] = Rows(self._sink, self._site, signal, sequence, share)
        return self._rows[sequence, signal]

    def _batch(self, place: Place) -> int:
        shape = place.sequence.shapes[place.index]
        try:
            axis = sample_axis(len(shape), None, self._site.batch_dim)
        except NoSuchAxis:
            axis = 0
        return 1 if axis is None else shape[axis]

    def _split_over_time(self, place: Place, nodes: list[Node]) -> None:
        """One call over a whole sequence: its nodes run again for each timestep's gradient."""
        site, sink = self._site, self._sink
        wanted = {k: f"param.{name}" for k, name in place.parameters.items()}
        wanted = {key: signal for key, signal in wanted.items() if sink.wants(site, signal)}
        ports = [
            (node, output, call)
            for node in nodes
            for call, slot, output in listeners(node)
            if call.place is place and slot[0] == "output"
        ]
        calls = [call for _, _, call in ports if isinstance(call, GenericCall)]
        if not wanted or is_plain_linear(site.track.module()):
            self._used.update(wanted.values())
            return
        reason = refusal(nodes, place.sequence.checkpointed, allow_python=False)
        if len(ports) != 1 or any(view.changed() for c in calls for view in c.views.values()):
            reason = "with a time_dim, shares need one output that is not changed in place"
        if reason is not None:
            self._used.update(wanted.values())
            sink.miss(site, "params", reason.partition(". Ask")[0])
            return
        nodes = sorted(nodes, key=number, reverse=True)
        casts = {
            s: leaf for n in nodes for s, _ in n.next_functions if s and (leaf := cast_leaf(s))
        }
        wanted |= {
            key_at(s, 0): wanted[k] for s, x in casts.items() if (k := key_at(x, 0)) in wanted
        }
        node, output, _ = ports[0]

        def split(grads: Any) -> None:
            if grads[output] is not None:
                with torch.no_grad():
                    self._each_timestep(place, nodes, (number(node), output), grads[output], wanted)

        self._now.listen(node.register_prehook, split)

    def _each_timestep(
        self, place: Place, nodes: list[Node], port: Key, grad: Tensor, wanted: dict[Key, str]
    ) -> None:
        site = self._site
        sequence, first, steps = site.locate(place)
        try:
            whole = timed(grad, site.time_dim, steps)
            batch = batched(whole, site.time_dim, site.batch_dim).shape[1]
        except NoSuchAxis as problem:
            self._sink.miss(site, "params", str(problem))
            return
        for step in range(steps):
            shadow, alone = Shadow(), torch.zeros_like(grad)
            timed(alone, site.time_dim, steps)[step] = whole[step]
            shadow.send(port, alone)
            for node in nodes:
                shadow.run(node)
            shares: dict[str, Tensor] = {}
            for key in wanted.keys() & shadow.waiting.keys():
                share = shadow.waiting[key].to(precise(shadow.waiting[key].dtype))
                shares[wanted[key]] = share + shares.get(wanted[key], 0)
            for signal, share in shares.items():
                self._stream(sequence, signal, share=True).add(first + step, share, batch=batch)

    def finish(self) -> None:
        changes = {call.place: arrival.changed for call, arrival in self._now.arrivals.items()}
        for tally in self._tallies:
            self._settle(tally, changes.get(tally.place, {}))
        for rows in self._rows.values():
            rows.flush()
        for signal in sorted({f"param.{name}" for name in self._bypassed} - self._used):
            if self._sink.wants(self._site, signal):
                self._sink.miss(self._site, signal, "it is used only outside the module's calls")

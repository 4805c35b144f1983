"""Tests whether the tensors that a site returns are its whole state.

Take three calls in a row. The outputs are the whole state if every path from the third call to the
first goes through the outputs of the second. A path can bypass them if a module keeps its state in
an attribute, or is only one part of a loop's update.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched
from .._base.private import LEAF, Node, node_id
from .._graph.backward import Graph
from .._graph.calls import Call
from .._graph.node_hooks import receivers_of
from .._graph.nodes import Edge
from .._graph.sequences import Sequence
from .._graph.targets import Cell, CustomModule, Tap
from .._signals.collector import Reached, SitePass
from .._signals.masks import nonzero, resized
from .check import HealthCollector


@dataclass
class _Probe:
    """The paths that go past one call without going through its outputs."""

    call: Call
    keeps_state: bool = False
    """Whether some path leads through a tensor that the call made and did not return."""
    grads: dict[Edge, Tensor] = field(default_factory=dict)
    """The gradients on the bypassing paths, by the tensor that they lead to."""


class Bypass(HealthCollector):
    """Reports `bypassed`, from the middle and the end of the longest sequence."""

    def __init__(self, at: SitePass) -> None:
        super().__init__(at)
        self._probes: list[_Probe] = []

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        target = at.site.target
        if isinstance(target, Cell):
            return target.history.indirect
        return isinstance(target, CustomModule | Tap) and at.site.time_dim is None

    def attach(self, graph: Graph) -> None:
        outputs: dict[Call, set[Edge]] = {}
        sequences: dict[Sequence, dict[int, Call]] = {}
        for node in graph.nodes:
            for call, slot, output in receivers_of(node):
                if call.target is self.at.site.target and slot[0] not in ("input", "base"):
                    outputs.setdefault(call, set()).add((node, output))
                    sequences.setdefault(call.position.sequence, {})[call.position.index] = call
        by_index = max(sequences.values(), key=len, default={})
        calls = [by_index[index] for index in sorted(by_index)]
        if len(calls) >= 3 and not self._probes:
            for middle in {len(calls) // 2, len(calls) - 2}:
                self._probes.append(self._probe(calls[middle - 1 : middle + 2], outputs))

    def _probe(self, calls: list[Call], outputs: dict[Call, set[Edge]]) -> _Probe:
        """Finds the edges that bypass the second of three calls, and hooks them."""
        before, middle, after = calls
        probe, returned = _Probe(middle), outputs[middle]
        nodes = _walk([node for node, _ in outputs[after]], returned, before.position.first_node)
        leading = {node for node in nodes if self._made(before, node)}
        bypassing: list[tuple[Node, int, Edge]] = []
        is_handed_on = False
        for node in sorted(nodes, key=node_id):
            for number, edge in enumerate(node.next_functions):
                if edge in returned:
                    is_handed_on |= self._made(after, node)
                elif edge[0] in leading:
                    leading.add(node)
                    if node_id(edge[0]) < middle.position.end_node <= node_id(node):
                        bypassing.append((node, number, edge))
        probe.keeps_state = any(self._made(middle, edge[0]) for _, _, edge in bypassing)
        # Skip this if the next call takes the outputs directly. They are then the state, whatever
        # else the loop feeds back.
        if not is_handed_on:
            for node, number, edge in bypassing:
                self.listen(node.register_hook, partial(_add, probe.grads, number, edge))
        return probe

    def _made(self, call: Call, node: Node) -> bool:
        is_within = call.position.first_node <= node_id(node) < call.position.end_node
        return is_within and not self.at.site.target.history.is_weight(node)

    def reduce(self, calls: Reached) -> None:
        if not (self._probes and calls):
            return
        received = {call: list(gradients.grads.values()) for call, gradients in calls}
        device = next(iter(received.values()))[0].device
        keeps_state = any(probe.keeps_state for probe in self._probes)
        bypassed = torch.full((), keeps_state, device=device)
        for probe in self._probes:
            for grad in probe.grads.values():
                for through in received.get(probe.call, []):
                    bypassed |= self._share_a_sample(grad, through).to(device)
        self.report("bypassed", bypassed)

    def _share_a_sample(self, first: Tensor, second: Tensor) -> Tensor:
        """Whether a sample has both gradients. Under a mask for lengths, each has only one."""
        try:
            a, b = (batched(x[None], None, self.at.site.batch_dim)[0] for x in (first, second))
        except NoSuchAxis:
            return nonzero(first, 0)
        return (resized(nonzero(a, 1), 0, len(b)) & nonzero(b, 1)).any()


def _walk(starts: list[Node], stop: set[Edge], floor: int) -> list[Node]:
    """The nodes from id `floor` on that `starts` lead to, by no edge in `stop`."""
    found = list(dict.fromkeys(starts))
    seen = {None, *found}
    for node in found:
        for edge in node.next_functions:
            source = edge[0]
            if source not in seen and edge not in stop and floor <= node_id(source) != LEAF:
                seen.add(source)
                found.append(source)
    return found


def _add(grads: dict[Edge, Tensor], number: int, edge: Edge, sent: Any, _: Any) -> None:
    if sent[number] is not None:
        grads[edge] = grads.get(edge, 0) + sent[number].detach()

"""Notices second-order gradients, such as those of a gradient penalty.

A `create_graph` pass makes new nodes from a call's internals. A later pass through those nodes
gives the call's weights a gradient, which may never pass our hooks on its outputs.
"""

import weakref
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass

from .._base.private import node_id
from .backward import Graph
from .calls import Call

_REMEMBERED_PASSES = 64


@dataclass(slots=True)
class _CreateGraphPass:
    made: range
    """The ids of the nodes that it made."""
    calls: weakref.WeakSet[Call]
    empty_calls: list[Call]
    """A call without tensors for each target, as the real calls may die before these nodes do."""
    age: int = 0


class CreateGraphPasses:
    """Remembers recent `create_graph` passes, and the calls that each went through."""

    def __init__(self) -> None:
        self.passes: list[_CreateGraphPass] = []

    def add(self, made: range, calls: Iterable[Call]) -> None:
        """Notes the ids of the nodes that such a pass made, and the calls that it reached."""
        alive = weakref.WeakSet(calls)
        one_each = {call.target: call for call in alive}.values()
        empty_calls = [Call(c.target, c.position, c.spec, c.recorders, None) for c in one_each]
        self.passes.append(_CreateGraphPass(made, alive, empty_calls))

    def entered_by(self, graph: Graph) -> set[Call]:
        """The calls whose `create_graph` nodes are part of a graph. Call it once for each pass."""
        self.passes = [each for each in self.passes if each.calls or each.empty_calls]
        entered: set[Call] = set()
        if not self.passes:
            return entered
        ids = sorted(map(node_id, graph.nodes))
        for each in self.passes:
            if bisect_left(ids, each.made.start) < bisect_left(ids, each.made.stop):
                entered.update(each.calls, each.empty_calls)
            each.age += 1
            if each.age >= _REMEMBERED_PASSES:
                each.empty_calls = []
        return entered

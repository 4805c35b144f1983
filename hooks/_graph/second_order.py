"""Noticing a pass through the nodes that a `create_graph` pass made, as for a gradient penalty.

Such a pass enters a call from the inside, and need not reach the call's outputs at all.
"""

import weakref
from collections.abc import Iterable

from .._base.private import node_id
from .backward import Graph
from .calls import Call


class Differentiated:
    """The calls that `create_graph` passes went through."""

    def __init__(self) -> None:
        self._passes: list[tuple[range, weakref.WeakSet[Call]]] = []

    def add(self, made: range, calls: Iterable[Call]) -> None:
        """Notes the ids of the nodes that such a pass made, and the calls that it reached."""
        self._passes.append((made, weakref.WeakSet(calls)))

    def entered_by(self, graph: Graph) -> set[Call]:
        """The calls whose backward nodes are part of a graph."""
        self._passes = [(made, calls) for made, calls in self._passes if calls]
        entered: set[Call] = set()
        for made, calls in self._passes:
            if any(node_id(node) in made for node in graph.nodes):
                entered.update(calls)
        return entered

"""Chains a target's calls into sequences, by searching the autograd graph.

Nodes are numbered in the order of creation, so a call owns the range of node ids that were made
while it ran. A new call continues the latest earlier call that its inputs depend on. Nothing here
holds a node, so a graph is freed when the user drops it.
"""

import threading
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from .._base.private import LEAF, Node, node_id
from .nodes import cast_leaf, sources
from .sequences import CallPosition, Sequence
from .weight_sources import WeightSource, WeightSources, weights_differ

_UNSEARCHED: Any = object()
_FEW_CALLS = 64
_FIRST_NODE = itemgetter(0)


class NodeOwners:
    """Looks up which call of one target made a node, by the node's id."""

    def __init__(self) -> None:
        self.calls: list[tuple[int, weakref.ref[CallPosition]]] = []
        """(first node id, call) for each call, sorted by that id."""
        self.recursive = False
        """The module calls itself, so one call's nodes may lie inside another's."""
        self._prune_at = _FEW_CALLS

    @property
    def first_node(self) -> int:
        """The id of the first node that any of the calls made."""
        return self.calls[0][0]

    def add(self, position: CallPosition) -> None:
        """Notes a call that has just returned."""
        if len(self.calls) >= self._prune_at:
            self.prune()
        calls, first_node = self.calls, position.first_node
        if self.recursive:
            at = bisect_left(calls, first_node, key=_FIRST_NODE)
            for _, ref in calls[at:]:
                inner = ref()
                if inner and inner.caller is None and inner.end_node <= position.end_node:
                    inner.caller = weakref.ref(position)
        else:
            at = bisect_right(calls, first_node, key=_FIRST_NODE)
        calls.insert(at, (first_node, weakref.ref(position)))

    def recent(self) -> Iterator[CallPosition]:
        """The last few calls, latest first."""
        positions = (ref() for _, ref in self.calls[: -_FEW_CALLS - 1 : -1])
        return (position for position in positions if position is not None)

    def at(self, node: int) -> CallPosition | None:
        """The innermost call that made the node with this id."""
        at = bisect_right(self.calls, node, key=_FIRST_NODE)
        if not at:
            return None
        position = self.calls[at - 1][1]()
        while position is None and at > 1 and self.recursive:
            at -= 1
            position = self.calls[at - 1][1]()
        while position is not None and node >= position.end_node:
            position = position.caller() if position.caller else None
        return position

    def prune(self) -> None:
        """Drops the calls that are gone, or whose sequence has ended."""
        positions = (ref() for _, ref in self.calls)
        alive = [position for position in positions if position and not position.sequence.ended]
        self.calls = [(position.first_node, weakref.ref(position)) for position in alive]
        self._prune_at = _FEW_CALLS + 2 * len(alive)


@dataclass(slots=True)
class _Search:
    """One level of the depth-first search in `History.latest`, with its best call so far."""

    node: Node
    sources: Iterator[Node]
    best: CallPosition | None = None


class History:
    """The recent calls of one target, which a later call may continue."""

    def __init__(self) -> None:
        self.longest = 0
        """The most calls that a sequence has had."""
        self.indirect = False
        """For a built-in: the state has gone through other operations between two calls."""
        self.owners = NodeOwners()
        self.last: CallPosition | None = None
        self.weight_sources = WeightSources()
        self.cached_weights: set[int] = set()
        """The ids of the nodes that made weights under `parametrize.cached`."""
        self._thread = threading.get_ident()
        self._memo = object()  # the key under which nodes remember the result of a search

    def forget(self) -> None:
        """Makes the next call start a new sequence."""
        self.owners, self.last = NodeOwners(), None
        self._thread, self._memo = threading.get_ident(), object()

    def add(
        self, previous: CallPosition | None, first_node: int, end_node: int, shape: tuple[int, ...]
    ) -> CallPosition:
        """Adds a call after `previous`, or in a new sequence if another call followed that."""
        if previous is not None and previous.index + 1 == len(previous.sequence.shapes):
            sequence, index = previous.sequence, previous.index + 1
        else:
            sequence, index, previous = Sequence(), 0, None
        position = CallPosition(first_node, end_node, sequence, index, previous)
        sequence.shapes.append(shape)
        if index >= self.longest:
            self.longest = index + 1
        self.owners.add(position)
        self.last = position
        return position

    def drop_ended(self) -> None:
        """Forgets the sequences that have ended, so that no later call searches for them."""
        self.owners.prune()
        if not self.owners.calls:
            self.cached_weights.clear()
        if self.last is not None and self.last.sequence.ended:
            self.last = None

    def is_weight(self, node: Node) -> bool:
        """Whether a node made a weight that all calls share, and so belongs to none of them."""
        return cast_leaf(node) is not None or node_id(node) in self.cached_weights

    def is_this_thread(self) -> bool:
        """Whether this thread made the calls. Each thread numbers its nodes from 0."""
        return self._thread == threading.get_ident()

    def made_by_last(self, node: Node) -> bool:
        """Whether the last call made a node. In the usual loop, it made the state's."""
        last = self.last
        return (
            last is not None
            and last.first_node <= node_id(node) < last.end_node
            and self.is_this_thread()
            and not self.is_weight(node)
        )

    def latest(self, nodes: Iterable[Node]) -> CallPosition | None:
        """The latest call that these nodes depend on. Each node searched caches its result."""
        if not self.is_this_thread():
            self.forget()
        if not self.owners.calls:
            return None
        floor, stack = self.owners.first_node, [_Search(None, iter(nodes))]
        while True:
            search = stack[-1]
            cannot_improve = search.best is not None and search.best is self.last
            node = None if cannot_improve else next(search.sources, None)
            if node is None:
                found = stack.pop().best
                if not stack:
                    return found
                search.node.metadata[self._memo] = found
                search = stack[-1]
            else:
                at = node_id(node)
                if at < floor or at == LEAF:
                    continue
                found = self.owners.at(at)
                if found is None:
                    found = node.metadata.get(self._memo, _UNSEARCHED)
                    if found is _UNSEARCHED:
                        stack.append(_Search(node, sources(node)))
                        continue
                elif self.is_weight(node):
                    continue
            if found and (search.best is None or found.end_node > search.best.end_node):
                search.best = found

    def latest_with_same_weights(
        self, nodes: Iterable[Node], weight_source: WeightSource | None
    ) -> CallPosition | None:
        """The latest call with these weights, if the nodes depend on it by any path."""
        alike = (
            each
            for each in self.owners.recent()
            if not weights_differ(weight_source, each.weight_source)
        )
        position = next(alike, None)
        if position is None:
            return None
        waiting = list(nodes)
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            at = node_id(node)
            if at < position.first_node or at == LEAF:
                continue
            if at < position.end_node and not self.is_weight(node):
                return position
            found = set(sources(node)) - seen
            seen |= found
            waiting += found
        return None

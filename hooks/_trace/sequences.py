"""Which call continues which.

A call owns the autograd nodes that were made while it ran. It continues the latest call whose
nodes it leads back to. Nothing here holds a node, so a graph dies when the user drops it.
"""

import itertools
import threading
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from collections.abc import Sequence as Items
from typing import Any

from .._base.private import LEAF, Node, number
from .._base.trees import Path
from .graph import Key, is_weight, sources

_serials = itertools.count()
_UNSEEN: Any = object()


class Sequence:
    """Calls that follow one another."""

    __slots__ = ("_starts", "checkpointed", "direct", "ended", "ends", "linked", "serial", "shapes")

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.shapes: list[tuple[int, ...]] = []
        """Of each call's first output, from which a `time_dim` gives its number of timesteps."""
        self.direct = True
        """Each call took the last one's state just as it was returned."""
        self.checkpointed = False
        self.linked = False
        """Of a list in call order: some call in it depends on another."""
        self.ends: list[float] = []
        """Of a list in call order: when each call returned."""
        self.ended = False
        """A backward pass has used it up."""
        self._starts: dict[int, list[int]] = {}

    def start(self, index: int, time_dim: int | None) -> int:
        """The timestep at which a call begins."""
        if time_dim is None:
            return index
        starts = self._starts.setdefault(time_dim, [0])
        for shape in self.shapes[len(starts) - 1 : index]:
            steps = shape[time_dim] if -len(shape) <= time_dim < len(shape) else 1
            starts.append(starts[-1] + steps)
        return starts[index]

    def length(self, time_dim: int | None) -> int:
        return self.start(len(self.shapes), time_dim)


class Place:
    """Where one call stands: in its sequence, in call order, and in the graph."""

    __slots__ = (
        *("__weakref__", "hi", "index", "inputs", "lo", "order", "outputs", "parameters"),
        *("around", "finals", "previous", "sequence", "token", "turn"),
    )

    def __init__(self, lo: float, hi: float, sequence: Sequence, index: int) -> None:
        self.lo, self.hi, self.sequence, self.index = lo, hi, sequence, index
        self.order: Sequence | None = None
        self.turn = 0
        self.token: object = None
        """Handed on to the call, and so alive as long as any call of `order` is in a graph."""
        self.around: weakref.ref[Place] | None = None
        """The call that made this one, in a module that calls itself."""
        self.previous: Place | None = None
        # Tuples: a loop makes a place per timestep, and the garbage collector counts every list.
        self.inputs: Items[tuple[Path, Key]] = ()
        self.outputs: Items[tuple[Path, Key]] = ()
        self.finals: tuple[Key | None, ...] = ()
        """A built-in's final states."""
        self.parameters: dict[Key, str] = {}

    def position(self, named: bool) -> tuple[Sequence, int]:
        """The calls of a named module that is not recurrent are one sequence, in call order."""
        if named and self.order is not None and not self.order.linked:
            return self.order, self.turn
        return self.sequence, self.index

    def twin(self, lo: float, hi: float) -> "Place":
        """The same position, for the call that a checkpoint recomputes."""
        twin = Place(lo, hi, self.sequence, self.index)
        twin.order, twin.turn = self.order, self.turn
        return twin


class Spans:
    """Finds the call that made a node."""

    def __init__(self) -> None:
        self.starts: list[float] = []
        self._places: list[weakref.ref[Place]] = []
        self._limit = 64
        self.recursive = False

    def add(self, place: Place) -> None:
        if len(self.starts) >= self._limit:
            self.prune()
        if self.recursive:
            at = bisect_left(self.starts, place.lo)
            for ref in self._places[at:]:
                if (inner := ref()) is not None and inner.around is None and inner.hi <= place.hi:
                    inner.around = weakref.ref(place)
        else:
            at = bisect_right(self.starts, place.lo)
        self.starts.insert(at, place.lo)
        self._places.insert(at, weakref.ref(place))

    def at(self, node_number: float) -> Place | None:
        at = bisect_right(self.starts, node_number)
        place = self._places[at - 1]() if at else None
        while place is None and at > 1 and self.recursive:
            at -= 1
            place = self._places[at - 1]()
        while place is not None and node_number >= place.hi:
            place = None if place.around is None else place.around()
        return place

    def prune(self) -> None:
        places = (ref() for ref in self._places)
        alive = [place for place in places if place is not None and not place.sequence.ended]
        self.starts = [place.lo for place in alive]
        self._places = [weakref.ref(place) for place in alive]
        self._limit = 64 + 2 * len(alive)


class History:
    """The calls of one module that a later call could continue."""

    def __init__(self) -> None:
        self.longest = 0
        """The most calls that a sequence has had."""
        self.indirect = False
        """Of a built-in: other operations have stood between two calls of a sequence."""
        self.forget()

    def forget(self) -> None:
        self.spans = Spans()
        self.last: Place | None = None
        self.thread = threading.get_ident()
        self._memo = object()  # the key under which nodes remember their answer

    def add(self, previous: Place | None, lo: float, hi: float, shape: tuple[int, ...]) -> Place:
        if previous is not None and previous.index + 1 == len(previous.sequence.shapes):
            place = Place(lo, hi, previous.sequence, previous.index + 1)
            place.previous = previous
        else:
            place = Place(lo, hi, Sequence(), 0)
        place.sequence.shapes.append(shape)
        self.longest = max(self.longest, place.index + 1)
        self.spans.add(place)
        self.last = place
        return place

    def tidy(self) -> None:
        """Lets go of the sequences that have ended, so that no later call searches for them."""
        self.spans.prune()
        if self.last is not None and self.last.sequence.ended:
            self.last = None

    def follows_last(self, node: Node) -> bool:
        """A shortcut for the usual loop: this input was made by the last call."""
        last = self.last
        return (
            last is not None
            and last.lo <= number(node) < last.hi
            and self.thread == threading.get_ident()
            and not is_weight(node)
        )

    def check_thread(self) -> None:
        if self.thread != threading.get_ident():
            self.forget()  # each thread numbers its nodes from 0

    def latest(self, nodes: Iterable[Node]) -> Place | None:
        """The latest call that the nodes lead back to. Each node is searched once in its life."""
        if not self.spans.starts:
            return None
        floor, memo = self.spans.starts[0], self._memo
        stack: list[list[Any]] = [[None, iter(nodes), None]]  # node, its sources, best so far
        while True:
            top = stack[-1]
            unbeatable = top[2] is not None and top[2] is self.last
            node = None if unbeatable else next(top[1], None)
            if node is None:
                found: Place | None = stack.pop()[2]
                if not stack:
                    return found
                top[0].metadata[memo] = found
                top = stack[-1]
            else:
                at = number(node)
                if at < floor or at == LEAF:
                    continue
                found = self.spans.at(at)
                if found is None:
                    found = node.metadata.get(memo, _UNSEEN)
                    if found is _UNSEEN:
                        stack.append([node, sources(node), None])
                        continue
                elif is_weight(node):
                    continue
            if found is not None and (top[2] is None or found.hi > top[2].hi):
                top[2] = found

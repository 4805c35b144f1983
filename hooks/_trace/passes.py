"""One outermost backward pass, as the hooks see it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._base.private import Node, clock, number
from . import scales
from .graph import Edge, walk
from .sequences import Spans
from .tracks import Track

if TYPE_CHECKING:
    from .calls import Call
    from .clients import Client
    from .segments import Recomputation


class Arrival:
    """What reached one call in one pass."""

    __slots__ = ("changed", "flows", "grads", "replaced", "routed", "second_order", "unruled")

    def __init__(self) -> None:
        self.grads: dict[Any, Tensor] = {}
        self.changed: dict[Any, Tensor] = {}
        """Which elements rules changed."""
        self.second_order = False
        self.flows: dict[int, Any] = {}
        """Of a steered built-in: the scans that were its backward."""
        self.replaced: dict[Any, Tensor] = {}
        """Input gradients that a surrogate has made."""
        self.routed: dict[Any, Tensor] = {}
        self.unruled: dict[Any, Tensor] = {}
        """Output gradients as they were before rules, which `reach` ignores."""


class Graph:
    """What one run of the engine will go through: the whole pass, or a recomputed segment of it."""

    def __init__(
        self, roots: list[tuple[Edge, Tensor | None]], recomputation: "Recomputation | None" = None
    ) -> None:
        self.roots, self.recomputation = roots, recomputation
        self._nodes: list[Node] | None = None

    @property
    def nodes(self) -> list[Node]:
        if self._nodes is None:
            self._nodes = walk(edge[0] for edge, _ in self.roots)
        return self._nodes

    def spans(self, track: Track) -> Spans:
        if self.recomputation is None:
            return track.history.spans
        return self.recomputation.spans[track]


class Pass:
    def __init__(self, graph: Graph, retains: bool, creates_graph: bool) -> None:
        self.graph, self.retains, self.creates_graph = graph, retains, creates_graph
        self.start = clock()
        self._second_order: dict[tuple[int, int], bool] = {}
        self.raised = self.capturing = False
        self.accumulates = True
        """It computes every gradient, and not only those that lead to some `inputs`."""
        self.recorded: set[Track] = set()
        self.arrivals: dict[Call, Arrival] = {}
        self.fired: dict[Client, set[Track | None]] = {}
        """The modules of each model whose parameters got a gradient."""
        self.state: dict[Client, Any] = {}
        self.routes: dict[Any, str | None] = {}
        """By rule and sequence: where a route has yet to meet its timestep."""
        self.handles: list[Any] = []
        self.failure: Exception | None = None
        """Something went wrong in a hook that only records."""
        self.nesting: tuple[float, ...] = ()
        """The checkpoints being recomputed, outermost first."""

    def arrival(self, call: "Call") -> Arrival:
        found = self.arrivals.get(call)
        if found is None:
            found = self.arrivals[call] = Arrival()
        return found

    def second_order(self, call: "Call") -> bool:
        """Whether gradients enter the call's insides, through the nodes of its own backward."""
        for made in call.differentiated:
            if made not in self._second_order:
                numbers = map(number, self.graph.nodes)
                self._second_order[made] = any(made[0] <= at < made[1] for at in numbers)
        return any(self._second_order[made] for made in call.differentiated)

    def listen(self, register: Callable[[Any], Any], hook: Callable[..., None]) -> None:
        """Adds a read-only hook for this pass alone. Its failure does not reach the training."""

        def guarded(*grads: Any) -> None:
            if current() is self and self.failure is None:
                try:
                    hook(*grads)
                except Exception as error:
                    self.failure = error

        self.handles.append(register(guarded))

    def scale(self) -> Tensor | None:
        """The scale that a GradScaler put on this pass's loss."""
        return scales.of(self.graph)


class _Thread(threading.local):
    passes: tuple[Pass | None, ...] = ()


_thread = _Thread()
_running: list[Pass] = []
begun = 0
"""Outermost passes so far."""


def current() -> Pass | None:
    """The pass that a hook is running in. None in a pass nested in it, as a DEQ's are."""
    mine = _thread.passes
    if mine:
        return mine[-1]
    # A device's hooks run on autograd's own thread.
    return _running[-1] if _running else None


def enter(new: Pass | None, outermost: bool) -> None:
    _thread.passes += (new,)
    if outermost and new is not None:
        _running.append(new)


def leave(outermost: bool) -> None:
    old, _thread.passes = _thread.passes[-1], _thread.passes[:-1]
    if outermost and old is not None:
        _running.remove(old)


@contextmanager
def aside() -> Iterator[None]:
    """Whatever runs in here is neither recorded nor steered."""
    enter(None, outermost=False)
    try:
        yield
    finally:
        leave(outermost=False)

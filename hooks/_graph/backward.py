"""One outermost backward pass, and which pass a hook is running in."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from torch import Tensor

from sidecar.terms.guards import own_errors

from .._base.heap import HeapTrimmer
from .._base.private import Node, graph_task_id, hidden_from_modes
from .calls import Call, CallGradients, CallRules
from .history import NodeOwners
from .memory import CHUNK_BYTES, MOST_KEPT_BYTES, small_sample
from .nodes import Edge, walk
from .targets import Target

Arrival: TypeAlias = tuple[Call, Any, Tensor]
"""A call, the slot of one of its states, and that state's gradient."""


@dataclass(frozen=True)
class Graph:
    """What one run of the engine goes through: a whole pass, or a recomputed checkpoint."""

    roots: list[tuple[Edge, Tensor | None]]
    """Where it starts, and with which gradients."""
    checkpoint: int | None = None
    """The node id of the reentrant checkpoint that was recomputed."""
    recomputed: Mapping[Target, NodeOwners] | None = None

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, except those of leaves."""
        return walk(edge[0] for edge, _ in self.roots)

    def owners(self, target: Target) -> NodeOwners:
        """Finds the call of a target that made one of the nodes."""
        if self.recomputed is None:
            return target.history.owners
        return self.recomputed[target]


@dataclass(frozen=True, slots=True)
class BackwardRequest:
    """What the user asked of `backward` or `grad`."""

    outputs: tuple[Any, ...]
    """The tensors, or gradient edges, that it was called on."""
    retains_graph: bool
    creates_graph: bool
    inputs: tuple[Any, ...]
    """If not empty, only the gradients that lead to these are computed."""


class BackwardPass:
    """What the hooks gather during one call of `backward` or `grad`."""

    def __init__(self, graph: Graph, request: BackwardRequest, capturing: bool) -> None:
        self.graph = graph
        self.outputs = request.outputs
        self.retains_graph, self.creates_graph = request.retains_graph, request.creates_graph
        self.is_complete = not request.inputs
        """It computes every gradient."""
        self.capturing = capturing
        """It runs inside a CUDA graph capture."""
        self.raised = False
        self.recorded: set[Target] = set()
        """The targets whose gradients are to be kept."""
        self.reached: dict[Call, CallGradients] = {}
        self.steered: dict[CallRules, Call] = {}
        """The reached calls that have rules."""
        self.second_order: set[Call] = set()
        """The calls that it enters through the nodes of their own `create_graph` backward."""
        self.trained: dict[object, set[Target | None]] = {}
        """By model: the modules whose parameters got a gradient."""
        self.gauges: dict[object, Callable[[Tensor], None]] = {}
        """By model: what is to be shown each parameter's gradient, before it is accumulated."""
        self.failure: Exception | None = None
        """What went wrong in a hook that was added by `listen`."""
        self.checkpoints: tuple[int, ...] = ()
        """The node ids of the checkpoints being recomputed, outermost first."""
        self._handles: list[Any] = []
        self._holders = 1  # the engine
        self.nested_in: list[int] = []
        """The runs of the engine from which a nested pass has been started, outermost first."""
        self.heap = HeapTrimmer()
        self.consumers: list[Callable[[list[Arrival]], None]] = []
        """They take the gradients of summarised calls in chunks, as those are not kept."""
        self._chunk: dict[Call, None] = {}
        self._chunk_bytes = 0
        self._samples: dict[Call, dict[Any, Tensor]] = {}

    def attempt(self, work: Callable[..., None], *args: Any) -> None:
        """Does recording's work in a hook. A failure drops the step, and training goes on."""
        if self.failure is None:
            try:
                hidden_from_modes(work, *args)
                self.heap.tend()
            except own_errors() as error:
                self.failure = error

    def stream(self, call: Call, grad: Tensor) -> None:
        """Notes that a summarised call has been given a gradient, and hands on a full chunk."""
        if self._chunk_bytes >= CHUNK_BYTES and call not in self._chunk:
            self._hand_on_chunk()
        self._chunk[call] = None
        self._chunk_bytes += grad.nbytes

    def end_stream(self) -> None:
        """Hands on the last chunk. Summarised calls are left with samples of their gradients."""
        if self._chunk:
            self._hand_on_chunk()
            for call, samples in self._samples.items():
                self.reached[call].grads = samples

    def _hand_on_chunk(self) -> None:
        calls, self._chunk, self._chunk_bytes = self._chunk, {}, 0
        arrivals = [(call, *item) for call in calls for item in self.reached[call].grads.items()]
        for call in calls:
            self.attempt(call.saved.check)
            call.saved.release()
            self.reached[call].grads = {}
        for consumer in self.consumers:
            self.attempt(consumer, arrivals)
        self.attempt(self._keep_samples, arrivals)

    def _keep_samples(self, arrivals: list[Arrival]) -> None:
        for call, slot, grad in arrivals:
            if getattr(call, "values", None):
                self._samples.setdefault(call, {})[slot] = small_sample(grad)

    def gradients_of(self, call: Call) -> CallGradients:
        """What has reached a call so far. Asking counts as reaching it."""
        gradients = self.reached.get(call)
        if gradients is None:
            gradients = self.reached[call] = CallGradients(call.target in self.recorded)
            if call.rules is not None:
                self.steered[call.rules] = call
        return gradients

    def remove_later(self, handle: Any) -> None:
        """Has a hook removed when the engine returns."""
        self._handles.append(handle)

    def remove_hooks(self) -> None:
        """Removes the hooks that were for this pass alone."""
        while self._handles:
            self._handles.pop().remove()

    def drop_graph(self) -> None:
        """Lets go of the user's graph, as whoever holds the pass must not keep that alive."""
        self.graph, self.outputs, self.consumers = Graph([]), (), []

    def hold(self) -> None:
        """Keeps the tensors of the reached calls until a matching `let_go`."""
        self._holders += 1

    def let_go(self) -> None:
        """Ends one hold. The last frees the calls' tensors, unless the graph is retained."""
        self._holders -= 1
        if not self._holders and not self.retains_graph:
            for call in self.reached:
                call.release()

    @contextmanager
    def nested_pass(self) -> Iterator[None]:
        """Marks a pass that a hook or node of this one starts for its own ends, as a DEQ does."""
        self.nested_in.append(graph_task_id())
        try:
            yield
        finally:
            self.nested_in.pop()

    def owns_this_thread(self) -> bool:
        """False while the thread runs a node of a nested pass, which any thread may be given."""
        return all(graph_task_id() <= task for task in self.nested_in[:1])


class _ThreadPasses(threading.local):
    stack: tuple[BackwardPass | None, ...] = ()
    """None stands for a pause."""


class Passes:
    """The backward passes that are running, and a count of those that have."""

    def __init__(self) -> None:
        self.begun = 0
        self.completed = 0
        """Not counting those with `create_graph`, which belong to a forward pass."""
        self.kept_bytes = 0
        """The size of the states that have been made since the last pass."""
        self._thread = _ThreadPasses()
        self._running: list[BackwardPass] = []

    def current(self) -> BackwardPass | None:
        """The pass that a hook is running in. None when paused, or in a nested pass."""
        # A device's hooks run on autograd's own thread, which has no stack.
        stack = self._thread.stack or self._running
        backward = stack[-1] if stack else None
        if backward is not None and (not backward.nested_in or backward.owns_this_thread()):
            return backward
        return None

    def has_room_for(self, size: int) -> bool:
        """Counts the bytes of some states, and tells whether they may still be kept whole."""
        self.kept_bytes += size
        return self.kept_bytes <= MOST_KEPT_BYTES

    def forget_this_thread(self) -> None:
        """Ends this thread's passes and pauses, of which an exception may have left some open."""
        for backward in set(self._thread.stack).intersection(self._running):
            self._running.remove(backward)
        self._thread.stack = ()

    def is_paused(self) -> bool:
        """Whether this thread is inside `paused`."""
        return self._thread.stack[-1:] == (None,)

    @contextmanager
    def running(self, backward: BackwardPass) -> Iterator[None]:
        """Makes a pass the current one."""
        self._thread.stack += (backward,)
        self._running.append(backward)
        try:
            yield
        finally:
            self._running.remove(backward)
            self._thread.stack = self._thread.stack[:-1]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No gradient that this thread computes in here is recorded or steered."""
        self._thread.stack += (None,)
        try:
            yield
        finally:
            self._thread.stack = self._thread.stack[:-1]

    def listen(
        self, backward: BackwardPass, register: Callable[[Any], Any], hook: Callable[..., None]
    ) -> None:
        """Adds a read-only hook for one pass. Its failure does not reach the training."""

        def guarded(*grads: Any) -> None:
            if self.current() is backward:
                backward.attempt(hook, *grads)

        backward.remove_later(register(guarded))

"""`BackwardPass` holds what our hooks collect in one `backward()`. `Passes` tracks them."""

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

StreamedGradient: TypeAlias = tuple[Call, Any, Tensor]
"""A call, the slot of one of its states, and that state's gradient."""


@dataclass
class Graph:
    """The autograd graph of one backward call, or of one recomputed reentrant checkpoint."""

    roots: list[tuple[Edge, Tensor | None]]
    """The edges at which backward starts, each with the gradient that it was given."""
    checkpoint: int | None = None
    """The node id of the reentrant checkpoint that was recomputed."""
    recomputed: Mapping[Target, NodeOwners] | None = None
    """For a recomputed checkpoint: which call of each target made which of its nodes."""

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, except those of leaves."""
        return walk(edge[0] for edge, _ in self.roots)

    def owners(self, target: Target) -> NodeOwners:
        """The lookup from a node of this graph to the call of `target` that made it."""
        if self.recomputed is None:
            return target.history.owners
        return self.recomputed[target]


NO_GRAPH = Graph([])


class BackwardPass:
    """What the hooks gather during one call of `backward` or `grad`."""

    def __init__(self, arguments: tuple[Any, ...], capturing: bool) -> None:
        """`arguments` are the engine's: outputs, gradients, retain, create_graph and inputs."""
        outputs, grads, retains_graph, creates_graph, *rest = arguments
        roots: list[tuple[Edge, Tensor | None]] = []
        for root, grad in zip(outputs, grads, strict=False):
            node = root.grad_fn if isinstance(root, Tensor) else root.node
            if node is not None:
                roots.append(((node, root.output_nr), grad))
        self.graph = Graph(roots)
        self.outputs = tuple(outputs)
        """The tensors, or gradient edges, that it was called on."""
        self.retains_graph, self.creates_graph = bool(retains_graph), bool(creates_graph)
        self.inputs = tuple(rest[0] or ()) if rest else ()
        self.is_complete = not self.inputs
        """It computes every gradient, and not only those that lead to `inputs`."""
        self.capturing = capturing
        """It runs inside a CUDA graph capture."""
        self.raised = False
        self.approximate: Tensor | bool = False
        """It went through the copy of a compiled graph that differs from the real one."""
        self.recorded: set[Target] = set()
        """The targets whose gradients are to be kept."""
        self.reached: dict[Call, CallGradients] = {}
        """The calls that have received a gradient, with those gradients."""
        self.steered: dict[CallRules, Call] = {}
        """The reached calls that have rules."""
        self.second_order: set[Call] = set()
        """The calls that get a second-order gradient, as from a gradient penalty."""
        self.trained: dict[object, set[Target | None]] = {}
        """For each model's `StepDetector`: the modules whose parameters got a gradient."""
        self.meters: dict[object, Callable[[Tensor], None]] = {}
        """By model: what is to be shown each parameter's gradient, before it is accumulated."""
        self.output_grads: dict[object, dict[Any, dict[int, Tensor]]] = {}
        """For each model's `Boundary`, and each outermost call: the gradient of each output."""
        self.failure: Exception | None = None
        """The first exception from `attempt`. It makes the recorder drop the step."""
        self.checkpoints: tuple[int, ...] = ()
        """The node ids of the checkpoints being recomputed, outermost first."""
        self.handles: list[Any] = []
        """The hooks to remove when the pass ends."""
        self.holders = 1  # the engine
        self.nested_in: list[int] = []
        """The graph task ids from which nested backward calls were started, outermost first."""
        self.logged: dict[Any, Any] = {}
        """The gradients that reached logged calls, copied from `Passes.arrived`."""
        self.logged_weights: dict[Any, Any] = {}
        self.why_log_is_incomplete: str | None = None
        self._heap: HeapTrimmer | None = None
        self.consumers: list[Callable[[list[StreamedGradient]], None]] = []
        """Functions that reduce the gradients of a large loop, a chunk at a time. See memory.py."""
        self.chunk: dict[Call, None] = {}
        """The calls whose gradients have arrived, and have yet to go to the `consumers`."""
        self._chunk_bytes = 0
        self._samples: dict[Call, dict[Any, Tensor]] = {}

    def attempt(self, work: Callable[..., None], *args: Any) -> None:
        """Runs `work(*args)` inside a hook. An exception is kept in `failure`, and not raised."""
        if self.failure is None:
            try:
                hidden_from_modes(work, *args)
                self._heap = self._heap or HeapTrimmer()
                self._heap.maybe_trim()
            except own_errors() as error:
                self.failure = error

    def stream(self, call: Call, grad: Tensor) -> None:
        """Adds a call of a large loop to the chunk, after flushing the chunk if it is full."""
        if self._chunk_bytes >= CHUNK_BYTES and call not in self.chunk:
            self._flush_chunk()
        self.chunk[call] = None
        self._chunk_bytes += grad.nbytes

    def end_stream(self) -> None:
        """Flushes the last chunk. Each streamed call keeps only a small sample of its gradients."""
        if self.chunk:
            self._flush_chunk()
            for call, samples in self._samples.items():
                self.reached[call].grads = samples

    def _flush_chunk(self) -> None:
        """Gives the chunk's gradients to the consumers, and then frees them."""
        calls, self.chunk, self._chunk_bytes = self.chunk, {}, 0
        streamed = [(call, *item) for call in calls for item in self.reached[call].grads.items()]
        for call in calls:
            self.attempt(call.saved.check)
            call.saved.release()
            self.reached[call].grads = {}
        for consumer in self.consumers:
            self.attempt(consumer, streamed)
        self.attempt(self._keep_samples, streamed)

    def _keep_samples(self, streamed: list[StreamedGradient]) -> None:
        for call, slot, grad in streamed:
            if getattr(call, "values", None):
                self._samples.setdefault(call, {})[slot] = small_sample(grad)

    def gradients_of(self, call: Call) -> CallGradients:
        """The gradients that a call has received so far. It also adds the call to `reached`."""
        gradients = self.reached.get(call)
        if gradients is None:
            gradients = self.reached[call] = CallGradients(call.target in self.recorded)
            if call.rules is not None:
                self.steered[call.rules] = call
        return gradients

    def remove_later(self, handle: Any) -> None:
        """Removes a hook when the pass ends."""
        self.handles.append(handle)

    def remove_hooks(self) -> None:
        """Removes the hooks that were for this pass alone."""
        while self.handles:
            self.handles.pop().remove()

    def hold(self) -> None:
        """Keeps the tensors of the reached calls until a matching `release`."""
        self.holders += 1

    def release(self) -> None:
        """Ends one hold. The last frees the calls' tensors, unless the graph is retained."""
        self.holders -= 1
        if not self.holders and not self.retains_graph:
            for call in self.reached:
                call.release()
            self.release_logged()

    def release_logged(self) -> None:
        """Frees the tensors of the logged calls. The user's `loss` would keep them alive."""
        logged, self.logged = self.logged, {}
        for call, _ in () if self.retains_graph else logged:
            call.args = call.outputs = ()

    @contextmanager
    def nested_pass(self) -> Iterator[None]:
        """Marks a backward call made from inside this one, such as a deep equilibrium model's."""
        self.nested_in.append(graph_task_id())
        try:
            yield
        finally:
            self.nested_in.pop()

    def owns_this_thread(self) -> bool:
        """Whether this thread is running a node of this pass, and not one of a nested pass."""
        return all(graph_task_id() <= task for task in self.nested_in[:1])


class _ThreadPasses(threading.local):
    stack: tuple[BackwardPass | None, ...] = ()
    """The passes that this thread has started, outermost first. `paused` pushes None."""


class Passes:
    """Tracks the running backward passes, and counts the finished ones."""

    def __init__(self) -> None:
        self.begun = 0
        self.completed = 0
        """Passes with `create_graph` are not counted, as they are part of a forward pass."""
        self.kept_bytes = 0
        """The size of the forward states that have been kept since the last pass."""
        self.arrived: dict[Any, Any] = {}
        """Where the hooks of logged calls put their gradients. The key is (call, slots)."""
        self.why_log_is_incomplete: str | None = None
        """Set if a call since the last pass could not be logged."""
        self.thread = _ThreadPasses()
        self.running: list[BackwardPass] = []
        """The running passes of all threads."""

    def current(self) -> BackwardPass | None:
        """The pass that a hook is running in. None when paused, or in a nested pass."""
        # A device's hooks run on autograd's own thread, which has no stack.
        stack = self.thread.stack or self.running
        backward = stack[-1] if stack else None
        if backward is not None and (not backward.nested_in or backward.owns_this_thread()):
            return backward
        return None

    def is_paused(self) -> bool:
        """Whether this thread is inside `paused`."""
        return self.thread.stack[-1:] == (None,)

    def has_room_for(self, size: int) -> bool:
        """Adds `size` to `kept_bytes`, and returns whether that is still within the limit."""
        self.kept_bytes += size
        return self.kept_bytes <= MOST_KEPT_BYTES

    @contextmanager
    def paused(self) -> Iterator[None]:
        """In this block, the gradients that this thread computes are not recorded or steered."""
        self.thread.stack += (None,)
        try:
            yield
        finally:
            self.thread.stack = self.thread.stack[:-1]

    def listen(
        self, backward: BackwardPass, register: Callable[[Any], Any], hook: Callable[..., None]
    ) -> None:
        """Registers a read-only hook for one pass. If the hook raises, training still goes on."""

        def guarded(*grads: Any) -> None:
            if self.current() is backward:
                backward.attempt(hook, *grads)

        backward.remove_later(register(guarded))

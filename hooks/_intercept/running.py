"""What is running on one thread: modules' calls, and the checkpoints around them."""

import itertools
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from .._graph.call_order import OrderToken
from .._graph.forward_hooks import AfterForward, ForwardCall
from .._graph.history import NodeOwners
from .._graph.nodes import Edge, resolve
from .._graph.placeholders import PlaceholderGraph
from .._graph.protocols import CallRewrite, Listener
from .._graph.sequences import CallPosition
from .._graph.targets import Target
from .plans import Plan


class FirstPassCall(NamedTuple):
    """A call in a reentrant checkpoint's first pass. The recomputed call takes its position."""

    plan: Plan
    position: CallPosition | None
    """None if it needed no gradient."""
    order_token: OrderToken | None


class CheckpointForward:
    """The first pass of one reentrant checkpoint."""

    def __init__(self) -> None:
        self.placeholders = PlaceholderGraph()
        self.calls: dict[Target, list[FirstPassCall]] = defaultdict(list)
        self.skipped: set[Target] = set()
        """The targets that were called inside one of the user's own `no_grad` blocks."""
        self.modes_before: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        """For each open `no_grad` or similar block: the grad mode to restore when it ends."""


class Recomputation:
    """The second pass of one reentrant checkpoint, in which its calls build a real graph."""

    def __init__(self, checkpoint: int, first_pass: CheckpointForward | None) -> None:
        self.checkpoint = checkpoint
        """The id of the checkpoint's node."""
        self.waiting: dict[Target, deque[FirstPassCall]] = defaultdict(deque)
        """For each target: the calls of the first pass that have yet to be recomputed."""
        self.owners: dict[Target, NodeOwners] = defaultdict(NodeOwners)
        self.skipped: set[Target] = set()
        if first_pass is not None:
            self.waiting.update((key, deque(calls)) for key, calls in first_pass.calls.items())
            self.skipped = first_pass.skipped


@dataclass(frozen=True, slots=True)
class CallContext:
    """How one call is traced: its target's plan, and the checkpoint that it runs under, if any."""

    target: Target
    plan: Plan
    first_pass: CheckpointForward | None = None
    """Set in a reentrant checkpoint's first pass, where the call makes no graph."""
    recomputation: Recomputation | None = None
    """Set when a reentrant checkpoint makes the call again."""
    in_frame: bool = False
    """It runs under a non-reentrant checkpoint, for the first time or again."""
    is_repeat: bool = False
    """A non-reentrant checkpoint runs it again, only for its saved tensors."""
    is_checkpointed: bool = field(init=False)
    """It runs under a checkpoint of either kind."""

    def __post_init__(self) -> None:
        is_reentrant = self.first_pass is not None or self.recomputation is not None
        object.__setattr__(self, "is_checkpointed", self.in_frame or is_reentrant)

    def edge(self, tensor: Tensor) -> Edge | None:
        """A tensor's edge in the real or the placeholder graph. None if it needs no gradient."""
        if self.first_pass is not None:
            return self.first_pass.placeholders.edge(tensor)
        node = tensor.grad_fn
        return None if node is None else resolve(node, tensor.output_nr)

    def begin_rewrite(self) -> CallRewrite | None:
        """Starts to rewrite the call's graph for its rules. None if it has none."""
        if self.plan.rewriter is None:
            return None
        placeholders = self.first_pass.placeholders if self.first_pass else None
        return self.plan.rewriter.begin(self.plan.spec, placeholders)


@dataclass(slots=True, eq=False, repr=False)
class RunningCall(ForwardCall):
    """A `ForwardCall`, with what the tracer has decided about it."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    function: Callable[..., Any]
    serial: int
    in_checkpoint: bool = False
    on_exit: tuple[Callable[[], None], ...] = ()
    context: CallContext | None = None
    """None if the call is not traced."""
    rewrite: CallRewrite | None = None
    after: tuple[tuple[Listener | None, AfterForward], ...] = ()
    """The hooks to run on its output, each with the listener that is told if it fails."""
    log: Callable[..., Any] | None = None
    """The `CallLog` method to call in place of `forward`, if the call is logged."""
    is_cell_part: bool = False
    """It is a part of a custom cell, and so is left untraced although it has a context."""
    ran_kernel: bool = False
    """A subclass's `forward` has called torch's kernel, whose call is traced instead."""


class ThreadState(threading.local):
    """What one thread is in the middle of."""

    def __init__(self) -> None:
        self.calls: list[RunningCall] = []
        """The running calls that we trace or hook, outermost first."""
        self.depth = 0
        """How many calls of `forward` are running, those that are not in `calls` too."""
        self.kernel_call: list[Any] | None = None
        """Set by a `CallLog`. The kernel that runs next adds its arguments and its result."""
        self.serials = itertools.count()
        self.first_pass: CheckpointForward | None = None
        self.recomputation: Recomputation | None = None

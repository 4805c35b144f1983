"""One call of a site, and the hooks through which gradients reach it.

The graph owns the hooks, and the hooks own the call. A call holds no node and no attached tensor.
"""

from typing import Any

from torch import Tensor

from .._base.private import Node
from . import passes
from .keeping import Keeper
from .sequences import Place
from .tracks import Plan, Track

_JUNCTION = "sidecar.junction"


class Call:
    __slots__ = (
        *("__weakref__", "context", "differentiated", "keeper", "overwrote_input"),
        *("place", "plan", "token", "track"),
    )

    def __init__(self, track: Track, plan: Plan, place: Place) -> None:
        self.track, self.plan, self.place = track, plan, place
        self.keeper = Keeper(track.trust, plan.always_copy)
        self.context: list[Any] | None = None
        """The call's inputs and output as they were, for rules that the user wrote."""
        self.differentiated: tuple[tuple[int, int], ...] = ()
        """The numbers of the nodes that `create_graph` passes through it have made."""
        self.overwrote_input = False
        self.token, place.token = place.token, None

    def receive(self, now: passes.Pass, slot: Any, grad: Tensor) -> Tensor:
        """Notes the gradient of one of the call's tensors, and returns what flows on."""
        arrival = now.arrivals.get(self) or now.arrival(self)
        if self.track in now.recorded:
            try:
                arrival.grads[slot] = self.keeper.keep(grad)
            except Exception as error:
                now.failure = error
        return grad

    def release(self) -> None:
        """Autograd has freed this call's part of the graph, so we free ours."""
        self.keeper.release()
        self.context = None


class _Junction(list[tuple[Call, Any, int]]):
    """Our one hook on a node. Several calls may have returned its outputs."""

    __slots__ = ()

    def __call__(self, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
        now = passes.current()
        if now is None:
            return None
        before = grads
        for call, slot, output in reversed(self):  # an outer module's rule comes first
            grad = grads[output]
            if grad is not None:
                new = call.receive(now, slot, grad)
                if new is not grad:
                    grads = (*grads[:output], new, *grads[output + 1 :])
        return None if grads is before else grads


def listen(call: Call, slot: Any, tensor: Tensor) -> None:
    """Sends a tensor's gradient to a call. A hook on the node outlasts in-place changes."""
    node: Node = tensor.grad_fn
    if node is None:
        return
    notes = node.metadata
    junction = notes.get(_JUNCTION)
    if junction is None:
        junction = notes[_JUNCTION] = _Junction()
        node.register_prehook(junction)
    junction.append((call, slot, tensor.output_nr))


def listeners(node: Node) -> list[tuple[Call, Any, int]]:
    return node.metadata.get(_JUNCTION, [])  # type: ignore[no-any-return]

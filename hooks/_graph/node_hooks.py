"""The hooks through which gradients reach a call."""

from typing import Any, TypeAlias

from torch import Tensor

from .._base.private import Node, count_dispatch_modes, hidden_from_modes
from .backward import Passes
from .calls import Call
from .nodes import limit_recursion

_HOOK = "sidecar.hook"
Receiver: TypeAlias = tuple[Call, Any, int]
"""A call that wants a gradient, the slot to keep it under, and the node's output number."""


class _NodeHook:
    """Our one pre-hook on a node. It hands each gradient to the calls that returned its tensor.

    There is usually one receiver. Its fields are stored inline, as a tuple for each timestep would
    make the garbage collector run more often.
    """

    __slots__ = ("call", "earlier", "output", "passes", "slot")

    def __init__(self, passes: Passes, call: Call, slot: Any, output: int) -> None:
        self.passes, self.call, self.slot, self.output = passes, call, slot, output
        self.earlier: tuple[Receiver, ...] = ()

    def receivers(self) -> tuple[Receiver, ...]:
        """All receivers, oldest first."""
        return (*self.earlier, (self.call, self.slot, self.output))

    def __call__(self, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
        backward = self.passes.current()
        if backward is None:
            return None
        arrived = grads
        # Newest first: an outer module returns last, and its rule must act first.
        receivers = (
            self.receivers()[::-1] if self.earlier else ((self.call, self.slot, self.output),)
        )
        for call, slot, output in receivers:
            grad = grads[output]
            if grad is not None:
                gradients = backward.reached.get(call) or backward.gradients_of(call)
                if count_dispatch_modes():
                    new = hidden_from_modes(call.receive, gradients, slot, grad)
                else:
                    new = call.receive(gradients, slot, grad)
                if call.position.summaries is not None and gradients.grads:
                    backward.stream(call, grad)
                if new is not grad:
                    grads = (*grads[:output], new, *grads[output + 1 :])
        return None if grads is arrived else grads


def hook_tensor(passes: Passes, call: Call, slot: Any, tensor: Tensor) -> None:
    """Sends a tensor's gradient to a call. It hooks the node, which outlasts in-place changes."""
    if (node := tensor.grad_fn) is not None:
        hook_edge(passes, call, slot, node, tensor.output_nr)


def hook_edge(passes: Passes, call: Call, slot: Any, node: Node, output: int) -> None:
    """Sends the gradient of one of a node's outputs to a call."""
    metadata = node.metadata
    if _HOOK in metadata:
        hook = metadata[_HOOK]
        hook.earlier, hook.call, hook.slot, hook.output = hook.receivers(), call, slot, output
    else:
        hook = metadata[_HOOK] = _NodeHook(passes, call, slot, output)
        node.register_prehook(hook)
        limit_recursion(node)


def receivers_of(node: Node) -> tuple[Receiver, ...]:
    """The calls that get the gradients of a node's outputs."""
    hook: _NodeHook | None = node.metadata.get(_HOOK)
    return () if hook is None else hook.receivers()

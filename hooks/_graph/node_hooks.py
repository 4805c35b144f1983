"""The hooks through which gradients reach a call."""

from typing import Any, TypeAlias

from torch import Tensor

from .._base.private import Node
from .backward import Passes
from .calls import Call

_HOOK = "sidecar.hook"
Port: TypeAlias = tuple[Call, Any, int]
"""A call, the slot under which it knows a tensor, and which output of the node that tensor is."""


class _NodeHook:
    """Our one hook on a node. Several calls may have returned the node's outputs."""

    __slots__ = ("passes", "ports")

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self.ports: tuple[Port, ...] = ()

    def __call__(self, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
        backward = self.passes.current()
        if backward is None:
            return None
        arrived = grads
        for call, slot, output in reversed(self.ports):  # an outer module's rule comes first
            grad = grads[output]
            if grad is not None:
                new = call.receive(backward.gradients_of(call), slot, grad)
                if new is not grad:
                    grads = (*grads[:output], new, *grads[output + 1 :])
        return None if grads is arrived else grads


def hook_tensor(passes: Passes, call: Call, slot: Any, tensor: Tensor) -> None:
    """Sends a tensor's gradient to a call. The hook is on its node, to outlast in-place changes."""
    node: Node = tensor.grad_fn
    if node is None:
        return
    metadata = node.metadata
    hook = metadata.get(_HOOK)
    if hook is None:
        hook = metadata[_HOOK] = _NodeHook(passes)
        node.register_prehook(hook)
    hook.ports += ((call, slot, tensor.output_nr),)


def ports_of(node: Node) -> tuple[Port, ...]:
    """The calls that get the gradients of a node's outputs."""
    hook: _NodeHook | None = node.metadata.get(_HOOK)
    return () if hook is None else hook.ports

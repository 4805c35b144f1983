"""Sending a second gradient through the user's graph, beside the real one.

Nodes are called directly, just before the engine runs and frees them. So no hook of the user's
fires, no `.grad` changes, and the graph need not be retained. A custom `autograd.Function`
may do anything in its backward, so it runs as a `rehearsal`.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.private import (
    SHOWS_SAVED_HOOKS,
    Node,
    function_of,
    gradient_metadata,
    node_id,
    recomputes,
)
from .._base.private_functions import saved_tensor_hook
from .._graph.nodes import Edge, Key, key_at
from .._intercept.process import TRACER
from .rehearsal import Refused, rehearse

__all__ = ["Refusal", "Refused", "Shadow", "refusal"]

_RECOMPUTED = "it runs under a checkpoint, whose graph cannot be run twice"
_ONCE_ONLY = ("CudnnRnn", "MiopenRnn", "LstmMps", "CompiledFunction", "torch::autograd::CppNode")
# FSDP and module hooks add these for their side effects, which must happen once.
_IDENTITIES = ("RegisterPostBackwardFunctionBackward", "BackwardHookFunctionBackward")


class Refusal(NamedTuple):
    """Why running some nodes twice could change the training."""

    reason: str
    is_users_function: bool = False
    """It is the user's `autograd.Function` or saved-tensor hook, which they may allow."""


def refusal(nodes: Iterable[Node], checkpointed: bool, allow_functions: bool) -> Refusal | None:
    """None if the nodes can be run twice, as far as can be told before running them."""
    if checkpointed:
        return Refusal(_RECOMPUTED)
    for node in nodes:
        name = node.name()
        hook = saved_tensor_hook(node)
        if name.startswith("CheckpointFunction") or _may_recompute(node, hook):
            return Refusal(_RECOMPUTED)
        if name.startswith(_ONCE_ONLY):
            return Refusal(f"{name} is on its way, and cannot be run twice")
        if (
            hook is not None and not allow_functions
        ):  # an offloader may give a tensor back only once
            return Refusal(f"a saved-tensor hook of {name} would run twice", is_users_function=True)
        if not _is_function(node) or name in _IDENTITIES:
            continue
        home = function_of(node).__module__
        if home.startswith(("torch.distributed", "torch.nn.modules._functions")):
            return Refusal(f"{name} is on its way, and would talk to the other ranks again")
        if not (allow_functions or _is_ours(node)):
            return Refusal(f"{name} is on its way, and would run twice", is_users_function=True)
    return None


def _may_recompute(node: Node, saved_hook: object) -> bool:
    if not SHOWS_SAVED_HOOKS:
        return bool(TRACER.checkpoint_frames)
    return saved_hook is not None and recomputes(node)


def _is_ours(node: Node) -> bool:
    return function_of(node).__module__.startswith("sidecar.")


def _is_function(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


class Shadow:
    """Gradients on their way to nodes."""

    def __init__(self) -> None:
        self.waiting: dict[Key, Tensor] = {}

    def send(self, key: Key, grad: Tensor) -> None:
        """Adds to the gradient that waits at a tensor."""
        if key in self.waiting:
            grad = self.waiting[key] + grad
        self.waiting[key] = grad

    def run(self, node: Node, only_to: Container[Node] | None = None) -> None:
        """Sends what waits at a node's outputs on to its inputs, or to those among `only_to`.

        Raises Refused if a custom Function tries what must not happen twice. Training is then
        unharmed, but this shadow is incomplete.
        """
        at, outputs = node_id(node), range(len(gradient_metadata(node)))
        grads = [self.waiting.pop((at, output), None) for output in outputs]
        if all(grad is None for grad in grads):
            return
        for (source, output), grad in _backward(node, grads):
            if source is not None and grad is not None and (only_to is None or source in only_to):
                like = gradient_metadata(source)[output]
                if grad.is_sparse:
                    grad = grad.to_dense()
                self.send(key_at(source, output), grad.sum_to_size(like.shape).to(like.dtype))


def _backward(node: Node, grads: list[Tensor | None]) -> list[tuple[Edge, Tensor | None]]:
    """Runs one node, and pairs each of its edges with the gradient for it."""
    pairs = zip(grads, gradient_metadata(node), strict=True)
    grads = [grad if grad is None else grad.to(like.dtype) for grad, like in pairs]
    with TRACER.passes.paused(), torch.no_grad():
        if _is_function(node):
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            return list(zip(edges, _function_backward(node, grads), strict=True))
        return list(zip(node.next_functions, _as_tuple(node(*grads)), strict=True))


def _function_backward(node: Node, grads: list[Tensor | None]) -> list[Tensor | None]:
    """The gradients of those inputs of an `autograd.Function` that need one."""
    given = []
    for grad, like in zip(grads, gradient_metadata(node), strict=True):
        if grad is None:
            given.append(torch.zeros(like.shape, dtype=like.dtype, device=like.device))
        else:
            given.append(grad.clone())  # a custom backward may change its argument in place
    if node.name() in _IDENTITIES:  # FSDP's takes its own state first
        made = (*[None] * (len(node.needs_input_grad) - len(given)), *given)
    elif _is_ours(node):
        made = _as_tuple(node.apply(*given))
    else:
        made = _as_tuple(rehearse(node, given))
    return [grad for grad, needed in zip(made, node.needs_input_grad, strict=False) if needed]


def _as_tuple(made: Tensor | tuple[Tensor | None, ...] | None) -> tuple[Tensor | None, ...]:
    return made if isinstance(made, tuple) else (made,)

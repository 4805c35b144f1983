"""Sending a second gradient through the user's graph, beside the real one.

Nodes are called directly, just before the engine runs and frees them. So no hook of the user's
fires, no `.grad` changes, and the graph need not be retained.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .._base.private import Node, expected, function_of, number, recomputes
from .._trace import passes
from .._trace.graph import Key, key_at

_RECOMPUTED = "it runs under a checkpoint, whose graph cannot be run twice"
# FSDP and module hooks add these for their side effects, which must happen once.
_IDENTITIES = ("RegisterPostBackwardFunctionBackward", "BackwardHookFunctionBackward")


def refusal(nodes: Iterable[Node], checkpointed: bool, allow_python: bool) -> str | None:
    """Why running these nodes twice could change the training, if it could."""
    if checkpointed:
        return _RECOMPUTED
    for node in nodes:
        name = node.name()
        if name.startswith("CheckpointFunction") or recomputes(node):
            return _RECOMPUTED
        if name.startswith(("CudnnRnn", "MiopenRnn", "LstmMps", "CompiledFunction")):
            return f"{name} is on its way, and cannot be run twice"
        if not _is_python(node) or name in _IDENTITIES:
            continue
        home = function_of(node).__module__
        if home.startswith(("torch.distributed", "torch.nn.modules._functions")):
            return f"{name} is on its way, and would talk to the other ranks again"
        if not (allow_python or home.startswith("sidecar.")):
            return f"{name} is on its way, and would run twice. Ask for `reach` by name to allow it"
    return None


def _is_python(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


class Shadow:
    """Gradients on their way to nodes."""

    def __init__(self) -> None:
        self.waiting: dict[Key, Tensor] = {}

    def send(self, key: Key, grad: Tensor) -> None:
        self.waiting[key] = self.waiting[key] + grad if key in self.waiting else grad

    def run(self, node: Node) -> None:
        at, takes = number(node), expected(node)
        grads = [self.waiting.pop((at, output), None) for output in range(len(takes))]
        if any(grad is not None for grad in grads):
            for (source, output), grad in _backward(node, grads):
                like = expected(source)[output]
                grad = grad.to_dense() if grad.is_sparse else grad
                self.send(key_at(source, output), grad.sum_to_size(like.shape).to(like.dtype))


def _backward(node: Node, grads: list[Tensor | None]) -> Iterator[tuple[tuple[Node, int], Tensor]]:
    takes = expected(node)
    grads = [g if g is None else g.to(like.dtype) for g, like in zip(grads, takes, strict=True)]
    edges = node.next_functions
    with passes.aside(), torch.no_grad():
        if _is_python(node):
            # Copies, as a custom backward may change its argument in place.
            whole = [
                torch.zeros(like.shape, dtype=like.dtype, device=like.device)
                if grad is None
                else grad.clone()
                for grad, like in zip(grads, takes, strict=True)
            ]
            made = tuple(whole) if node.name() in _IDENTITIES else node.apply(*whole)
            made = made if isinstance(made, tuple) else (made,)
            if node.name() in _IDENTITIES:  # FSDP's takes its own state first
                made = (None,) * (len(node.needs_input_grad) - len(made)) + made
            made = [g for g, needed in zip(made, node.needs_input_grad, strict=False) if needed]
            edges = [edge for edge in edges if edge[0] is not None]
        else:
            made = node(*grads)
            made = made if isinstance(made, tuple) else (made,)
    for edge, grad in zip(edges, made, strict=True):
        if edge[0] is not None and grad is not None:
            yield edge, grad

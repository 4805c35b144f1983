"""Sends a second gradient through the user's graph, beside the real one.

Each node is called directly, just before the engine runs and frees it. So no hook of the user's
fires, no `.grad` changes, and the graph need not be retained.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.private import LEAF, Node, gradient_metadata, node_id, without_autocast
from .._graph.nodes import Edge, Key, key_at
from .._intercept.process import TRACER
from .function_copy import Refused, backward_on_copies
from .safe_nodes import IDENTITIES, Refusal, is_function, is_ours, why_not_twice

_COMPILED = "CompiledFunctionBackward"
Grads: TypeAlias = Sequence[Tensor | None]
Listen: TypeAlias = Callable[[Callable[[Any], Any], Callable[..., None]], None]
"""Adds a hook for one pass, as in `listen(node.register_prehook, hook)`."""
Seed: TypeAlias = Callable[[Node, Grads], None]
"""Takes a node and its real gradients. It may read and change `SideBackward.grads`."""


def path_between(
    starts: Iterable[Node], is_end: Callable[[Edge], bool], floor: int, stop: Container[Node] = ()
) -> list[Node]:
    """The nodes that lead from `starts` to an edge that `is_end`, in order of creation.

    The search leaves out the nodes in `stop`, and those with an id below `floor`.
    """
    found = [node for node in dict.fromkeys(starts) if node not in stop]
    seen = {None, *found}
    for node in found:
        for source, _ in node.next_functions:
            if source not in seen and source not in stop and floor <= node_id(source) != LEAF:
                seen.add(source)
                found.append(source)
    path: dict[Node, None] = {}
    for node in sorted(found, key=node_id):
        edges = (edge for edge in node.next_functions if edge[0] is not None)
        if any(edge[0] in path or is_end(edge) for edge in edges):
            path[node] = None
    return list(path)


class SideBackward:
    """A second backward pass through some nodes.

    It keeps a gradient only if that leads to another of the nodes, or to a tensor in `ends`.
    """

    def __init__(self, nodes: Iterable[Node], ends: Container[Key] = ()) -> None:
        self.nodes, self._ends = set(nodes), ends
        self.grads: dict[Key, Tensor] = {}
        """The second gradient of each tensor that it has reached, and not yet gone past."""
        self.nodes_left = len(self.nodes)
        self.failure: str | None = None
        """Why it stopped on the way. The real pass is unharmed."""

    def refusal(self, is_checkpointed: bool, is_asked_for: bool) -> Refusal | None:
        """Why the nodes must not be run twice, if they must not. Ask before `attach`."""
        # The first timestep of a compiled cell leads to no other, and so is never run.
        nodes = [each for each in self.nodes if each.name() != _COMPILED or self.edges_kept(each)]
        return why_not_twice(nodes, is_checkpointed, is_asked_for)

    def attach(self, listen: Listen, seed: Seed, reduce: Callable[[], None] | None = None) -> None:
        """Follows the real pass. Calls `seed` before each node, and `reduce` after the last."""
        for node in self.nodes:
            listen(node.register_prehook, partial(self._before, node, seed, reduce))

    def _before(
        self, node: Node, seed: Seed, reduce: Callable[[], None] | None, real: Grads
    ) -> None:
        if self.failure is not None:
            return
        with torch.no_grad(), without_autocast():
            seed(node, real)
            try:
                self.run(node, real)
            except Refused as refused:
                self.failure = str(refused)
                return
            self.nodes_left -= 1
            if not self.nodes_left and reduce is not None:
                reduce()
                self.grads.clear()

    def add(self, key: Key, grad: Tensor) -> None:
        """Adds to the gradient of a tensor."""
        self.grads[key] = self.grads[key] + grad if key in self.grads else grad

    def run(self, node: Node, real: Grads = ()) -> None:
        """Turns the gradients of a node's outputs into those of its inputs. Raises Refused."""
        at, outputs = node_id(node), range(len(gradient_metadata(node)))
        grads = [self.grads.pop((at, output), None) for output in outputs]
        if all(grad is None for grad in grads) or not (edges := self.edges_kept(node)):
            return
        made = _backward(node, grads)
        for number, (source, output) in edges.items():
            if (grad := made[number]) is not None:
                like = gradient_metadata(source)[output]
                grad = grad.to_dense() if grad.is_sparse else grad
                self.add(key_at(source, output), grad.sum_to_size(like.shape).to(like.dtype))

    def edges_kept(self, node: Node) -> dict[int, Edge]:
        """The edges of a node whose gradients it keeps, by their index in `next_functions`."""
        return {
            number: edge
            for number, edge in enumerate(node.next_functions)
            if edge[0] in self.nodes or (edge[0] is not None and key_at(*edge) in self._ends)
        }


def _backward(node: Node, grads: Grads) -> Grads:
    """Runs one node. Returns a gradient for each of its `next_functions`."""
    pairs = list(zip(grads, gradient_metadata(node), strict=True))
    with TRACER.passes.paused(), torch.no_grad():
        if not is_function(node):
            return _as_tuple(node(*(g if g is None else g.to(like.dtype) for g, like in pairs)))
        given = [_own_copy(grad, like) for grad, like in pairs]
        if node.name() in IDENTITIES:  # FSDP's takes its own state first
            made: Grads = (*[None] * (len(node.needs_input_grad) - len(given)), *given)
        else:
            made = _as_tuple(
                node.apply(*given) if is_ours(node) else backward_on_copies(node, given)
            )
    # A Function returns a gradient for each argument, but has an edge only for each tensor.
    needed = (grad for grad, needs in zip(made, node.needs_input_grad, strict=False) if needs)
    return [None if source is None else next(needed) for source, _ in node.next_functions]


def _own_copy(grad: Tensor | None, like: Any) -> Tensor:
    """A Function's backward expects zeros in place of None, and may change its arguments."""
    if grad is None:
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)
    return grad.to(like.dtype, copy=True)


def _as_tuple(made: Any) -> Grads:
    return made if isinstance(made, tuple) else (made,)

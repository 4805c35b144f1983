"""Ties the copy of a graph to the real one, so that one backward pass goes through both.

    inputs -----------> real graph ---> JoinCopy --> outputs
       `--> copies ---> copy ------------'

`JoinCopy` hands an output's gradient to both. What the copy sends back is dropped at its inputs, so
training gets the real graph's gradients alone. The copy is made last, so autograd runs it first,
and the parameters' gradients are complete in the usual order, by which DDP lays out its buckets.
"""

from collections import Counter
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import private_compiler as dynamo
from .._base.private import LEAF, Node, base_of, node_id
from .._graph.backward import Passes
from .._graph.nodes import PASSES_ON, limit_recursion

# How far an output may be from the real one, as a share of its largest element. A loss is a mean,
# and hides more.
_TOLERANCE, _SCALAR_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-5, 5e-2


class CannotJoin(Exception):
    """The copy's outputs cannot be given their gradients."""


class Pair(NamedTuple):
    """An output of the real graph, or the base of some that are views, and the copy's."""

    real: Tensor
    copy: Tensor


class JoinCopy(torch.autograd.Function):
    """Returns `real`. Whoever walks the graph from Python is led into the copy alone."""

    @staticmethod
    def forward(ctx: Any, copy: Tensor, real: Tensor, passes: Passes, differs: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.passes, ctx.differs = passes, differs
        return real.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.differs is not False and (backward := ctx.passes.current()) is not None:
            backward.approximate = backward.approximate | ctx.differs
        return grad, grad, None, None


dynamo.hide_last_edge(JoinCopy)


def copy_input(tensor: Tensor) -> Tensor:
    """A copy that leads back to a tensor in the graph, and passes it no gradient."""
    copy = tensor.to(copy=True)
    node: Node = copy.grad_fn
    node.register_prehook(_no_gradient)
    _mark(node)
    return copy


def _no_gradient(grads: Any) -> tuple[None]:
    return (None,)


def _mark(node: Node) -> None:
    node.metadata[PASSES_ON] = True
    limit_recursion(node)


def pairs_of(real: Any, copy: Any, first_node: int) -> list[Pair]:
    """The tensors to join: those that the graph made, with nodes from `first_node` on."""

    def is_new(tensor: Any) -> bool:
        node = tensor.grad_fn if isinstance(tensor, Tensor) else None
        return node is not None and first_node <= node_id(node) != LEAF

    outputs = {id(a): Pair(a, b) for a, b in zip(real, copy, strict=True) if is_new(a)}
    sharing = Counter(id(_root(each.real)) for each in outputs.values())
    found: dict[int, Pair] = {}
    for pair in outputs.values():
        roots = Pair(*map(_root, pair))
        if not is_new(roots.real):
            continue  # a view of an input
        if roots.real is pair.real or roots.real.shape != roots.copy.shape:
            if roots.real is not pair.real and sharing[id(roots.real)] > 1:
                raise CannotJoin("its outputs are views of a tensor that the copy does not have")
            roots = pair
        if roots.real.shape != roots.copy.shape:
            raise CannotJoin("the copy's outputs have other shapes")
        found[id(roots.real)] = roots
    return list(found.values())


def _root(tensor: Tensor) -> Tensor:
    base = base_of(tensor)
    return base if base is not None and base.requires_grad else tensor


def distance(pairs: list[Pair], is_half: bool) -> Tensor:
    """How far the copy's outputs are from the real ones. They agree if it is at most 1."""
    distances = []
    for pair in pairs:
        real, copy = (each.detach().nan_to_num(0, 0, 0) for each in pair)
        if real.numel():
            tolerance = _SCALAR_TOLERANCE if real.numel() == 1 else _TOLERANCE
            allowed = real.abs().amax().float() * (_HALF_TOLERANCE if is_half else tolerance)
            distances.append(((real - copy).abs().amax() / allowed).nan_to_num(0))
    return reduce(torch.maximum, distances, torch.zeros(()))


def joined(outputs: Any, pairs: list[Pair], passes: Passes, differs: Tensor | bool) -> Any:
    """The real graph's outputs, which now lead to the copy too. Views are still views."""
    new: dict[int, Tensor] = {}
    for real, copy in pairs:
        if copy.requires_grad:
            new[id(real)] = JoinCopy.apply(copy, real, passes, differs)  # type: ignore[no-untyped-call]
            _mark(new[id(real)].grad_fn)
    tensors = [each for each in outputs if isinstance(each, Tensor) and each.grad_fn is not None]
    # In their old order, so that their gradients are added up in it.
    for tensor in sorted(tensors, key=lambda each: node_id(each.grad_fn)):
        if id(tensor) not in new and id(_root(tensor)) in new:
            new[id(tensor)] = dynamo.same_view_of(tensor, new[id(_root(tensor))])
        if id(tensor) in new:
            vars(new[id(tensor)]).update(vars(tensor))  # tells the next graph which sizes vary
    return type(outputs)(new.get(id(each), each) for each in outputs)

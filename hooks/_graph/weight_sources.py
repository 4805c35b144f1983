"""Tells one module's calls apart by their weights, as `functional_call` may swap those.

Calls with different weights, such as an online and a target network's, must not be chained. Weights
that are dropped out, parametrized or gathered are new tensors at each call, but come from the same
parameters. So we compare the leaf tensors that the weights were computed from.
"""

import weakref
from collections.abc import Iterable
from collections.abc import Sequence as Items
from typing import NamedTuple

from torch import Tensor, nn

from .._base.private import LEAF, Node, node_id, own_parameters

_MOST_NODES = 256  # weights that another network makes lead back through all of the graph


class WeightSource(NamedTuple):
    """The leaf tensors that a call's weights were computed from."""

    leaves: frozenset[int]
    """The `id` of each."""
    is_trained: bool
    """Whether any of the weights requires a gradient."""
    pass_number: int
    """How many backward passes had begun. An update may replace the leaves."""


def weights_differ(a: WeightSource | None, b: WeightSource | None) -> bool:
    """Whether two calls surely had different weights. Frozen weights have no graph to tell by."""
    if a is None or b is None or a.pass_number != b.pass_number:
        return False
    return (a.is_trained or b.is_trained) and a.leaves.isdisjoint(b.leaves)


class WeightSources:
    """Finds each call's `WeightSource`. It is reused while the first weight is the same."""

    def __init__(self) -> None:
        self._known: WeightSource | None = None
        self._first_weight_id = 0
        """The `id` of the first weight of `_known`, if that is a parameter."""
        self._holder: tuple[weakref.ref[nn.Module], str] | None = None
        """For a custom module: the submodule that holds its first parameter, and its name."""

    def of_weights(self, weights: Items[Tensor | None], pass_number: int) -> WeightSource | None:
        """The source of the weights that a kernel was given. None if their graph is too large."""
        known = self._known
        if known is not None and id(weights[0]) == self._first_weight_id:
            if known.pass_number == pass_number:
                return known
            if known.is_trained and getattr(weights[0], "requires_grad", False):
                self._known = WeightSource(known.leaves, True, pass_number)
                return self._known
        self._known = _traced_back(weights, pass_number)
        self._first_weight_id = id(weights[0]) if isinstance(weights[0], nn.Parameter) else 0
        return self._known

    def of_module(self, module: nn.Module, pass_number: int) -> WeightSource | None:
        """The source of a custom module's current parameters."""
        if self._holder is not None and self._known is not None:
            holder, name = self._holder[0](), self._holder[1]
            if holder is not None and id(own_parameters(holder).get(name)) == self._first_weight_id:
                if self._known.pass_number != pass_number:
                    self._known = self._known._replace(pass_number=pass_number)
                return self._known
        found = [
            (holder, name, weight)
            for holder in module.modules()
            for name, weight in own_parameters(holder).items()
            if isinstance(weight, Tensor)
        ]
        if not found:
            return None
        self._holder, self._known = (weakref.ref(found[0][0]), found[0][1]), None
        return self.of_weights([weight for _, _, weight in found], pass_number)


def _traced_back(weights: Iterable[Tensor | None], pass_number: int) -> WeightSource | None:
    """Walks the graph back from the weights to their leaves. None if it is too large."""
    given = [weight for weight in weights if weight is not None]
    leaves = {id(weight) for weight in given if weight.grad_fn is None}
    seen: set[Node] = {weight.grad_fn for weight in given} - {None}
    nodes, most = list(seen), _MOST_NODES + 4 * len(given)
    for node in nodes:
        if len(nodes) > most:
            return None
        if node_id(node) == LEAF and hasattr(node, "variable"):
            leaves.add(id(node.variable))
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                nodes.append(source)
    return WeightSource(
        frozenset(leaves), any(weight.requires_grad for weight in given), pass_number
    )

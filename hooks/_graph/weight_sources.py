"""Telling one module's calls apart by their weights, as those of an online and a target network.

Weights that are dropped, parametrized or gathered are new tensors at each call, but come from the
same parameters. So what is compared is the leaves that the weights lead back to.
"""

import weakref
from collections.abc import Iterable
from collections.abc import Sequence as Items
from typing import NamedTuple

from torch import Tensor, nn

from .._base.private import LEAF, Node, node_id, own_parameters

_MOST_NODES = 256  # weights that another network makes lead back through all of the graph


class WeightSource(NamedTuple):
    """Where the weights of a call come from."""

    leaves: frozenset[int]
    """Their `id`s."""
    is_trained: bool
    epoch: int
    """How many backward passes had begun. After one, new leaves may be the old ones, updated."""


def weights_differ(a: WeightSource | None, b: WeightSource | None) -> bool:
    """Whether two calls surely had different weights. Frozen ones show no trace of their origin."""
    if a is None or b is None or a.epoch != b.epoch:
        return False
    return (a.is_trained or b.is_trained) and a.leaves.isdisjoint(b.leaves)


class WeightSources:
    """Finds the origins of one target's calls. In a loop, one parameter stands for all."""

    def __init__(self) -> None:
        self._known: WeightSource | None = None
        self._first_weight_id = 0
        """The `id` of the first weight of `_known`, if that is a parameter."""
        self._holder: tuple[weakref.ref[nn.Module], str] | None = None
        """Of a custom module: the module that holds its first parameter, and under which name."""

    def of_weights(self, weights: Items[Tensor | None], epoch: int) -> WeightSource | None:
        """The origin of what a kernel was given. None if it is not known."""
        known = self._known
        if known is not None and id(weights[0]) == self._first_weight_id:
            if known.epoch == epoch:
                return known
            if known.is_trained and getattr(weights[0], "requires_grad", False):
                self._known = WeightSource(known.leaves, True, epoch)
                return self._known
        self._known = _traced_back(weights, epoch)
        self._first_weight_id = id(weights[0]) if isinstance(weights[0], nn.Parameter) else 0
        return self._known

    def of_module(self, module: nn.Module, epoch: int) -> WeightSource | None:
        """The origin of a module's parameters, as `functional_call` may have replaced them."""
        if self._holder is not None and self._known is not None:
            holder, name = self._holder[0](), self._holder[1]
            if holder is not None and id(own_parameters(holder).get(name)) == self._first_weight_id:
                if self._known.epoch != epoch:
                    self._known = self._known._replace(epoch=epoch)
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
        return self.of_weights([weight for _, _, weight in found], epoch)


def _traced_back(weights: Iterable[Tensor | None], epoch: int) -> WeightSource | None:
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
    return WeightSource(frozenset(leaves), any(weight.requires_grad for weight in given), epoch)

"""Numbers the calls of a module that the user named as a site, but that is not recurrent.

The calls of a readout do not depend on one another, so the graph cannot chain them. They are
numbered in the order in which they were made, which is a `CallOrder`.
"""

import weakref
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from .._base.private import Node, node_id
from .history import History
from .sequences import CallOrder, CallPosition


class OrderKey(NamedTuple):
    """When a call was made. A call with another key than the last one begins a new order."""

    training: bool
    passes_completed: int
    outermost_call: int | None
    """The serial of the outermost traced call around it."""


class OrderToken:
    """Each call of an order holds this, so it dies when the graph of all those calls has gone."""


class CallOrders:
    """Keeps the open `CallOrder` of one target, which its next call may join."""

    def __init__(self) -> None:
        self._open: tuple[CallOrder, OrderKey, weakref.ref[OrderToken]] | None = None

    def restart(self) -> None:
        """Makes the next call begin a new order."""
        self._open = None

    def add(
        self, position: CallPosition, shape: tuple[int, ...], order_key: OrderKey
    ) -> OrderToken:
        """Appends a call to the open order, or begins one. The call must hold what is returned."""
        order, order_token = CallOrder(), OrderToken()
        if self._open is not None:
            earlier, before, ref = self._open
            alive = ref()
            same_call = order_key.outermost_call is not None and (
                order_key.outermost_call == before.outermost_call
            )
            # Otherwise the earlier calls were an evaluation, or another step, or are gone.
            if same_call or (alive is not None and order_key[:2] == before[:2]):
                order, order_token = earlier, alive or order_token
        self._open = order, order_key, weakref.ref(order_token)
        position.order, position.order_index = order, len(order.shapes)
        order.shapes.append(shape)
        order.ends.append(position.end_node)
        order.checkpointed |= position.sequence.checkpointed
        return order_token


def leave_out_other_passes(history: History, nodes: Iterable[Node]) -> None:
    """Trims each call order to the calls that belong to the graph of `nodes`.

    A module that takes a whole sequence may be called twice for two losses. Each backward pass must
    then number only its own call.
    """
    ids = [node_id(node) for node in nodes if not history.is_weight(node)]
    reached: dict[CallOrder, list[CallPosition]] = {}
    for position in set(map(history.owners.at, ids)):
        if position and position.order is not None and not position.order.checkpointed:
            reached.setdefault(position.order, []).append(position)
    for order, positions in reached.items():
        indices = [position.order_index for position in positions]
        # A call made while this graph was being built is an earlier part of the same input.
        first = min(bisect_right(order.ends, min(ids)), *indices)
        part = order.part(slice(first, max(indices) + 1))
        for position in positions:
            position.order, position.order_index = part, position.order_index - first

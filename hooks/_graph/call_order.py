"""Numbering the calls of a named module that is not recurrent, such as a readout."""

import weakref
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from .._base.private import Node, node_id
from .history import History
from .sequences import CallOrder, CallPosition


class OrderKey(NamedTuple):
    """The circumstances of a call. When they change, a new order begins."""

    training: bool
    passes_completed: int
    outermost_call: int | None
    """The serial of the outermost traced call around it."""


class OrderToken:
    """Held by each call of one order, and so alive while any of them is in a graph."""


class CallOrders:
    """The order that a target's next call would join."""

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
    """Cuts each order down to the calls of the graph that `nodes` make up.

    A call on a whole sequence is a forward pass of its own, which may be for another loss.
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

"""Gives a call that has just returned its position in a sequence, also under a checkpoint."""

from collections.abc import Iterable
from collections.abc import Sequence as Items

from torch import Tensor

from .._base.private import CHECKPOINT_NODE, next_node_id, node_id
from .._graph.call_order import OrderKey, OrderToken
from .._graph.history import History
from .._graph.nodes import Edge, Key
from .._graph.sequences import CallPosition, Sequence
from .._graph.targets import Custom
from .._graph.weight_sources import WeightSource, weights_differ
from .running import CallContext, FirstPassCall
from .tracer import TRACER


def link(
    context: CallContext,
    nodes: tuple[int, int],
    shape: tuple[int, ...] | None,
    inputs: Iterable[Edge | None],
    search: Iterable[Edge | None],
    weight_source: WeightSource | None = None,
) -> tuple[CallPosition | None, OrderToken | None]:
    """Finds the position of the call that made the node ids from `nodes[0]` up to `nodes[1]`.

    If one of `inputs` comes from the target's last call, it continues that. Otherwise the graph is
    searched backwards from `search`. It never continues a call with other weights. A call with no
    `shape` needs no gradient, and gets no position. If it is in a call order, it gets a token too.
    """
    target, first_pass, recomputation = context.target, context.first_pass, context.recomputation
    position, order_token = None, None
    if context.is_repeat:
        position = CallPosition(*nodes, Sequence(), 0)  # no gradient will reach it
    elif recomputation is not None:
        if recomputation.waiting[target]:
            _, position, order_token = recomputation.waiting[target].popleft()
        if position is not None and first_pass is None:
            position = position.recomputed(*nodes)
            recomputation.owners[target].add(position)
    elif shape is not None:
        if first_pass is not None:
            weight_source = None  # weights that are computed here have no graph to trace
        previous = _find_previous(target.history, inputs, search, weight_source)
        position = target.history.add(previous, *nodes, shape)
        position.weight_source = weight_source
        position.sequence.checkpointed |= context.is_checkpointed
        if context.plan.spec.named and isinstance(target, Custom):
            order_token = _add_to_call_order(target, position, shape, previous is not None)
            if context.plan.spec.timed and position.order_index:
                TRACER.called_again.add(target)
                TRACER.has_called_again = True
    if first_pass is not None:
        first_pass.calls[target].append(FirstPassCall(context.plan, position, order_token))
    return (None, None) if shape is None else (position, order_token)


def _find_previous(
    history: History,
    inputs: Iterable[Edge | None],
    search: Iterable[Edge | None],
    weight_source: WeightSource | None,
) -> CallPosition | None:
    """The call that a new one continues, if any."""
    previous = None
    for edge in inputs:
        if edge is not None and history.made_by_last(edge[0]):
            previous = history.last
            break
    if previous is None or previous.weight_source is not weight_source:
        starts = [edge[0] for edge in search if edge is not None]
        previous = previous or history.latest(starts)
        if previous is not None and weights_differ(weight_source, previous.weight_source):
            previous = history.latest_with_same_weights(starts, weight_source)
    return previous


def _add_to_call_order(
    target: Custom, position: CallPosition, shape: tuple[int, ...], has_previous: bool
) -> OrderToken:
    """Numbers a named target's call in the order of calling, in case it is not recurrent."""
    calls, training = TRACER.thread.calls, getattr(target.module, "training", True)
    order_key = OrderKey(training, TRACER.passes.completed, calls[0].serial if calls else None)
    order_token = target.orders.add(position, shape, order_key)
    assert position.order is not None
    position.order.linked |= has_previous
    return order_token


def link_builtin(
    context: CallContext,
    first_node: int,
    steps: int,
    given: tuple[Tensor, Items[Tensor], Items[Tensor | None]],
    final: Items[Tensor],
) -> CallPosition | None:
    """Like `link`, for a kernel that was `given` an input, initial states and weights.

    A call that needs no gradient has 0 `steps`. This also notes the keys of the final states, and
    whether the initial states were those that the previous call returned. It returns None if the
    call has no real graph to hook.
    """
    history, end_node, (x, initial, weights) = context.target.history, next_node_id(), given
    last, keys = history.last, _keys(context, initial)
    weight_source = history.weight_sources.of_weights(weights, TRACER.passes.begun)
    continues_last = (
        last is not None and keys == last.finals and weight_source is last.weight_source
    )
    position: CallPosition | None
    if steps and continues_last and history.is_this_thread() and not context.is_checkpointed:
        position = history.add(last, first_node, end_node, (steps,))  # the usual loop: no search
        position.weight_source = weight_source
    else:
        edges = [context.edge(tensor) for tensor in (*initial, x)]
        shape = (steps,) if steps else None
        position, _ = link(context, (first_node, end_node), shape, edges, edges, weight_source)
        if position is None:
            return None
        previous = position.previous
        if previous is not None and context.recomputation is None and keys != previous.finals:
            position.sequence.direct, history.indirect = False, True
    position.finals = _keys(context, final)
    return position if context.first_pass is None else None


def _keys(context: CallContext, states: Items[Tensor]) -> tuple[Key | None, ...]:
    """The key of each state, also through a reentrant checkpoint. None if it needs no gradient."""
    keys: tuple[Key | None, ...] = ()
    for state in states:
        node = state.grad_fn if context.first_pass is None else None
        if node is not None and type(node) is not CHECKPOINT_NODE:
            keys += ((node_id(node), state.output_nr),)
        else:
            edge = context.edge(state)
            keys += (edge and (node_id(edge[0]), edge[1]),)
    return keys

"""Giving a call its place in a sequence, also under a checkpoint."""

import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterable

from torch import Tensor

from .._base import private as _torch
from .graph import Edge, Key, is_weight, through
from .passes import Graph
from .plans import thread
from .sequences import Place, Sequence
from .tracks import Plan, Track


class _Token:
    """Lives as long as any call of one list in call order."""


turns = 0
"""A backward pass ends every list in call order."""
_called_again: weakref.WeakSet[Track] = weakref.WeakSet()


def now() -> float:
    return _torch.clock() if thread.segment is None else thread.segment.now


def edge_of(tensor: Tensor) -> Edge | None:
    if thread.segment is not None:
        return thread.segment.edge(tensor)
    return through(tensor.grad_fn, tensor.output_nr)


def place(
    track: Track,
    plan: Plan,
    span: tuple[float, float],
    shape: tuple[int, ...] | None,
    inputs: Iterable[Edge | None],
    search: Iterable[Edge | None],
) -> Place | None:
    """Gives a call its place. A call with no `shape` needs no gradient, and gets none.

    If none of its `inputs` comes from the last call, the graph is searched from `search`.
    """
    lo, hi = span
    if thread.repeating:
        return None if shape is None else Place(lo, hi, Sequence(), 0)
    history, segment, recomputation = track.history, thread.segment, thread.recomputation
    found: Place | None = None
    if recomputation is not None:
        waiting = recomputation.waiting[track]
        found = waiting.popleft()[1] if waiting else None
        if found is not None and segment is None:
            found = found.twin(lo, hi)
            recomputation.spans[track].add(found)
    elif shape is not None:
        for edge in inputs:
            if edge is not None and history.follows_last(edge[0]):
                previous = history.last
                break
        else:
            history.check_thread()
            previous = history.latest(edge[0] for edge in search if edge is not None)
        found = history.add(previous, lo, hi, shape)
        if segment is not None or thread.checkpointed:
            found.sequence.checkpointed = True
        if plan.named and track.kind is None:
            _take_turn(track, found, shape, linked=previous is not None)
            if plan.timed and found.turn:
                _called_again.add(track)
    if segment is not None:
        segment.calls.append((track, plan, found))
    return found if shape is not None else None


def _take_turn(track: Track, place: Place, shape: tuple[int, ...], linked: bool) -> None:
    training = getattr(track.module(), "training", True)
    outermost = thread.frames[0].serial if thread.frames else None
    order, token = track.order, None
    if order is not None:
        was_training, was_outermost, was_turns, alive = track.order_context
        token, inside = alive(), outermost is not None and outermost == was_outermost
        if not inside and (training != was_training or turns != was_turns or token is None):
            order = None  # the earlier calls were an evaluation, another step, or are gone
    if order is None:
        order, token = Sequence(), None
    place.token = token or _Token()
    track.order, track.order_context = order, (training, outermost, turns, weakref.ref(place.token))
    place.order, place.turn = order, len(order.shapes)
    order.shapes.append(shape)
    order.ends.append(place.hi)
    order.linked |= linked
    order.checkpointed |= place.sequence.checkpointed


def leave_out_other_passes(graph: Graph) -> None:
    """A call on a whole sequence is a forward pass of its own, which may be for another loss."""
    for track in list(_called_again) if _called_again else ():
        if not track.history.spans.starts:
            continue
        numbers = [_torch.number(node) for node in graph.nodes if not is_weight(node)]
        reached: dict[Sequence, list[Place]] = {}
        for place in set(map(track.history.spans.at, numbers)):
            if place is not None and place.order is not None and not place.order.checkpointed:
                reached.setdefault(place.order, []).append(place)
        for order, places in reached.items():
            # A call made while this graph was being built is an earlier part of the same input.
            first = min(bisect_right(order.ends, min(numbers)), *(place.turn for place in places))
            kept = slice(first, 1 + max(place.turn for place in places))
            shorter = Sequence()
            shorter.shapes, shorter.ends = order.shapes[kept], order.ends[kept]
            shorter.serial, shorter.linked = order.serial, order.linked
            for place in places:
                place.order, place.turn = shorter, place.turn - first


def place_builtin(
    track: Track,
    plan: Plan,
    lo: float,
    steps: int,
    x: Tensor,
    initial: list[Tensor],
    final: Iterable[Tensor],
) -> Place | None:
    """Also notes the final states, and whether the initial ones were the last call's.

    A call that needs no gradient has no `steps`.
    """
    history, plain = track.history, thread.segment is None and not thread.checkpointed
    last, given = history.last, _keys(initial)
    usual = plain and thread.recomputation is None and history.thread == threading.get_ident()
    if usual and steps and last is not None and given == last.finals:
        found: Place | None = history.add(last, lo, _torch.clock(), (steps,))
    else:
        edges = [edge_of(tensor) for tensor in (*initial, x)]
        found = place(track, plan, (lo, now()), (steps,) if steps else None, edges, edges)
        if found and found.previous and found.sequence.direct and thread.recomputation is None:
            found.sequence.direct = given == found.previous.finals
            history.indirect |= not found.sequence.direct
    if found is not None:
        found.finals = _keys(final)
    return found


def _keys(states: Iterable[Tensor]) -> tuple[Key | None, ...]:
    keys: tuple[Key | None, ...] = ()
    segment = thread.segment
    for state in states:
        edge = through(state.grad_fn, state.output_nr) if segment is None else segment.edge(state)
        keys += (edge and (_torch.number(edge[0]), edge[1]),)
    return keys

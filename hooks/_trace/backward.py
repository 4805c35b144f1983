"""What happens around each run of autograd's engine, and around a reentrant checkpoint."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.devices import capturing
from .._base.private import clock, eager, in_backward, transforming
from . import clients, passes, placing, plans, scales
from .graph import STAND_INS, Edge
from .passes import Graph, Pass
from .plans import thread
from .segments import Recomputation, Segment

_SEGMENT = "sidecar.segment"
first_backward: Callable[[], None] | None = None
"""Set under `sidecar run`, where a process becomes a rank at its first backward pass."""


@eager
def run_engine(engine: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if in_backward():
        return _nested(engine, args, kwargs)
    if len(args) < 4 or transforming():
        return engine(*args, **kwargs)
    if first_backward is not None:
        first_backward()
    plans.refresh()
    now = Pass(Graph(_roots(args)), retains=bool(args[2]), creates_graph=bool(args[3]))
    now.capturing, now.accumulates = capturing(), not (args[4:] and args[4])
    passes.begun += 1
    listening = list(clients.OPEN)
    placing.leave_out_other_passes(now.graph)
    for client in listening:
        client.safely(client.parameters.check)
        client.begin(now)
    passes.enter(now, outermost=True)
    try:
        if now.creates_graph and any(client.armed for client in listening):
            # A device's thread would number the new nodes from 0, like those of the forward pass.
            with torch.autograd.set_multithreading_enabled(False):
                result = engine(*args, **kwargs)
        else:
            result = engine(*args, **kwargs)
    except BaseException:
        now.raised = True
        raise
    finally:
        passes.leave(outermost=True)
        _end(now, listening)
    armed = next((client for client in listening if client.armed), None)
    if armed is not None:
        armed.safely(scales.note_pass, now.graph, args[4] if args[4:] else (), result)
    for client in listening:
        client.verify(now)
    return result


def _roots(args: Any) -> list[tuple[Edge, Tensor | None]]:
    edges = [
        (root.grad_fn, root.output_nr) if isinstance(root, Tensor) else (root.node, root.output_nr)
        for root in args[0]
    ]
    return [pair for pair in zip(edges, args[1], strict=False) if pair[0][0] is not None]


def _end(now: Pass, listening: list[clients.Client]) -> None:
    for handle in now.handles:
        handle.remove()
    now.handles.clear()
    if not now.creates_graph:
        placing.turns += 1
    for client in listening:
        client.safely(client.end, now)
    now.state.clear()  # it refers to the pass, and such a cycle would keep the graph alive
    for call in now.arrivals:
        if now.creates_graph:
            call.differentiated += ((now.start, clock()),)
        if not now.retains:
            call.release()
            sequence = call.place.sequence
            sequence.ended |= call.place.index + 1 == len(sequence.shapes)
    for track in {call.track for call in now.arrivals}:
        track.history.tidy()


def _nested(engine: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A checkpoint's own pass is part of the step. Any other, such as a DEQ's, is not."""
    now, recomputation = passes.current(), thread.recomputation
    ours = (
        recomputation is not None and kwargs.get("accumulate_grad") and not torch.is_grad_enabled()
    )
    if now is None or recomputation is None or not ours:
        with passes.aside():
            return engine(*args, **kwargs)
    thread.recomputation, nesting = None, now.nesting
    now.nesting += (recomputation.number,)
    try:
        graph = Graph(_roots(args), recomputation)
        for client in list(clients.OPEN):
            client.extend(now, graph)
        return engine(*args, **kwargs)
    finally:
        thread.recomputation, now.nesting = recomputation, nesting


def checkpoint_forward(forward: Callable[..., Any], node: Any, args: Any) -> Any:
    wanted = any(client.armed for client in clients.OPEN) or first_backward is not None
    if thread.segment is not None:
        with thread.segment.nested():
            return forward(node, *args)
    if not (wanted or thread.recomputation) or not any(
        source is not None for source, _ in node.next_functions
    ):
        return forward(node, *args)
    segment = thread.segment = node.metadata[_SEGMENT] = Segment(node)
    try:
        with segment, segment.counting_no_grad():
            outputs = forward(node, *args)
        parts = outputs if isinstance(outputs, tuple) else (outputs,)
        node.metadata[STAND_INS] = [
            segment.edge(part) if isinstance(part, Tensor) else None for part in parts
        ]
        return outputs
    finally:
        thread.segment = None
        segment.close()


def checkpoint_backward(backward: Callable[..., Any], node: Any, grads: Any) -> Any:
    around = thread.recomputation
    thread.recomputation = Recomputation(node.metadata.get(_SEGMENT), node)
    try:
        return backward(node, *grads)
    finally:
        thread.recomputation = around


@eager
def note_update(optimizer: Any) -> None:
    for client in list(clients.OPEN):
        client.safely(client.optimizer_stepped, optimizer)

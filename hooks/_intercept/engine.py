"""Wraps autograd's engine, to tell the listeners when each backward pass begins and ends."""

import operator
from typing import Any

import torch

from sidecar.terms.guards import own_errors

from .._base.devices import capturing, uses_cuda
from .._base.private import (
    count_dispatch_modes,
    eager,
    graph_task_id,
    hidden_from_modes,
    next_node_id,
    set_grad_enabled,
    transforming,
)
from .._graph.backward import NO_GRAPH, BackwardPass, Graph
from .._graph.call_order import leave_out_other_passes
from .._graph.protocols import Listener, PassListener, guarded
from .loops.finder import LOOP_FINDER
from .patches import Function
from .tracer import TRACER

_pass_listeners: dict[BackwardPass, list[tuple[Listener, PassListener]]] = {}
"""For each running pass: what each listener's `on_backward` returned."""


def wrap_engine(engine: Function) -> Function:
    """Returns the replacement for the function that both `backward` and `grad` call."""

    @eager
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        """Runs the engine between the listeners' `on_backward` and `finish`."""
        if graph_task_id() != -1:
            return _run_nested(engine, args, kwargs)
        passes = TRACER.passes
        outer = passes.thread.stack
        if len(args) < 4 or outer[-1:] == (None,) or transforming():  # None stands for a pause
            return engine(*args, **kwargs)
        backward = BackwardPass(args, uses_cuda() and capturing())
        had_gradients = torch.is_grad_enabled()
        run = hidden_from_modes if count_dispatch_modes() else operator.call
        _pass_listeners[backward] = []
        try:
            run(_begin, backward)
            passes.thread.stack = (*outer, backward)
            passes.running.append(backward)
            if backward.creates_graph and TRACER.active_listeners():
                return _run_on_this_thread(engine, backward, args, kwargs)
            result = engine(*args, **kwargs)
            if TRACER.scales.has_seen_scale:
                _note_scale(backward, result)
            return result
        except BaseException:
            backward.raised = True
            raise
        finally:
            try:
                run(_end, backward, outer)
            finally:
                # A signal handler may have raised while we entered or left a `with` block.
                passes.thread.stack = outer
                set_grad_enabled(had_gradients)
                _pass_listeners.pop(backward, None)  # if `_end` was cut short, this frees the graph

    return run_backward


def _begin(backward: BackwardPass) -> None:
    """Prepares for a pass, and calls each listener's `on_backward`."""
    LOOP_FINDER.before_pass(backward)
    if TRACER.discoverer is not None:  # it may attach listeners
        guarded(TRACER.discoverer, TRACER.discoverer.on_backward, backward)
    if TRACER.outdated:
        TRACER.refresh()
    TRACER.passes.begun += 1
    TRACER.passes.arrived.clear()
    for target in list(TRACER.called_again) if TRACER.has_called_again else ():
        if target.history.owners.calls:
            leave_out_other_passes(target.history, backward.graph.nodes)
    if TRACER.create_graph_passes.passes:
        backward.second_order = TRACER.create_graph_passes.entered_by(backward.graph)
    for listener in [*TRACER.listeners]:
        try:
            if listener.follows_passes and (part := listener.on_backward(backward)) is not None:
                _pass_listeners[backward].append((listener, part))
        except own_errors() as error:
            listener.on_error(error)


def _run_on_this_thread(engine: Function, backward: BackwardPass, args: Any, kwargs: Any) -> Any:
    """Runs a `create_graph` pass here, as a device's thread would number new nodes from 0."""
    first_node = next_node_id()
    try:
        with torch.autograd.set_multithreading_enabled(False):
            result = engine(*args, **kwargs)
    finally:
        TRACER.create_graph_passes.add(range(first_node, next_node_id()), backward.reached)
    _note_scale(backward, result)
    return result


def _note_scale(backward: BackwardPass, result: Any) -> None:
    for listener in TRACER.active_listeners()[:1]:
        guarded(listener, TRACER.scales.note_pass, backward.graph, backward.inputs, result)


def _end(backward: BackwardPass, outer: Any) -> None:
    """Cleans up after a pass. Each listener's `finish` is called, even if another raises."""
    passes, errors = TRACER.passes, []
    if backward in passes.running:
        passes.running.remove(backward)
    passes.thread.stack = outer
    passes.completed += not backward.creates_graph
    backward.logged = passes.arrived.copy()
    backward.why_log_is_incomplete = passes.why_log_is_incomplete
    passes.arrived.clear()
    passes.why_log_is_incomplete, passes.kept_bytes = None, 0
    if backward.handles:
        backward.remove_hooks()
    if backward.chunk:
        backward.end_stream()
    for listener, part in _pass_listeners.pop(backward):
        try:
            try:
                part.finish()
            except own_errors() as error:
                listener.on_error(error)
        except BaseException as error:
            errors.append(error)
    if backward.reached or backward.retains_graph:
        _end_sequences(backward)
    # A pass may be held for a few steps, and must not keep the user's graph alive.
    backward.graph, backward.outputs, backward.inputs, backward.consumers = NO_GRAPH, (), (), []
    backward.release()
    LOOP_FINDER.after_pass()
    if errors:
        raise errors.pop()


def _end_sequences(backward: BackwardPass) -> None:
    if backward.retains_graph:  # a later call may continue a sequence, which a log would miss
        TRACER.stop_logging()
    else:
        for call in backward.reached:
            if call.position.index + 1 == len(call.position.sequence.shapes):
                call.position.sequence.ended = True
    for target in {call.target for call in backward.reached}:
        target.history.drop_ended()


def _run_nested(engine: Function, args: Any, kwargs: Any) -> Any:
    """Runs a backward call that was made inside another.

    A reentrant checkpoint's is part of the step. Any other, such as a deep equilibrium model's
    solver, is neither recorded nor steered.
    """
    thread = TRACER.thread
    backward, recomputation = TRACER.passes.current(), thread.recomputation
    if backward is None:
        return engine(*args, **kwargs)
    if recomputation is None or not kwargs.get("accumulate_grad") or torch.is_grad_enabled():
        with backward.nested_pass():
            return engine(*args, **kwargs)
    outer = backward.checkpoints
    thread.recomputation, backward.checkpoints = None, (*outer, recomputation.checkpoint)
    try:
        roots = BackwardPass(args, False).graph.roots
        graph = Graph(roots, recomputation.checkpoint, recomputation.owners)
        for listener, part in _pass_listeners.get(backward, ()):
            hidden_from_modes(guarded, listener, part.extend, graph)
        return engine(*args, **kwargs)
    finally:
        thread.recomputation, backward.checkpoints = recomputation, outer

"""Wraps autograd's engine, to tell the listeners when each backward pass begins and ends."""

import operator
from typing import Any

import torch

from sidecar.terms.guards import own_errors

from .._base.devices import capturing, uses_cuda
from .._base.private import (
    count_dispatch_modes,
    eager,
    eager_shell,
    graph_task_id,
    hidden_from_modes,
    next_node_id,
    set_grad_enabled,
    transforming,
)
from .._graph.backward import NO_GRAPH, BackwardPass, Graph
from .._graph.call_order import leave_out_other_passes
from .._graph.protocols import Listener, PassListener, guarded
from .patches import Function
from .tracer import Tracer

_Parts = list[tuple[Listener, PassListener]]


def wrap_engine(tracer: Tracer, engine: Function) -> Function:
    """Returns the replacement for the function that both `backward` and `grad` call."""
    runner = _Engine(tracer, engine)

    @eager_shell
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        return runner.run(args, kwargs)

    return run_backward


class _Engine:
    """Runs the engine between the listeners' `on_backward` and `finish`."""

    def __init__(self, tracer: Tracer, engine: Function) -> None:
        self._tracer, self._engine = tracer, engine
        self._parts: dict[BackwardPass, _Parts] = {}

    @eager
    def run(self, args: Any, kwargs: Any) -> Any:
        tracer = self._tracer
        passes = tracer.passes
        if graph_task_id() != -1:
            return self._run_nested(args, kwargs)
        outer = passes.thread.stack
        if len(args) < 4 or outer[-1:] == (None,) or transforming():  # None stands for a pause
            return self._engine(*args, **kwargs)
        backward = BackwardPass(args, uses_cuda() and capturing())
        had_gradients = torch.is_grad_enabled()
        run = hidden_from_modes if count_dispatch_modes() else operator.call
        parts = self._parts[backward] = []
        try:
            run(self._begin, backward, parts)
            first_node = next_node_id()
            passes.thread.stack = (*outer, backward)
            passes.running.append(backward)
            if backward.creates_graph and tracer.active_listeners():
                return self._run_on_this_thread(backward, first_node, args, kwargs)
            result = self._engine(*args, **kwargs)
            if tracer.scales.has_seen_scale:
                self._note_scale(backward, result)
            return result
        except BaseException:
            backward.raised = True
            raise
        finally:
            try:
                run(self._end, backward, outer)
            finally:
                # A signal handler may have raised while we entered or left a `with` block.
                passes.thread.stack = outer
                set_grad_enabled(had_gradients)

    def _begin(self, backward: BackwardPass, parts: _Parts) -> None:
        """Prepares for a pass, and calls each listener's `on_backward`."""
        tracer = self._tracer
        tracer.loops.before_pass(backward)
        if tracer.discoverer is not None:  # it may attach listeners
            guarded(tracer.discoverer, tracer.discoverer.on_backward, backward)
        if tracer.outdated:
            tracer.refresh()
        tracer.passes.begun += 1
        tracer.passes.arrived.clear()
        for target in list(tracer.called_again) if tracer.has_called_again else ():
            if target.history.owners.calls:
                leave_out_other_passes(target.history, backward.graph.nodes)
        if tracer.create_graph_passes.passes:
            backward.second_order = tracer.create_graph_passes.entered_by(backward.graph)
        for listener in [*tracer.listeners]:
            try:
                if listener.follows_passes and (part := listener.on_backward(backward)) is not None:
                    parts.append((listener, part))
            except own_errors() as error:
                listener.on_error(error)

    def _run_on_this_thread(
        self, backward: BackwardPass, first_node: int, args: Any, kwargs: Any
    ) -> Any:
        """Runs a `create_graph` pass here, as a device's thread would number new nodes from 0."""
        try:
            with torch.autograd.set_multithreading_enabled(False):
                result = self._engine(*args, **kwargs)
        finally:
            self._tracer.create_graph_passes.add(
                range(first_node, next_node_id()), backward.reached
            )
        self._note_scale(backward, result)
        return result

    def _note_scale(self, backward: BackwardPass, result: Any) -> None:
        tracer = self._tracer
        for listener in tracer.active_listeners()[:1]:
            guarded(listener, tracer.scales.note_pass, backward.graph, backward.inputs, result)

    def _end(self, backward: BackwardPass, outer: Any) -> None:
        """Cleans up after a pass. Each listener's `finish` is called, even if another raises."""
        passes, errors = self._tracer.passes, []
        if backward in passes.running:
            passes.running.remove(backward)
        passes.thread.stack = outer
        passes.completed += not backward.creates_graph
        backward.logged, backward.why_log_is_incomplete = (
            passes.arrived.copy(),
            passes.why_log_is_incomplete,
        )
        passes.arrived.clear()
        passes.why_log_is_incomplete, passes.kept_bytes = None, 0
        if backward.handles:
            backward.remove_hooks()
        if backward.chunk:
            backward.end_stream()
        for listener, part in self._parts.pop(backward):
            try:
                try:
                    part.finish()
                except own_errors() as error:
                    listener.on_error(error)
            except BaseException as error:
                errors.append(error)
        if backward.reached or backward.retains_graph:
            self._end_sequences(backward)
        # A pass may be held for a few steps, and must not keep the user's graph alive.
        backward.graph, backward.outputs, backward.inputs, backward.consumers = NO_GRAPH, (), (), []
        backward.release()
        self._tracer.loops.after_pass()
        if errors:
            raise errors.pop()

    def _end_sequences(self, backward: BackwardPass) -> None:
        if backward.retains_graph:  # a later call may continue a sequence, which a log would miss
            self._tracer.stop_logging()
        else:
            for call in backward.reached:
                if call.position.index + 1 == len(call.position.sequence.shapes):
                    call.position.sequence.ended = True
        for target in {call.target for call in backward.reached}:
            target.history.drop_ended()

    def _run_nested(self, args: Any, kwargs: Any) -> Any:
        """Runs a backward call that was made inside another.

        A reentrant checkpoint's is part of the step. Any other, such as a deep equilibrium model's
        solver, is neither recorded nor steered.
        """
        thread = self._tracer.thread
        backward, recomputation = self._tracer.passes.current(), thread.recomputation
        if backward is None:
            return self._engine(*args, **kwargs)
        if recomputation is None or not kwargs.get("accumulate_grad") or torch.is_grad_enabled():
            with backward.nested_pass():
                return self._engine(*args, **kwargs)
        outer = backward.checkpoints
        thread.recomputation, backward.checkpoints = None, (*outer, recomputation.checkpoint)
        try:
            graph = Graph(
                BackwardPass(args, False).graph.roots,
                recomputation.checkpoint,
                recomputation.owners,
            )
            for listener, part in self._parts.get(backward, ()):
                hidden_from_modes(guarded, listener, part.extend, graph)
            return self._engine(*args, **kwargs)
        finally:
            thread.recomputation, backward.checkpoints = recomputation, outer

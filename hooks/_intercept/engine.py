"""What happens around each run of autograd's engine."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .._base.devices import capturing
from .._base.private import (
    eager,
    eager_shell,
    hidden_from_modes,
    in_backward,
    next_node_id,
    transforming,
)
from .._graph.backward import BackwardPass, BackwardRequest, Graph
from .._graph.call_order import leave_out_other_passes
from .._graph.nodes import Edge
from .._graph.protocols import Listener, PassListener, guarded
from .patches import Function
from .tracer import Tracer


def wrap_engine(tracer: Tracer, engine: Function) -> Function:
    """What stands in the place of the function that both `backward` and `grad` call."""
    runner = _Engine(tracer, engine)

    @eager_shell
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        return runner.run(args, kwargs)

    return run_backward


class _Engine:
    """Runs the engine between the listeners' `on_backward` and `finish`."""

    def __init__(self, tracer: Tracer, engine: Function) -> None:
        self._tracer, self._engine = tracer, engine
        self._parts: dict[BackwardPass, list[tuple[Listener, PassListener]]] = {}

    @eager
    def run(self, args: Any, kwargs: Any) -> Any:
        if in_backward():
            return self._run_nested(args, kwargs)
        tracer = self._tracer
        if len(args) < 4 or transforming() or tracer.passes.is_paused():
            return self._engine(*args, **kwargs)
        had_gradients = torch.is_grad_enabled()
        try:
            return self._run_with_listeners(args, kwargs)
        except BaseException:
            # A signal handler may have raised while we were entering or leaving a `with` block.
            torch.set_grad_enabled(had_gradients)
            tracer.passes.forget_this_thread()
            raise

    def _run_with_listeners(self, args: Any, kwargs: Any) -> Any:
        tracer = self._tracer
        inputs = tuple(args[4]) if len(args) > 4 and args[4] else ()
        request = BackwardRequest(tuple(args[0]), bool(args[2]), bool(args[3]), inputs)
        backward = BackwardPass(Graph(_roots(args)), request, capturing())
        with ExitStack() as afterwards:
            afterwards.callback(tracer.loops.after_pass)
            afterwards.callback(self._end, backward)
            hidden_from_modes(tracer.loops.before_pass, backward)
            parts = self._parts[backward] = hidden_from_modes(self._begin, backward)
            for listener, part in reversed(parts):  # each is finished, even if another raises
                afterwards.callback(hidden_from_modes, guarded, listener, part.finish)
            result = self._run_outermost(backward, args, kwargs)
            for listener in tracer.active_listeners()[:1]:
                guarded(listener, tracer.scales.note_pass, backward.graph, inputs, result)
        return result

    def _begin(self, backward: BackwardPass) -> list[tuple[Listener, PassListener]]:
        tracer = self._tracer
        if tracer.discoverer is not None:  # it may attach listeners
            guarded(tracer.discoverer, tracer.discoverer.on_backward, backward)
        tracer.refresh()
        tracer.passes.begun += 1
        for target in list(tracer.called_again):
            if target.history.owners.starts:
                leave_out_other_passes(target.history, backward.graph.nodes)
        backward.second_order = tracer.differentiated.entered_by(backward.graph)
        parts = [(each, guarded(each, each.on_backward, backward)) for each in [*tracer.listeners]]
        return [(listener, part) for listener, part in parts if part is not None]

    def _run_outermost(self, backward: BackwardPass, args: Any, kwargs: Any) -> Any:
        tracer, first_node = self._tracer, next_node_id()
        try:
            with tracer.passes.running(backward):
                if not (backward.creates_graph and tracer.active_listeners()):
                    return self._engine(*args, **kwargs)
                # A device's thread would number the new nodes from 0, like the forward pass's.
                with torch.autograd.set_multithreading_enabled(False):
                    return self._engine(*args, **kwargs)
        except BaseException:
            backward.raised = True
            raise
        finally:
            backward.remove_hooks()
            backward.end_stream()
            if backward.creates_graph:
                tracer.differentiated.add(range(first_node, next_node_id()), backward.reached)
            else:
                tracer.passes.completed += 1

    def _end(self, backward: BackwardPass) -> None:
        self._parts.pop(backward, None)
        backward.remove_hooks()
        backward.drop_graph()
        if not backward.retains_graph:
            for call in backward.reached:
                position = call.position
                if position.index + 1 == len(position.sequence.shapes):
                    position.sequence.ended = True
        for target in {call.target for call in backward.reached}:
            target.history.drop_ended()
        self._tracer.passes.kept_bytes = 0
        backward.let_go()

    def _run_nested(self, args: Any, kwargs: Any) -> Any:
        """A reentrant checkpoint's own pass is part of the step. Any other, a DEQ's say, is not."""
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
            graph = Graph(_roots(args), recomputation.checkpoint, recomputation.owners)
            for listener, part in self._parts.get(backward, ()):
                hidden_from_modes(guarded, listener, part.extend, graph)
            return self._engine(*args, **kwargs)
        finally:
            thread.recomputation, backward.checkpoints = recomputation, outer


def _roots(args: Any) -> list[tuple[Edge, Tensor | None]]:
    """Each node that the engine starts from, with its gradient."""
    roots: list[tuple[Edge, Tensor | None]] = []
    for root, grad in zip(args[0], args[1], strict=False):
        node = root.grad_fn if isinstance(root, Tensor) else root.node
        if node is not None:
            roots.append(((node, root.output_nr), grad))
    return roots

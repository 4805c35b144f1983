"""A short way through the tracer, for the usual loop over one of torch's cells.

Between two of torch's kernels the processor's caches are cold, so each function of ours costs about
a microsecond. What was decided for one call is therefore reused while nothing that it depends on
changes. Any call that is not the usual one goes the way that all others do.
"""

from typing import Any

import torch

from sidecar.terms.guards import own_errors

from .._base.devices import capturing
from .._base.private import children, next_node_id, node_id, own_parameters
from .._base.private_kernels import is_ordinary
from .._graph.builtin_call import CELL_C, CELL_H, CellCall
from .._graph.node_hooks import hook_edge
from .._graph.saved import InPlace, SavedTensors
from .._graph.sequences import CallPosition
from .._graph.targets import Cell
from . import cells
from .patches import Function
from .registry import Entry
from .running import CallContext, RunningCall, ThreadState
from .tracer import Tracer

_ONE_STEP = (1,)
_SEVERAL = (tuple, list)


def usual_call_of(tracer: Tracer, entry: Entry, call: RunningCall) -> RunningCall | None:
    """One `RunningCall` for all of a cell's later calls, if they can be taken to be like this."""
    target, context = entry.target, call.context
    if not (isinstance(target, Cell) and target.has_torch_forward):
        return None
    if context is None or context is not entry.context or context.plan.rewriter is not None:
        return None
    needs = context.plan.needs
    if not (context.plan.is_for_states and needs.statistics) or needs.copies:
        return None
    if tracer.loops.is_wanted:  # a loop under trial must be told of each call
        return None
    weight = own_parameters(target.module).get("weight_ih")
    if weight is None or not weight.requires_grad or children(target.module):
        return None
    if target.habit.in_place is not InPlace.NEVER:
        return None
    loop = CellLoop(tracer, context)
    return RunningCall(target, call.function, call.serial, (), {}, context, None, (), loop=loop)


class CellLoop:
    """The calls of one cell that one module makes on one thread, between two backward passes."""

    def __init__(self, tracer: Tracer, context: CallContext) -> None:
        self._tracer, self._passes, self._context = tracer, tracer.passes, context
        self._epoch, self._calls = tracer.passes.begun, tracer.thread.calls
        self._caller = self._calls[-1].target if self._calls else None
        self._weights = [*map(id, own_parameters(context.target.module).values())]
        self._last: CallPosition | None = None
        self._saved = SavedTensors(context.target.habit, always_copy=False)
        """Guards the states and gradients of all the calls."""

    def goes_on(self, entry: Entry, module: Any, thread: ThreadState) -> bool:
        """Whether the call that is about to be made needs no new decision."""
        calls, weights = thread.calls, own_parameters(module)
        return (
            entry.plan is self._context.plan
            and self._passes.begun == self._epoch
            and calls is self._calls
            and (calls[-1].target if calls else None) is self._caller
            and thread.first_pass is None
            and not self._tracer.loops.is_wanted
            and [*map(id, weights.values())] == self._weights
            and weights["weight_ih"].requires_grad
            and torch.is_grad_enabled()
            and is_ordinary()
            and not capturing()
        )

    def run(self, kernel: Function, args: Any) -> Any:
        """Runs and traces the kernel."""
        context, last = self._context, self._last
        history = context.target.history
        if last is None or last is not history.last or _keys(args[1]) != last.finals:
            result = cells.run(self._tracer, context, None, kernel, args)
            self._last = history.last
            return result
        first_node = next_node_id()
        result = kernel(*args)
        try:
            self._trace(last, first_node, args, result)
        except own_errors() as error:
            context.plan.fail(error)
        self._last = history.last
        return result

    def _trace(self, last: CallPosition, first_node: int, args: Any, result: Any) -> None:
        """`cells.trace`, for a call that took the state of the `last` one as it was returned."""
        context, passes = self._context, self._passes
        target, plan = context.target, context.plan
        h, c = result if type(result) is tuple else (result, None)
        h_node, c_node = h.grad_fn, None if c is None else c.grad_fn
        if h_node is c_node:  # as on CUDA, where c needs the replay
            cells.trace(self._tracer, context, None, first_node, args, result)
            return
        position = target.history.add(last, first_node, next_node_id(), _ONE_STEP)
        position.origin = last.origin
        call = CellCall(target, position, plan.needs, plan.recorders, None, self._saved)
        keep = self._saved.keep
        hook_edge(passes, call, CELL_H, h_node, h.output_nr)
        if c is None:
            position.finals, call.values = ((node_id(h_node), h.output_nr),), (keep(h),)
            return
        hook_edge(passes, call, CELL_C, c_node, c.output_nr)
        position.finals = (node_id(h_node), h.output_nr), (node_id(c_node), c.output_nr)
        call.values, call.c_is_total = (keep(h), keep(c)), True


def _keys(state: Any) -> tuple[tuple[int, int], ...]:
    """The keys of the tensors of a state, as far as they are in a graph."""
    keys: tuple[tuple[int, int], ...] = ()
    for tensor in state if isinstance(state, _SEVERAL) else (state,):
        if (node := tensor.grad_fn) is not None:
            keys += ((node_id(node), tensor.output_nr),)
    return keys

"""Wraps a module's `forward`, to run our hooks before and after each call."""

import operator
import sys
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from sidecar.terms.guards import own_errors

from .._base.private import (
    checkpoint_frame,
    count_dispatch_modes,
    eager,
    eager_shell,
    hidden_from_modes,
    in_backward,
    is_compiling,
    transforming,
)
from .._graph.targets import Builtin, CustomModule
from .contexts import context_for, plan_for
from .custom import CustomForward, is_part_of_cell, ordered_arguments
from .forward_proxy import proxy_of
from .loops.finder import LOOP_FINDER
from .patches import Function
from .plans import Hooks, Plan
from .running import CallContext, RunningCall
from .tracer import TRACER

# Each nested call adds two frames of ours, which must not use up the user's recursion limit. So the
# limit is raised every few levels, the first time also by what our hooks need.
_FRAMES_PER_CALL, _LEVELS, _FRAMES_OF_HOOKS = 2, 8, 100


def wrap_forward(original: Function) -> Function:
    """The function that replaces a class's `forward`."""
    return proxy_of(original, ForwardHandler(original))


def wrap_scripted_call(original: Function) -> Function:
    """Wraps the call of a scripted module, which has no Python `forward` to replace."""
    handler = ForwardHandler(original, is_scripted=True)

    @eager_shell
    def call_scripted(*args: Any, **kwargs: Any) -> Any:
        return (original if is_dynamo_compiling() else handler.call)(*args, **kwargs)

    return call_scripted


def start_hooks(plan: Plan, call: RunningCall) -> None:
    """Runs the hooks that come before a call, and notes those that are to come after it."""
    if LOOP_FINDER.is_wanted and (after := LOOP_FINDER.note_call(call)) is not None:
        call.after += ((None, after),)
    if plan.hooks and torch.is_grad_enabled() and not transforming():
        _run_before(plan.hooks, call)


def _run_before(hooks: Hooks, call: RunningCall) -> None:
    for listener, before in hooks:
        try:
            if (after := before(call)) is not None:
                call.after += ((listener, after),)
        except own_errors() as error:
            listener.on_error(error)


@eager
def finish_hooks(call: RunningCall, output: Any) -> Any:
    """Runs the hooks that come after a call, latest first. Returns what the caller gets."""
    for listener, after in reversed(call.after):
        try:
            if (new := after(call, output)) is not None:
                output = new
        except own_errors() as error:
            if listener is None:
                raise
            listener.on_error(error)
    return output


class ForwardHandler:
    """Calls one class's `forward` between our hooks."""

    def __init__(self, function: Function, is_scripted: bool = False) -> None:
        self._function, self._is_scripted = function, is_scripted
        self.routes, self.is_compiling = TRACER.registry.routes, is_compiling

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickles as None. cloudpickle stores a script's classes with our proxy in them."""
        return operator.getitem, ((None,), 0)

    @eager_shell
    def call(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the arguments of `forward`, and returns its result."""
        thread = TRACER.thread
        calls, depth, headroom = thread.calls, thread.depth, 0
        count, call = len(calls), None
        try:
            thread.depth = depth + 1
            if depth and not depth % _LEVELS:
                headroom = _FRAMES_PER_CALL * _LEVELS + _FRAMES_OF_HOOKS * (depth == _LEVELS)
                sys.setrecursionlimit(sys.getrecursionlimit() + headroom)
            run = hidden_from_modes if count_dispatch_modes() else operator.call
            call = run(self._begin, module, args, kwargs)
            if call is None:
                return self._function(module, *args, **kwargs)
            output = (call.log or self._function)(module, *call.args, **call.kwargs)
            return run(finish_hooks, call, output) if call.after else output
        finally:  # a signal handler may have raised at any point above
            thread.depth = depth
            del calls[count:]
            if headroom:
                sys.setrecursionlimit(sys.getrecursionlimit() - headroom)
            if call is not None and call.on_exit:
                clean_up(call)

    @eager
    def _begin(self, module: Any, args: Any, kwargs: Any) -> RunningCall | None:
        """Runs the hooks before a call. Returns None if nobody needs to know of it."""
        entry = TRACER.find(module)
        if entry is None:
            return None
        target, thread = entry.target, TRACER.thread
        calls = thread.calls
        if calls and calls[-1].target is target and calls[-1].function is not self._function:
            return None  # `super().forward()`
        call = RunningCall(target, args, kwargs, self._function, next(thread.serials))
        plan = entry.plan or plan_for(entry)
        if plan.hooks or LOOP_FINDER.is_wanted:
            start_hooks(plan, call)
        if self._is_scripted:  # it is never a site itself
            makes_graph = torch.is_grad_enabled() and not (in_backward() or transforming())
        else:
            context = call.context = context_for(entry)
            # Of a checkpoint's two calls, only one makes the graph that backward goes through.
            makes_graph = bool(context and context.first_pass is None and not context.is_repeat)
            call.log = entry.log if context is None else None
        if call.context is not None:
            plan = call.context.plan
            try:
                self._trace(call, call.context)
            except own_errors() as error:
                plan.fail(error)
                call.context = None
        if makes_graph and plan.inner_hooks:
            call.in_checkpoint = checkpoint_frame()[0] is not None
            _run_before(plan.inner_hooks, call)
        if not (call.context or call.after or call.on_exit or isinstance(target, Builtin)):
            return None  # a built-in's call is noted anyway, so that its kernel knows the module
        calls.append(call)
        return call

    def _trace(self, call: RunningCall, context: CallContext) -> None:
        """Adds the hooks that apply rules, and that link a custom module's call to its sequence."""
        target, calls = call.target, TRACER.thread.calls
        call.is_cell_part = not isinstance(target, Builtin) and is_part_of_cell(context, calls)
        if call.is_cell_part:
            return
        if (rewrite := context.begin_rewrite()) is not None:
            call.rewrite = rewrite
            call.on_exit += (rewrite.close,)
            rewrite.note_arguments(ordered_arguments(call.function, call.args, call.kwargs))
        if not (isinstance(target, Builtin) and target.has_torch_forward):
            call.after += ((None, CustomForward(context, call).finish),)
        if rewrite is not None:
            call.after += ((None, lambda _, output: rewrite.note_output(output)),)
        if isinstance(target, CustomModule) and not target.history.owners.recursive:
            for outer in calls:
                if outer.target is target:
                    target.note_recursion()


@eager
def clean_up(call: RunningCall) -> None:
    """Runs what the hooks asked to have run when the call ends."""
    for function in reversed(call.on_exit):
        function()

"""What happens around each call of a module's `forward`."""

import operator
import sys
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from sidecar.terms.guards import own_errors

from .._base.private import (
    checkpoint_frame,
    eager,
    eager_shell,
    hidden_from_modes,
    in_backward,
    transforming,
)
from .._graph.protocols import guarded
from .._graph.targets import Builtin, CustomModule
from .contexts import context_for, plan_for
from .custom import CustomForward, is_part_of_cell, ordered_arguments
from .forward_proxy import proxy_of
from .patches import Function
from .plans import Hooks
from .registry import Entry
from .running import CallContext, RunningCall
from .tracer import Tracer

# Each nested call has two frames of ours, which must not count against the recursion limit. So
# every few levels the limit is raised by as much, and at first also by what our hooks need.
_FRAMES_PER_CALL, _LEVELS, _FRAMES_OF_HOOKS = 2, 8, 100


def wrap_forward(tracer: Tracer, original: Function) -> Function:
    """The function that replaces a class's `forward`."""
    return proxy_of(original, _ForwardHandler(tracer, original))


def wrap_scripted_call(tracer: Tracer, original: Function) -> Function:
    """A scripted module has no `forward` that could be replaced, but its call can be."""
    handler = _ScriptedHandler(tracer, original)

    @eager_shell
    def call_scripted(*args: Any, **kwargs: Any) -> Any:
        return (original if is_dynamo_compiling() else handler.call)(*args, **kwargs)

    return call_scripted


def start_hooks(tracer: Tracer, entry: Entry, call: RunningCall) -> None:
    """Runs the hooks that come before a call, and notes those that are to come after it."""
    if tracer.loops.is_wanted and (after := tracer.loops.note_call(call)) is not None:
        call.after += ((None, after),)
    plan = entry.plan
    if plan is not None and plan.hooks and torch.is_grad_enabled() and not transforming():
        _run_before(plan.hooks, call)


def _run_before(hooks: Hooks, call: RunningCall) -> None:
    for listener, before in hooks:
        if (after := guarded(listener, before, call)) is not None:
            call.after += ((listener, after),)


def finish_hooks(call: RunningCall, output: Any) -> Any:
    """Runs the hooks that come after a call, latest first. Returns what the caller gets."""
    for listener, after in reversed(call.after):
        new = after(call, output) if listener is None else guarded(listener, after, call, output)
        if new is not None:
            output = new
    return output


class _ForwardHandler:
    """Calls one class's `forward` between our hooks."""

    def __init__(self, tracer: Tracer, function: Function) -> None:
        self._tracer, self._function = tracer, function

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle stores a script's classes whole, with our proxy. This loads as None."""
        return operator.getitem, ((None,), 0)

    @eager_shell
    def call(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the arguments of `forward`, and returns its result."""
        thread = self._tracer.thread
        calls, depth, headroom = thread.calls, thread.depth, 0
        count, call = len(calls), None
        try:
            thread.depth = depth + 1
            if depth and not depth % _LEVELS:
                headroom = _FRAMES_PER_CALL * _LEVELS + _FRAMES_OF_HOOKS * (depth == _LEVELS)
                sys.setrecursionlimit(sys.getrecursionlimit() + headroom)
            call = hidden_from_modes(self._begin, module, args, kwargs)
            if call is None:
                return self._function(module, *args, **kwargs)
            output = self._function(module, *call.args, **call.kwargs)
            return hidden_from_modes(finish_hooks, call, output) if call.after else output
        finally:  # a signal handler may have raised at any point above
            thread.depth = depth
            del calls[count:]
            if headroom:
                sys.setrecursionlimit(sys.getrecursionlimit() - headroom)
            if call is not None and call.on_exit:
                clean_up(call)

    def _begin(self, module: Any, args: Any, kwargs: Any) -> RunningCall | None:
        """Runs the hooks before a call. Returns None if nobody needs to know of it."""
        tracer = self._tracer
        entry = tracer.find(module)
        if entry is None:
            return None
        target, thread = entry.target, tracer.thread
        calls = thread.calls
        if calls and calls[-1].target is target and calls[-1].function is not self._function:
            return None  # `super().forward()`
        call = RunningCall(target, args, kwargs, self._function, next(thread.serials))
        call.context, inner_hooks = self._decide(entry)
        start_hooks(tracer, entry, call)
        if call.context is not None:
            try:
                self._trace(call, call.context)
            except own_errors() as error:
                call.context.plan.fail(error)
                call.context = None
        if inner_hooks:
            call.in_checkpoint = checkpoint_frame()[0] is not None
            _run_before(inner_hooks, call)
        if not (call.context or call.after or call.on_exit or isinstance(target, Builtin)):
            return None  # a built-in's call is noted anyway, so that its kernel knows the module
        calls.append(call)
        return call

    def _decide(self, entry: Entry) -> tuple[CallContext | None, Hooks]:
        """How the call is traced, and the inner hooks that are to run."""
        context = context_for(self._tracer, entry)
        # Of a checkpoint's two calls, only one makes the graph that backward goes through.
        if context is None or context.first_pass is not None or context.is_repeat:
            return context, ()
        return context, context.plan.inner_hooks

    def _trace(self, call: RunningCall, context: CallContext) -> None:
        """Adds the hooks that apply rules, and that link a custom module's call to its sequence."""
        target, calls = call.target, self._tracer.thread.calls
        call.is_part = not isinstance(target, Builtin) and is_part_of_cell(context, calls)
        if call.is_part:
            return
        if (rewrite := context.begin_rewrite()) is not None:
            call.rewrite = rewrite
            call.on_exit += (rewrite.close,)
            rewrite.note_arguments(ordered_arguments(call.function, call.args, call.kwargs))
        if not (isinstance(target, Builtin) and target.has_torch_forward):
            call.after += ((None, CustomForward(self._tracer, context, call).finish),)
        if rewrite is not None:
            call.after += ((None, lambda _, output: rewrite.note_output(output)),)
        if isinstance(target, CustomModule) and not target.history.owners.recursive:
            for outer in calls:
                if outer.target is target:
                    target.note_recursion()


class _ScriptedHandler(_ForwardHandler):
    """Runs the listeners' hooks around a scripted module, which is never a site itself."""

    def _decide(self, entry: Entry) -> tuple[CallContext | None, Hooks]:
        plan = plan_for(self._tracer, entry)
        makes_graph = torch.is_grad_enabled() and not (in_backward() or transforming())
        return None, plan.inner_hooks if makes_graph else ()


@eager
def clean_up(call: RunningCall) -> None:
    """Runs what the hooks asked to have run when the call ends."""
    for function in reversed(call.on_exit):
        function()

"""What happens around each call of a module's `forward`."""

import functools
import operator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from sidecar.terms.guards import own_errors

from .._base.private import eager, eager_shell, transforming
from .._base.signatures import signature_of
from .._graph.needs import CallObserver
from .._graph.protocols import CallRewrite
from .._graph.targets import Builtin, CustomModule
from .brackets import Brackets, makes_graph
from .cell_loop import usual_call_of
from .contexts import context_for
from .custom import CustomForward, is_part_of_cell, ordered_arguments
from .patches import Function
from .running import RunningCall
from .tracer import Tracer


def wrap_forward(tracer: Tracer, original: Function) -> Function:
    """What stands in the place of a class's `forward`."""
    around: Any = _AroundForward(tracer, original)

    @eager_shell
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or around is None:
            return original(self, *args, **kwargs)
        call = around.begin(self, args, kwargs)
        if call is None:
            return original(self, *args, **kwargs)
        try:
            if call.loop is not None:
                return original(self, *args, **kwargs)
            output = original(self, *call.args, **call.kwargs)
            if call.brackets is not None:
                output = call.brackets.leave(output)
            if not (call.custom or call.rewrite or call.observers or call.witness):
                return output
            return around.finish(call, output)
        finally:
            around.close(call)

    functools.update_wrapper(forward, original)
    forward.__signature__ = signature_of(original)  # type: ignore[attr-defined]
    return forward


class _AroundForward:
    """The work before and after one function."""

    def __init__(self, tracer: Tracer, function: Function) -> None:
        self._tracer, self._function = tracer, function

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle stores a script's classes whole, with our wrapper. This loads as None."""
        return operator.getitem, ((None,), 0)

    @eager
    def begin(self, module: Any, args: Any, kwargs: Any) -> RunningCall | None:
        """Starts on a call. None if it is of no interest."""
        tracer, function = self._tracer, self._function
        entry = tracer.find(module)
        if entry is None:
            return None
        target, thread = entry.target, tracer.thread
        calls = thread.calls
        if (usual := entry.usual_call) is not None:
            if usual.loop.goes_on(entry, module, thread):
                calls.append(usual)
                return usual
            entry.usual_call = None
        if calls and calls[-1].target is target and calls[-1].function is not function:
            return None  # `super().forward()`
        context = context_for(tracer, entry)
        observers: tuple[CallObserver, ...] = ()
        if entry.plan is not None:
            for observer in entry.plan.needs.observers:
                if observer.is_observing():
                    observers += (observer,)
        witness = tracer.loops.note_call(target, (args, kwargs)) if tracer.loops.is_wanted else None
        is_builtin = isinstance(target, Builtin)
        if context is None and not (observers or witness or is_builtin):
            return None  # a built-in's call is noted anyway, so that its kernel knows the module

        rewrite: CallRewrite | None = None
        custom = None
        is_part = not is_builtin and context is not None and is_part_of_cell(context, calls)
        if context is not None and not is_part:
            try:
                if context.plan.rewriter is not None and (rewrite := context.begin_rewrite()):
                    rewrite.note_arguments(ordered_arguments(function, args, kwargs))
                if not (isinstance(target, Builtin) and target.has_torch_forward):
                    custom = CustomForward(tracer, context, rewrite, function, args, kwargs)
                    args, kwargs = custom.arguments
            except own_errors() as error:
                context.plan.fail(error)
                return None
            for outer in calls:
                if outer.target is target and isinstance(target, CustomModule):
                    target.note_recursion()
        serial = next(thread.serials)
        call = RunningCall(
            target, function, serial, args, kwargs, context, rewrite, observers, custom, is_part
        )
        call.witness = witness
        if is_builtin and not observers:
            entry.usual_call = usual_call_of(tracer, entry, call)
        calls.append(call)
        if context is not None and context.plan.needs.brackets and makes_graph(context):
            call.brackets = Brackets(context.plan, target, (args, kwargs), context.in_frame)
            call.args, call.kwargs = call.brackets.arguments
        return call

    @eager
    def finish(self, call: RunningCall, output: Any) -> Any:
        """Takes what the module returned, and gives what the caller gets."""
        if call.context is not None:
            try:
                if call.rewrite is not None:
                    call.rewrite.note_output(output)
                if call.custom is not None and not call.ran_kernel:
                    output = call.custom.finish(output)
            except own_errors() as error:
                call.context.plan.fail(error)
        if call.witness is not None and not transforming():
            call.witness.observe(call.args, call.kwargs, output)
        if call.observers and torch.is_grad_enabled() and not transforming():
            for observer in call.observers:
                observer.observe(call.args, call.kwargs, output)
        return output

    @eager
    def close(self, call: RunningCall) -> None:
        """Ends a call, whether it returned or raised."""
        self._tracer.thread.calls.pop()
        if call.brackets is not None:
            call.brackets.close()
        if call.rewrite is not None:
            call.rewrite.close()

"""Runs the listeners' `CallBracket`s around a call, also around that of a scripted module."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from sidecar.terms.guards import own_errors

from .._base.private import checkpoint_frame, eager, eager_shell, in_backward, transforming
from .._graph.needs import OpenBracket
from .._graph.targets import Target
from .contexts import plan_for
from .patches import Function
from .plans import Plan
from .running import CallContext
from .tracer import Tracer


class Brackets:
    """Those that are open around one call. A failure of theirs does not reach the training."""

    @eager
    def __init__(self, plan: Plan, target: Target, arguments: Any, is_checkpointed: bool) -> None:
        self._plan = plan
        self._open: list[OpenBracket] = []
        self.arguments = arguments
        """The (args, kwargs) that the module is to get."""
        for bracket in plan.needs.brackets:
            try:
                if (opened := bracket.enter(target, self.arguments, is_checkpointed)) is not None:
                    self._open.append(opened)
                    self.arguments = opened.arguments
            except own_errors() as error:
                plan.fail_recording(error)

    @eager
    def leave(self, output: Any) -> Any:
        """Takes what the module returned, and gives what the caller gets."""
        for opened in reversed(self._open):
            try:
                output = opened.leave(output)
            except own_errors() as error:
                self._plan.fail_recording(error)
        return output

    @eager
    def close(self) -> None:
        """Ends the call, whether it returned or raised."""
        while self._open:
            self._open.pop().close()


def makes_graph(context: CallContext) -> bool:
    """Of a checkpoint's two calls, only one makes the graph that backward goes through."""
    return context.first_pass is None and not context.is_repeat


def wrap_scripted_call(tracer: Tracer, call: Function) -> Function:
    """A scripted module has no `forward` that could be wrapped, but its call can be."""

    @eager
    def begin(module: Any, arguments: Any) -> Brackets | None:
        entry = tracer.registry.entries.get(id(module))
        if entry is None or not torch.is_grad_enabled() or in_backward() or transforming():
            return None
        plan = plan_for(tracer, entry)
        if not plan.needs.brackets:
            return None
        return Brackets(plan, entry.target, arguments, checkpoint_frame()[0] is not None)

    @eager_shell
    def call_in_brackets(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        brackets = None if is_dynamo_compiling() else begin(module, (args, kwargs))
        if brackets is None:
            return call(module, *args, **kwargs)
        try:
            args, kwargs = brackets.arguments
            return brackets.leave(call(module, *args, **kwargs))
        finally:
            brackets.close()

    return call_in_brackets

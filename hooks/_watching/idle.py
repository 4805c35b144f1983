"""Notices forward passes that no backward pass follows, such as validation without `no_grad`.

While a step is waiting to be recorded, each forward pass with gradients on is traced, as it may be
the one that trains. Once several of their graphs have been freed unused, tracing stops until the
model is switched between `train()` and `eval()`. If backward comes first, the next step is
recorded in this one's place, and we wait longer from then on.
"""

import weakref
from collections.abc import Callable
from typing import Any

from .._base.private import Node, in_backward
from .._base.trees import outputs_in
from .._graph.forward_hooks import AfterForward, ForwardCall
from .._graph.targets import Target
from .._intercept.loops.finder import LOOP_FINDER
from .._intercept.process import TRACER

_KEY = "sidecar.unused"


class _GraphToken:
    """Only a graph's node holds it, so it dies with the graph."""


class IdleDetector:
    """Follows the first module that is called after each backward pass."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.is_idle = False
        self._patience = {False: 2, True: 20}
        """By `module.training`: how many graphs must be freed unused before tracing stops."""
        self.target: Target | None = None
        """The module that is followed."""
        self._graph: weakref.ref[_GraphToken] | None = None
        self._is_training, self._unused = True, 0

    def before_call(self, call: ForwardCall) -> AfterForward | None:
        """A `BeforeForward` hook for the modules that the script itself may call."""
        module = call.target.module
        if TRACER.thread.calls or module is None or self.target not in (None, call.target):
            return None
        if in_backward():  # a checkpoint's repeated calls leave graphs that are never used
            return None
        if module.training != self._is_training:
            self._is_training, self._graph, self._unused = module.training, None, 0
            if self.is_idle:
                self._set_idle(False)
                LOOP_FINDER.note_call(call)  # a loop in this very call must be traced
        return self._after_call

    def _after_call(self, call: ForwardCall, output: Any) -> None:
        if self._graph is not None:
            if self._graph() is not None:
                return
            self._unused += 1
            self._set_idle(self._unused >= self._patience[self._is_training])
        for _, tensor in outputs_in(output):
            node: Node = tensor.grad_fn
            if node is not None:
                token = node.metadata[_KEY] = _GraphToken()
                self.target, self._graph = call.target, weakref.ref(token)
                return

    def before_pass(self) -> None:
        """Starts to count afresh."""
        if self.is_idle:
            self._patience[self._is_training] = 2 * self._unused
        self.target, self._graph, self._unused = None, None, 0
        self._set_idle(False)

    def _set_idle(self, is_idle: bool) -> None:
        if is_idle != self.is_idle:
            self.is_idle = is_idle
            self._on_change()
            LOOP_FINDER.update()

"""One outermost module of a `Model`: the original, a copy, or a wrapper that was made anew."""

import weakref
from typing import Any

from torch import nn

from .._base.private import Node
from .._base.trees import tensors_in
from .._graph.forward_hooks import AfterForward, ForwardCall
from .._graph.protocols import Listener
from .._graph.spec import CaptureSpec
from .._graph.targets import Target
from .._intercept.process import TRACER
from .modules import is_functional, parameter_holders
from .tracker import CopyGroup

_LONGEST_HOLD = 100  # backward passes


class _Token:
    """Stored in a graph's metadata, so that a weak reference tells when the graph is freed."""


class Member(Listener):
    """Counts one module's steps, and keeps it alive from its forward pass until backward.

    A script may drop a copy as soon as it has called it, and its sites would go with it.
    """

    is_explicit = False

    def __init__(self, root: nn.Module, group: CopyGroup, step_marker: AfterForward) -> None:
        """`step_marker` counts the steps of a functional copy, which has no parameters to hook."""
        self.root, self.group = weakref.ref(root), group
        self.is_functional = is_functional(root)
        self.has_own_weights = not self.is_functional
        self.is_lasting = False
        """It is the script's one long-lived model, so its calls need no hook."""
        self.steps = 0
        self.first_step = self.last_step = self.last_used = TRACER.passes.begun
        """Counted in backward passes since the process began."""
        self._step_marker = step_marker
        self._held: nn.Module | None = None
        self._token: weakref.ref[_Token] | None = None
        self._targets = [
            TRACER.registry.target_of(each) for each in (root, *parameter_holders(root))
        ]
        for target in self._targets:
            TRACER.registry.subscribe(self, target)

    def close(self) -> None:
        """Stops following the module's calls."""
        self._release()
        for target in self._targets:
            TRACER.registry.unsubscribe(self, target)

    @property
    def awaits_backward(self) -> bool:
        """Whether a graph of its calls is alive, and no pass has gone through it."""
        return self._token is not None

    def mark_lasting(self) -> None:
        """Removes the hook from its calls, as the script keeps the module alive itself."""
        self.is_lasting = True
        TRACER.registry.invalidate(self._targets)

    def spec(self, target: Target) -> CaptureSpec:
        return CaptureSpec(hooks=() if self.is_lasting else (self._before_call,))

    def _before_call(self, call: ForwardCall) -> AfterForward | None:
        return self._after_call if self.is_functional or self._token is None else None

    def _after_call(self, call: ForwardCall, output: Any) -> None:
        root = self.root()
        if root is None:
            return
        self.group.is_used, self.last_used = True, TRACER.passes.begun
        if self.is_functional and is_functional(root):  # not so after `functional_call`
            self._step_marker(call, output)
        if self._token is None:
            token = _Token()
            self._held, self._token = root, weakref.ref(token, self._release)
            for _, tensor in tensors_in(output):
                node: Node = tensor.grad_fn
                if node is not None:
                    node.metadata[_Token, id(self)] = token

    def end_pass(self, trained: set[int], retains_graph: bool) -> None:
        """Counts a pass if it trained this module. `trained` has the `id` of each that it did."""
        root, now = self.root(), TRACER.passes.begun
        if root is None:
            return
        if any(id(module) in trained for module in root.modules()):
            if not self.steps:
                self.first_step = now
            self.steps += 1
            self.last_step = self.last_used = now
            if self.has_own_weights and not retains_graph:
                self._release()
        elif self._held is not None and now - self.last_used > _LONGEST_HOLD and _has_graph(root):
            self._held = None  # it holds its own graph, so the token would never die

    def _release(self, _: object = None) -> None:
        self._held = self._token = None

    def on_error(self, error: Exception) -> None:
        raise error


def _has_graph(root: nn.Module) -> bool:
    """Whether a module keeps a tensor of a graph: its state, or a functional copy's weights."""
    values = (value for module in root.modules() for value in vars(module).values())
    return any(tensor.grad_fn is not None for value in values for _, tensor in tensors_in(value))

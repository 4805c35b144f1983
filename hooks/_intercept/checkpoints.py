"""Tracing under activation checkpoints, which run each call twice.

A non-reentrant checkpoint builds its graph in the first pass, and repeats the calls only to refill
saved tensors. Both passes must be traced alike, or torch finds that they differ. A reentrant one
builds its graph in the second pass, so the first gets placeholder nodes.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._base.private import node_id
from .._graph.nodes import PLACEHOLDERS
from .._graph.protocols import Listener
from .._graph.targets import Target
from .patches import Function
from .plans import Plan
from .running import CheckpointForward, Recomputation
from .tracer import Tracer

_FIRST_PASS = "sidecar.first_pass"


class _IdleListener(Listener):
    """A listener that asks for nothing. It keeps torch patched while a checkpoint recomputes."""

    def on_error(self, error: Exception) -> None:
        raise error


class _Recompute:
    """Wraps a non-reentrant checkpoint's `recompute_fn`, so that it is traced like the first pass.

    It must build the same graph again, even if the user has closed every handle in the meantime.
    """

    def __init__(self, tracer: Tracer, recompute: Function) -> None:
        self._tracer, self._recompute = tracer, recompute
        self.plans: dict[Hashable, tuple[Target, Plan]] = {}

    def __call__(self, *args: Any) -> Any:
        tracer, idle_listener = self._tracer, _IdleListener()
        gone = [each for key, (each, _) in self.plans.items() if key not in tracer.registry.entries]
        if not gone:
            return self._recompute(*args)
        tracer.attach(idle_listener)
        try:
            for target in gone:
                tracer.subscribe(idle_listener, target)
            return self._recompute(*args)
        finally:
            for target in gone:
                tracer.registry.unsubscribe(idle_listener, target)
            tracer.detach(idle_listener)


def remember_plan(tracer: Tracer, frame: Any, target: Target, plan: Plan) -> None:
    """Stores a target's plan on a non-reentrant checkpoint, for its recomputation."""
    if not isinstance(frame.recompute_fn, _Recompute):
        frame.recompute_fn = _Recompute(tracer, frame.recompute_fn)
    frame.recompute_fn.plans[target.key] = target, plan


def plans_in(frame: Any) -> dict[Hashable, tuple[Target, Plan]]:
    """What `remember_plan` has noted, by the target's key."""
    recompute = getattr(frame, "recompute_fn", None)
    return recompute.plans if isinstance(recompute, _Recompute) else {}


def reentrant_forward(
    tracer: Tracer, forward: Function, node: Any, run: Function, *args: Any
) -> Any:
    """Runs a reentrant checkpoint's first pass, and builds its `PlaceholderGraph`."""
    thread = tracer.thread
    if thread.first_pass is not None:
        return _run_first_pass(thread.first_pass, forward, node, run, args)
    is_wanted = thread.recomputation or tracer.discoverer or tracer.active_listeners()
    if not is_wanted or all(source is None for source, _ in node.next_functions):
        return forward(node, run, *args)
    first_pass = thread.first_pass = node.metadata[_FIRST_PASS] = CheckpointForward()
    placeholders = first_pass.placeholders
    try:
        with _following_grad_mode(tracer), placeholders:
            outputs = _run_first_pass(first_pass, forward, node, run, args)
        parts = outputs if isinstance(outputs, tuple) else (outputs,)
        node.metadata[PLACEHOLDERS] = [
            placeholders.edge(part) if isinstance(part, Tensor) else None for part in parts
        ]
        return outputs
    finally:
        thread.first_pass = None
        placeholders.forget_tensors()


def _run_first_pass(
    first_pass: CheckpointForward, forward: Function, node: Any, run: Function, args: Any
) -> Any:
    """Runs the checkpoint's function. The placeholders ignore the checkpoint's own `no_grad`."""
    grad_enabled = first_pass.placeholders.grad_enabled

    def run_as_recomputed(*inputs: Any) -> Any:
        first_pass.placeholders.grad_enabled = grad_enabled
        return run(*inputs)

    try:
        return forward(node, run_as_recomputed, *args)
    finally:
        node.run_function = run


def reentrant_backward(tracer: Tracer, backward: Function, node: Any, *grads: Any) -> Any:
    """Runs a reentrant checkpoint's recomputation and its own backward pass."""
    thread = tracer.thread
    outer = thread.recomputation
    thread.recomputation = Recomputation(node_id(node), node.metadata.get(_FIRST_PASS))
    try:
        return backward(node, *grads)
    finally:
        thread.recomputation = outer


@contextmanager
def _following_grad_mode(tracer: Tracer) -> Iterator[None]:
    """Tracks the user's own `no_grad` blocks in a first pass, where gradients are off anyway."""
    with tracer.lock:
        tracer.first_passes += 1
        if tracer.first_passes == 1:
            _patch_grad_modes(tracer)
    try:
        yield
    finally:
        with tracer.lock:
            tracer.first_passes -= 1
            if not tracer.first_passes:
                tracer.grad_mode_patches.undo()


def _patch_grad_modes(tracer: Tracer) -> None:
    """Wraps `no_grad` and its relatives, to keep `PlaceholderGraph.grad_enabled` up to date."""

    def switching(mode_of: Callable[[Any], bool] | None) -> Callable[[Function], Function]:
        """Wraps a method that enters a block with this mode or, if None, leaves one."""

        def wrap(method: Function) -> Function:
            @functools.wraps(method)
            def wrapper(block: Any, *args: Any, **kwargs: Any) -> Any:
                first_pass = tracer.thread.first_pass
                if first_pass is None:
                    return method(block, *args, **kwargs)
                graph, modes_before = first_pass.placeholders, first_pass.modes_before
                before = graph.grad_enabled
                result = method(block, *args, **kwargs)
                if mode_of is None:
                    graph.grad_enabled = modes_before.pop(block, before)
                else:
                    modes_before.setdefault(block, before)
                    graph.grad_enabled = mode_of(block)
                return result

            return wrapper

        return wrap

    patches, leaving = tracer.grad_mode_patches, switching(None)
    patches.wrap(torch.no_grad, "__enter__", switching(lambda block: False))
    patches.wrap(torch.enable_grad, "__enter__", switching(lambda block: True))
    for name in ("__init__", "__enter__"):  # it is a function as well as a block
        patches.wrap(torch.set_grad_enabled, name, switching(lambda block: bool(block.mode)))
    patches.wrap(torch.set_grad_enabled, "__call__", leaving)  # as a decorator, it first goes back
    for kind in (torch.no_grad, torch.enable_grad, torch.set_grad_enabled):
        patches.wrap(kind, "__exit__", leaving)

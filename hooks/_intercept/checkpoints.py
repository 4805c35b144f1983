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
from torch.utils.checkpoint import CheckpointFunction

from .._base.private import FRAME_INIT, node_id
from .._graph.nodes import PLACEHOLDERS
from .._graph.protocols import Listener
from .._graph.targets import Target
from .patches import Function, Patches
from .plans import Plan
from .running import CheckpointForward, Recomputation
from .tracer import TRACER

_FIRST_PASS = "sidecar.first_pass"
_first_passes: set[CheckpointForward] = set()
"""The first passes that are running, on any thread."""
_grad_mode_patches = Patches()
"""In place only while there are `_first_passes`."""


def patch_checkpoints() -> None:
    """Wraps both kinds of checkpoint."""
    forward, backward = CheckpointFunction.forward, CheckpointFunction.backward
    TRACER.patches.set(CheckpointFunction, "forward", staticmethod(_wrap_first_pass(forward)))
    TRACER.patches.set(CheckpointFunction, "backward", staticmethod(_wrap_recomputation(backward)))
    TRACER.patches.wrap(*FRAME_INIT, _wrap_frame_init)


def _wrap_frame_init(init: Function) -> Function:
    def init_and_note(frame: Any, *args: Any, **kwargs: Any) -> None:
        init(frame, *args, **kwargs)
        TRACER.checkpoint_frames.add(frame)

    return init_and_note


class _IdleListener(Listener):
    """A listener that asks for nothing. It keeps torch patched while a checkpoint recomputes."""

    def on_error(self, error: Exception) -> None:
        raise error


class _Recompute:
    """Wraps a non-reentrant checkpoint's `recompute_fn`, so that it is traced like the first pass.

    It must build the same graph again, even if the user has closed every handle in the meantime.
    """

    def __init__(self, recompute: Function) -> None:
        self._recompute = recompute
        self.plans: dict[Hashable, tuple[Target, Plan]] = {}

    def __call__(self, *args: Any) -> Any:
        idle_listener = _IdleListener()
        gone = [each for key, (each, _) in self.plans.items() if key not in TRACER.registry.entries]
        if not gone:
            return self._recompute(*args)
        TRACER.attach(idle_listener)
        try:
            for target in gone:
                TRACER.subscribe(idle_listener, target)
            return self._recompute(*args)
        finally:
            for target in gone:
                TRACER.registry.unsubscribe(idle_listener, target)
            TRACER.detach(idle_listener)


def remember_plan(frame: Any, target: Target, plan: Plan) -> None:
    """Stores a target's plan on a non-reentrant checkpoint, for its recomputation."""
    if not isinstance(frame.recompute_fn, _Recompute):
        frame.recompute_fn = _Recompute(frame.recompute_fn)
    frame.recompute_fn.plans[target.key] = target, plan


def plans_in(frame: Any) -> dict[Hashable, tuple[Target, Plan]]:
    """What `remember_plan` has noted, by the target's key."""
    recompute = getattr(frame, "recompute_fn", None)
    return recompute.plans if isinstance(recompute, _Recompute) else {}


def _wrap_first_pass(forward: Function) -> Function:
    def first_pass_with_placeholders(node: Any, run: Function, *args: Any) -> Any:
        """Runs a reentrant checkpoint's first pass, and builds its `PlaceholderGraph`."""
        thread = TRACER.thread
        if thread.first_pass is not None:
            return _run_first_pass(thread.first_pass, forward, node, run, args)
        is_wanted = thread.recomputation or TRACER.discoverer or TRACER.active_listeners()
        if not is_wanted or all(source is None for source, _ in node.next_functions):
            return forward(node, run, *args)
        first_pass = thread.first_pass = node.metadata[_FIRST_PASS] = CheckpointForward()
        placeholders = first_pass.placeholders
        try:
            with _following_grad_mode(first_pass), placeholders:
                outputs = _run_first_pass(first_pass, forward, node, run, args)
            parts = outputs if isinstance(outputs, tuple) else (outputs,)
            node.metadata[PLACEHOLDERS] = [
                placeholders.edge(part) if isinstance(part, Tensor) else None for part in parts
            ]
            return outputs
        finally:
            thread.first_pass = None
            placeholders.forget_tensors()

    return first_pass_with_placeholders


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


def _wrap_recomputation(backward: Function) -> Function:
    def recompute(node: Any, *grads: Any) -> Any:
        """Runs a reentrant checkpoint's recomputation and its own backward pass."""
        thread = TRACER.thread
        outer = thread.recomputation
        thread.recomputation = Recomputation(node_id(node), node.metadata.get(_FIRST_PASS))
        try:
            return backward(node, *grads)
        finally:
            thread.recomputation = outer

    return recompute


@contextmanager
def _following_grad_mode(first_pass: CheckpointForward) -> Iterator[None]:
    """Tracks the user's own `no_grad` blocks in a first pass, where gradients are off anyway."""
    with TRACER.lock:
        if not _first_passes:
            _patch_grad_modes()
        _first_passes.add(first_pass)
    try:
        yield
    finally:
        with TRACER.lock:
            _first_passes.remove(first_pass)
            if not _first_passes:
                _grad_mode_patches.undo()


def _patch_grad_modes() -> None:
    """Wraps `no_grad` and its relatives, to keep `PlaceholderGraph.grad_enabled` up to date."""

    def wrap(kind: type, name: str, mode_of: Callable[[Any], bool] | None) -> None:
        """Wraps a method that enters a block with this mode or, if None, leaves one."""
        method = getattr(kind, name)

        @functools.wraps(method)
        def wrapper(block: Any, *args: Any, **kwargs: Any) -> Any:
            first_pass = TRACER.thread.first_pass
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

        _grad_mode_patches.set(kind, name, wrapper)

    wrap(torch.no_grad, "__enter__", lambda block: False)
    wrap(torch.enable_grad, "__enter__", lambda block: True)
    for name in ("__init__", "__enter__"):  # it is a function as well as a block
        wrap(torch.set_grad_enabled, name, lambda block: bool(block.mode))
    wrap(torch.set_grad_enabled, "__call__", None)  # as a decorator, it first goes back
    for kind in (torch.no_grad, torch.enable_grad, torch.set_grad_enabled):
        wrap(kind, "__exit__", None)

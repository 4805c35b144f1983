"""Decides whether a call is traced, and how. Both passes of a checkpoint get the same answer."""

import torch

from .._base.devices import capturing
from .._base.private import checkpoint_frame, graph_task_id, in_backward, transforming
from .._base.private_kernels import is_ordinary
from .._graph.events import CallHidden, Obstacle
from .._graph.targets import Custom
from .checkpoints import plans_in, remember_plan
from .plans import IDLE, Plan
from .registry import Entry
from .running import CallContext
from .tracer import Tracer


def plan_for(tracer: Tracer, entry: Entry) -> Plan:
    """An entry's plan, which is computed if it is not cached."""
    if entry.plan is not None:
        return entry.plan
    if transforming():
        _note_transform(tracer, entry)
        return IDLE  # the module's parameters may be fake tensors just now
    return tracer.plan(entry)


def context_for(tracer: Tracer, entry: Entry) -> CallContext | None:
    """The context of a call that is about to be made. None if it is to run untraced."""
    plan, thread = entry.plan or plan_for(tracer, entry), tracer.thread
    target, first_pass, recomputation = entry.target, thread.first_pass, thread.recomputation
    if not (first_pass.placeholders.wants_grad() if first_pass else torch.is_grad_enabled()):
        if plan.spec.restarts_without_grad and isinstance(target, Custom):
            target.orders.restart()  # the solver has begun to look for a new fixed point
        if first_pass is not None and plan.is_active:
            first_pass.skipped.add(target)
        return None
    last_called, target.last_called = target.last_called, tracer.passes.begun
    if (not plan.is_active or entry.log is not None) and graph_task_id() == -1:
        return None
    is_plain = plan.is_active and first_pass is None and recomputation is None and is_ordinary()
    if is_plain and not (plan.recorders and capturing()):
        return entry.context  # nearly every traced call ends here
    backward_is_running = in_backward()
    if transforming():
        _note_transform(tracer, entry)
        return None

    frame, is_repeat = checkpoint_frame()
    if is_repeat:
        first = plans_in(frame).get(target.key)
        return first and CallContext(*first, in_frame=True, is_repeat=True)
    if recomputation is not None:
        if not recomputation.waiting[target]:
            if target in recomputation.skipped:
                tracer.send_event(
                    entry.listeners, CallHidden(target, Obstacle.RECOMPUTED_DIFFERENTLY)
                )
            return None
        plan = recomputation.waiting[target][0].plan
    elif not plan.is_active:
        return None
    elif backward_is_running:
        target.last_called = last_called
        tracer.send_event(entry.listeners, CallHidden(target, Obstacle.ONLY_IN_BACKWARD))
        return None
    elif plan.recorders and capturing():
        tracer.send_event(list(plan.recorders), CallHidden(target, Obstacle.CUDA_GRAPH))
        plan = plan.without_recording()
        if not plan.is_active:
            return None
    elif frame is None and first_pass is None:
        return entry.context

    target.must_be_traced |= frame is not None or first_pass is not None
    if frame is not None:
        remember_plan(tracer, frame, target, plan)
    return CallContext(target, plan, first_pass, recomputation, in_frame=frame is not None)


def _note_transform(tracer: Tracer, entry: Entry) -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        tracer.send_event(entry.listeners, CallHidden(entry.target, Obstacle.TRANSFORM))

"""Decides whether a call is traced, and how. Both passes of a checkpoint get the same answer."""

from collections.abc import Iterable

import torch
from torch import nn

from .._base.devices import capturing
from .._base.private import checkpoint_frame, children, graph_task_id, in_backward, transforming
from .._base.private_kernels import is_ordinary
from .._graph.events import CallHidden, Obstacle, TargetFound
from .._graph.targets import Custom, Target
from .call_log import new_log
from .checkpoints import plans_in, remember_plan
from .plans import IDLE, Plan
from .registry import Entry
from .running import CallContext
from .tracer import TRACER


def plan_for(entry: Entry) -> Plan:
    """An entry's plan, which is computed if it is not cached."""
    if entry.plan is not None:
        return entry.plan
    if transforming():
        _note_transform(entry)
        return IDLE  # the module's parameters may be fake tensors just now
    target = entry.target
    if TRACER.discoverer is not None and not entry.is_discovered:
        entry.is_discovered = True
        TRACER.send_event([TRACER.discoverer], TargetFound(target))
    plan = entry.plan = Plan.of(target, list(entry.listeners))
    entry.context = CallContext(target, plan)
    entry.log = new_log(target, plan) if TRACER.may_log else None
    if entry.log is not None or not plan.is_active:
        target.history.forget()  # a sequence must not jump over calls that we did not see
        if not plan.hooks and _is_torch_layer(target.module):
            TRACER.registry.add_route(entry)
    return plan


def plan_now(targets: Iterable[Target]) -> None:
    """Computes the plans of these modules now, so that the next step does not pay for it."""
    for target in targets:
        entry = TRACER.registry.entry_of(target)
        if entry is not None and target.last_called >= 0 and target.module is not None:
            plan_for(entry)


def _is_torch_layer(module: nn.Module | None) -> bool:
    """Whether a module runs only torch's code and calls no other, so that it cannot recurse."""
    if module is None or children(module):
        return False
    return str(type(module).__module__).startswith("torch.nn.modules.")


def context_for(entry: Entry) -> CallContext | None:
    """The context of a call that is about to be made. None if it is to run untraced."""
    plan, thread = entry.plan or plan_for(entry), TRACER.thread
    target, first_pass, recomputation = entry.target, thread.first_pass, thread.recomputation
    if not (first_pass.placeholders.wants_grad() if first_pass else torch.is_grad_enabled()):
        if plan.spec.restarts_without_grad and isinstance(target, Custom):
            target.orders.restart()  # the solver has begun to look for a new fixed point
        if first_pass is not None and plan.is_active:
            first_pass.skipped.add(target)
        return None
    last_called, target.last_called = target.last_called, TRACER.passes.begun
    if (not plan.is_active or entry.log is not None) and graph_task_id() == -1:
        return None
    is_plain = plan.is_active and first_pass is None and recomputation is None and is_ordinary()
    if is_plain and not (plan.recorders and capturing()):
        return entry.context  # nearly every traced call ends here
    backward_is_running = in_backward()
    if transforming():
        _note_transform(entry)
        return None

    frame, is_repeat = checkpoint_frame()
    if is_repeat:
        first = plans_in(frame).get(target.key)
        return first and CallContext(*first, in_frame=True, is_repeat=True)
    if recomputation is not None:
        if not recomputation.waiting[target]:
            if target in recomputation.skipped:
                event = CallHidden(target, Obstacle.RECOMPUTED_DIFFERENTLY)
                TRACER.send_event(entry.listeners, event)
            return None
        plan = recomputation.waiting[target][0].plan
    elif not plan.is_active:
        return None
    elif backward_is_running:
        target.last_called = last_called
        TRACER.send_event(entry.listeners, CallHidden(target, Obstacle.ONLY_IN_BACKWARD))
        return None
    elif plan.recorders and capturing():
        TRACER.send_event(list(plan.recorders), CallHidden(target, Obstacle.CUDA_GRAPH))
        plan = plan.without_recording()
        if not plan.is_active:
            return None
    elif frame is None and first_pass is None:
        return entry.context

    target.must_be_traced |= frame is not None or first_pass is not None
    if frame is not None:
        remember_plan(frame, target, plan)
    return CallContext(target, plan, first_pass, recomputation, in_frame=frame is not None)


def _note_transform(entry: Entry) -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        TRACER.send_event(entry.listeners, CallHidden(entry.target, Obstacle.TRANSFORM))

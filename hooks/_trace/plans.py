"""Whether a call is traced, and for whom. A checkpoint must get the same answer twice."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._base import private as _torch
from .._base.devices import capturing
from . import passes
from .segments import Recomputation, Segment
from .tracks import IN_FLIGHT, REPLICATED, STALE, TRACKS, Plan, Track, track_of


class _Thread(threading.local):
    def __init__(self) -> None:
        self.frames: list[Any] = []
        """The traced calls in progress, outermost first."""
        self.segment: Segment | None = None
        self.recomputation: Recomputation | None = None
        self.repeating = False
        self.checkpointed = False


thread = _Thread()
FRAME_PLANS: weakref.WeakKeyDictionary[Any, dict[Track, Plan]] = weakref.WeakKeyDictionary()
"""A non-reentrant checkpoint must build the same graph again, whatever has been closed since."""
discover: Callable[[Track], None] | None = None
"""Set under `sidecar run`, which has no model until one is called."""


def refresh() -> None:
    while STALE and not _torch.transforming():
        client = STALE.pop()
        client.safely(client.refresh)


def find(module: Any) -> Track | None:
    """The track of a module that is being called, if any client may want it."""
    if STALE:
        refresh()
    if IN_FLIGHT:
        for client in list(IN_FLIGHT):
            client.poll()
    track = TRACKS.get(id(module))
    if track is None and isinstance(module, torch.nn.Module):
        if _torch.is_replica(module):
            REPLICATED.add(type(module))
        elif discover is not None:
            return track_of(module)
    return track


def failed(plan: Plan, error: Exception) -> None:
    """Recording never stops training. Steering must: it would be wrong to go on without it."""
    if plan.steerers:
        raise error
    for client in plan.recorders:
        client.fail(error)


def plan_of(track: Track) -> Plan:
    if _torch.transforming():
        _note_transform(track)
        return Plan()  # its parameters may be stand-ins just now
    if discover is not None and not track.discovered:
        discover(track)
    plan = Plan()
    for client in list(track.clients):
        client.safely(client.contribute, track, plan)
    plan.active = bool(plan.recorders or plan.steerers)
    if not plan.active:
        track.history.forget()  # a sequence must not jump over calls that we did not see
    track.plan = plan
    return plan


def _note_transform(track: Track) -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        for client in track.clients:
            client.called_in_transform(track)


def plan_for(track: Track) -> Plan | None:
    """The plan for a call that is about to be made. None if it is to run plainly."""
    plan = track.plan or plan_of(track)
    recomputation, segment, called = thread.recomputation, thread.segment, track.called
    if not (torch.is_grad_enabled() if segment is None else segment.wants_grad):
        if plan.routed:
            track.order = None  # another search for a fixed point has begun
        return None
    track.called = passes.begun
    if not (plan.active or recomputation or FRAME_PLANS):
        return None
    if _torch.transforming():
        _note_transform(track)
        return None
    frame, thread.repeating = _torch.checkpoint_frame()
    thread.checkpointed = frame is not None
    if thread.repeating:
        return FRAME_PLANS.get(frame, {}).get(track)
    if recomputation is not None:
        waiting = recomputation.waiting[track]
        if not waiting:
            return None
        plan = waiting[0][0]
    elif not plan.active:
        return None
    elif _torch.in_backward():
        track.called = called
        for client in (*plan.recorders, *plan.steerers):
            if called < client.since:  # a DEQ has been called in the forward pass too
                client.called_in_backward(track)
        return None
    elif plan.recorders and capturing():
        for client in plan.recorders:
            client.called_in_capture(track)
        if not plan.steerers:
            return None
        plan = Plan(steerers=plan.steerers, named=plan.named, active=True)
    if frame is not None:
        FRAME_PLANS.setdefault(frame, {})[track] = plan
    return plan

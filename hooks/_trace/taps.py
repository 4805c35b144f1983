"""`tap`: a site where there is no module."""

import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .._base.private import eager, eager_shell, number
from .._base.trees import Path
from .._steering.splices import Tether, snapshot
from . import clients, models, placing, plans
from .generic import GenericCall
from .parameters import mark_outputs
from .plans import thread
from .tracks import TAPS, Track, track_of

_seen: set[str] = set()


@eager_shell
def tap(tensor: Tensor, name: str) -> Tensor:
    """Makes a tensor one timestep of the site `name`, signal `output`. Use what it returns.

    It does nothing unless `capture`, `watch` or `steer` is open, or under `sidecar run`.
    """
    if torch.compiler.is_dynamo_compiling():
        return tensor
    return _tap(tensor, name)


@eager
def _tap(tensor: Tensor, name: str) -> Tensor:
    if not isinstance(tensor, Tensor) or not isinstance(name, str) or not name:
        raise TypeError(
            f"tap takes a tensor and a name, as in tap(z, 'z'), not a {type(tensor).__name__} "
            f"and {name!r}"
        )
    _seen.add(name)
    if not clients.OPEN and plans.discover is None:
        return tensor
    around = [
        module
        for frame in _frames()
        if frame.f_code.co_varnames[:1] == ("self",)
        and isinstance(module := frame.f_locals.get("self"), nn.Module)
    ]
    taps = track_of(models.unwrap(around[-1])).taps if around else TAPS
    track = taps.get(name)
    if track is None:
        track = taps[name] = Track(None)
        track.output_paths.add(())
    if track.plan is None:
        _offer(name, track, around)
    plan = plans.plan_for(track)
    if track.plan is not None and track.plan.counters:
        mark_outputs(track.plan.counters, tensor)
    if plan is None:
        return tensor
    try:
        if tensor.requires_grad and tensor.is_leaf and thread.segment is None:
            tensor = tensor.view_as(tensor)  # a leaf's node is shared with every other use of it
        tether = Tether.of(track, plan) if tensor.is_floating_point() else None
        if tether is not None:
            given, tensor = tensor, tether.tie(tensor)
            if thread.segment is not None:
                thread.segment.tie([tensor], [given])
        edge = placing.edge_of(tensor)
        # The call owns just the node that made the tensor.
        at = number(edge[0]) if edge is not None else 0
        shape = None if edge is None else tuple(tensor.shape)
        place = placing.place(track, plan, (at, at + 2.0**-21), shape, (), [edge])
        if place is not None and thread.segment is None:
            call = GenericCall(track, plan, place)
            if any(steerer.needs_context(track) for steerer in plan.steerers):
                value = snapshot(tensor)
                call.context = [(value,), value]
            if tether is not None:
                tether.call = call
            root: Path = ()
            call.observe([(root, tensor)])
    except Exception as error:
        plans.failed(plan, error)
    return tensor


def _offer(name: str, track: Track, around: list[nn.Module]) -> None:
    """A tap inside a model belongs to that model. Any other goes to all, but for its twins."""
    owners = [owner for module in around if (owner := plans.find(module)) is not None]
    for owner in owners:
        if owner.plan is None:
            plans.plan_of(owner)
    inside = [client for owner in owners for client in owner.clients]
    classes = set(map(type, around))
    for client in list(clients.OPEN):
        twin = any(type(other.module()) in classes for other in client.paths)
        elsewhere = twin or any(other.explicit for other in inside)
        if client in inside or (client.explicit and not elsewhere):
            client.adopt(track, name)


def may_be_tapped(name: str, model: Any) -> bool:
    """Whether a name that is no module's path looks like a tap's, and not like a mistake."""
    if name in _seen:
        return True
    modules = list(model.modules()) if isinstance(model, nn.Module) else None
    if modules is None:
        return True
    classes = {base for module in modules for base in type(module).__mro__}
    if any(_taps(code) for cls in classes for code in _code_in(vars(cls))):
        return True
    for frame in _frames():
        for code in (*_nested(frame.f_code), *_code_in(frame.f_globals)):
            if _taps(code) and name in code.co_consts:
                return True
    return False


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("sidecar."):
            yield frame
        frame = frame.f_back


def _taps(code: CodeType) -> bool:
    return "tap" in code.co_names or "tap" in code.co_freevars


def _code_in(namespace: Any) -> Iterator[CodeType]:
    for value in list(namespace.values()):
        while type(value) is FunctionType:
            yield from _nested(value.__code__)
            value = getattr(value, "__wrapped__", None)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)

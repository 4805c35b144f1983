"""What stands in the place of each function that we patch."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from .._base import private as _torch
from .._base.private import eager, eager_shell
from .._steering.splices import snapshot
from . import backward, cells, fused, plans, scales
from .modules import abandon, begin, finish
from .plans import thread

_Function = Callable[..., Any]


class _Around:
    """cloudpickle stores a script's classes whole, with our wrapper. In that copy, this is None."""

    def __init__(self) -> None:
        self.begin, self.finish, self.abandon = begin, finish, abandon

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((None,), 0)


def for_forward(original: _Function) -> _Function:
    around: Any = _Around()

    @eager_shell
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        idle = is_dynamo_compiling() or around is None
        frame = None if idle else around.begin(original, self, args, kwargs)
        if frame is None:
            return original(self, *args, **kwargs)
        try:
            output = original(self, *frame.args, **frame.kwargs)
        except BaseException:
            around.abandon()
            raise
        return around.finish(frame, output)

    functools.update_wrapper(forward, original)
    forward.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    return forward


def for_kernel(kernel: _Function) -> _Function:
    @eager
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or kwargs:
            return kernel(*args, **kwargs)
        # The caller's frame knows the module even if `forward` was bound before we wrapped it.
        caller = sys._getframe(1).f_locals
        track = plans.find(caller.get("self"))
        plan = None if track is None or track.kind is None else plans.plan_for(track)
        if track is None or plan is None:
            return kernel(*args)
        context = None
        if thread.frames and thread.frames[-1].track is track:
            thread.frames[-1].kernel, context = True, thread.frames[-1].context
        elif any(steerer.needs_context(track) for steerer in plan.steerers):
            context = [snapshot(args[:2]), None]
        if track.fused:
            return fused.run(kernel, args, track, plan, context, caller.get("sorted_indices"))
        return cells.run(kernel, args, track, plan, context)

    return run


def for_engine(engine: _Function) -> _Function:
    @eager_shell
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        return backward.run_engine(engine, args, kwargs)

    return run_backward


def for_scale(scale: _Function) -> _Function:
    @functools.wraps(scale)
    @eager
    def noting(self: Any, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        if not is_dynamo_compiling() and self.is_enabled():
            scales.note_scaled(_torch.scale_of(self), scaled)
        return scaled

    return noting


def for_scaler_step(step: _Function) -> _Function:
    @functools.wraps(step)
    def noting(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = step(self, optimizer, *args, **kwargs)
        after_step(optimizer)  # the optimizer's own hook does not see a skipped step
        return result

    return noting


def for_scaler_update(update: _Function) -> _Function:
    @functools.wraps(update)
    def noting(*args: Any, **kwargs: Any) -> Any:
        scales.forget()
        return update(*args, **kwargs)

    return noting


def for_frame_init(init: _Function) -> _Function:
    def noting(frame: Any, *args: Any, **kwargs: Any) -> None:
        init(frame, *args, **kwargs)
        _torch.LIVE_FRAMES.add(frame)

    return noting


@_torch.outside_graphs  # torch's optimizers break the graph around their step already
def after_step(optimizer: Any, *_: Any) -> None:
    backward.note_update(optimizer)

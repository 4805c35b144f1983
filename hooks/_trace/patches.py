"""Putting our wrappers into torch and the user's classes, for as long as a client is open.

Module hooks would miss direct `.forward()` calls, and would be saved and copied with the model.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import CheckpointFunction

from .._base import private as _torch
from .._replay.families import FAMILIES
from . import backward, clients, plans, scales, wrappers
from .tracks import STALE, TAPS, TRACKS

_Function = Callable[..., Any]
_ABSENT = object()
_lock = threading.RLock()
_replaced: list[tuple[Any, str, Any, Any]] = []  # owner, name, before, ours
_handles: list[Any] = []
_classes: weakref.WeakSet[type] = weakref.WeakSet()
# The same wrapper every time, or each `capture` would make torch.compile compile again.
_wrappers: weakref.WeakValueDictionary[int, _Function] = weakref.WeakValueDictionary()
_recent: dict[int, _Function] = {}


def _wrap_scripter(script: _Function) -> _Function:
    @functools.wraps(script)
    def unwrapped(*args: Any, **kwargs: Any) -> Any:
        """TorchScript compiles `forward` from its source, and knows kernels by identity."""
        with _lock:
            classes = list(_classes)
            _undo()
            try:
                return script(*args, **kwargs)
            finally:
                install()
                for cls in classes:
                    wrap_class(cls)

    return unwrapped


def _on_registration(module: nn.Module, name: str, new: Any) -> None:
    track = TRACKS.get(id(module))
    for client in track.clients if track is not None else ():
        if client not in STALE:
            STALE.append(client)
    if track is not None and isinstance(new, nn.Module):
        for inner in new.modules():
            wrap_class(type(inner))


def _on_subclass(cls: type[nn.Module], /, **kwargs: Any) -> None:
    super(nn.Module, cls).__init_subclass__(**kwargs)
    wrap_class(cls)


def _set(owner: Any, name: str, ours: Any) -> None:
    _replaced.append((owner, name, vars(owner).get(name, _ABSENT), ours))
    setattr(owner, name, ours)


def _wrapper(original: _Function, wrap: Callable[[_Function], _Function]) -> _Function:
    wrapper = _wrappers.get(id(original))
    if wrapper is None:
        wrapper = _wrappers[id(original)] = wrap(original)
    _recent[id(original)] = wrapper
    return wrapper


def wrap_class(cls: type) -> None:
    """Wraps each `forward` that the instances of a class can run."""
    with _lock:
        for base in cls.__mro__:
            if base is nn.Module or base in _classes:
                continue
            _classes.add(base)
            forward = vars(base).get("forward")
            if type(forward) is FunctionType and not _is_ours(forward):
                _set(base, "forward", _wrapper(forward, wrappers.for_forward))


def _is_ours(forward: Any) -> bool:
    return _wrappers.get(id(getattr(forward, "__wrapped__", None))) is forward


def install() -> None:
    with _lock:
        if _handles:
            return
        for name in (f"{kind.kernel}{ending}" for kind in FAMILIES for ending in ("", "_cell")):
            _set(_torch.KERNELS, name, _wrapper(getattr(_torch.KERNELS, name), wrappers.for_kernel))
        for owner, name, wrap in (
            (*_torch.ENGINE, wrappers.for_engine),
            (*_torch.FRAME_INIT, wrappers.for_frame_init),
            (*_torch.SCRIPTER, _wrap_scripter),
            (torch.amp.GradScaler, "scale", wrappers.for_scale),
            (torch.amp.GradScaler, "update", wrappers.for_scaler_update),
            (torch.amp.GradScaler, "step", wrappers.for_scaler_step),
        ):
            _set(owner, name, wrap(getattr(owner, name)))
        forth, back = CheckpointFunction.forward, CheckpointFunction.backward
        for name, around in (
            ("forward", lambda node, *args: backward.checkpoint_forward(forth, node, args)),
            ("backward", lambda node, *grads: backward.checkpoint_backward(back, node, grads)),
        ):
            _set(CheckpointFunction, name, staticmethod(around))
        _handles.append(register_optimizer_step_post_hook(wrappers.after_step))
        _handles.append(
            nn.modules.module.register_module_module_registration_hook(_on_registration)
        )
        _handles.append(
            nn.modules.module.register_module_parameter_registration_hook(_on_registration)
        )
        if plans.discover is not None:
            _set(nn.Module, "__init_subclass__", classmethod(_on_subclass))
            classes = [nn.Module]
            for cls in classes:
                wrap_class(cls)
                classes += cls.__subclasses__()


def reinstall() -> None:
    """After `plans.discover` has changed."""
    with _lock:
        _undo()
        install()
        for client in clients.OPEN:
            client.refresh()


def uninstall() -> None:
    """Undoes everything, unless a client is open or a checkpoint has yet to be recomputed."""
    with _lock:
        if clients.OPEN or plans.discover is not None or plans.FRAME_PLANS:
            return
        _undo()
        scales.forget()
        for registry in (TRACKS, TAPS, STALE):
            registry.clear()
        while len(_recent) > 256:  # they keep the user's classes alive
            del _recent[next(iter(_recent))]


def _undo() -> None:
    while _handles:
        _handles.pop().remove()
    _classes.clear()
    while _replaced:
        owner, name, before, ours = _replaced.pop()
        if vars(owner).get(name) is not ours:
            continue  # someone has wrapped ours; it passes every call through from now on
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)

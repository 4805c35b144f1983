"""Notices when modules are changed, nested or copied, and sends the listeners an event for each."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from .._base.frames import being_copied
from .._base.private import children, eager, eager_shell
from .._graph.events import ChildAdded, ModuleCopied, WeightsLoaded
from .patches import Function
from .tracer import Tracer


def patch_modules(tracer: Tracer) -> None:
    """Patches nn.Module. Only `sidecar run` needs to know of nesting, and of loaded weights."""
    patches, hooks = tracer.patches, _ModuleHooks(tracer)
    patches.keep(register_module_module_registration_hook(hooks.on_registration))
    patches.keep(register_module_parameter_registration_hook(hooks.on_registration))
    patches.wrap(nn.Module, "__setstate__", _followed_by(hooks.on_restored))
    if tracer.discoverer is not None:
        patches.keep(register_module_module_registration_hook(hooks.on_child))
        patches.wrap(nn.Module, "state_dict", _followed_by(hooks.on_exported))
        patches.wrap(nn.Module, "load_state_dict", _followed_by(hooks.on_loaded))


class _ModuleHooks:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._exported: weakref.ref[nn.Module] | None = None
        """The module whose `state_dict` returned last."""

    def on_registration(self, module: nn.Module, name: str, new: Any) -> None:
        """A submodule or parameter is assigned to a module."""
        tracer = self._tracer
        entry = tracer.registry.entries.get(id(module))
        if entry is None:
            return
        tracer.note_changed(entry)
        if isinstance(new, nn.Module):
            for inner in new.modules():
                tracer.wrap_class(type(inner))

    @eager
    def on_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """A submodule is assigned to a module."""
        if not is_dynamo_compiling() and child is not None and self._tracer.discoverer:
            self._tracer.send_event([self._tracer.discoverer], ChildAdded(parent, child))

    @eager
    def on_restored(self, module: nn.Module, *_: Any, **__: Any) -> None:
        """`copy` or `pickle` has rebuilt a module, with no call of the registration hooks."""
        if "_modules" in vars(module):
            for name, child in children(module).items():
                self.on_child(module, name, child)
        if type(source := being_copied()) is type(module):
            self._tracer.send_event(self._tracer.everyone(), ModuleCopied(source, module))

    @eager
    def on_exported(self, module: nn.Module, *_: Any, **__: Any) -> None:
        """`state_dict` has returned."""
        self._exported = weakref.ref(module)

    @eager
    def on_loaded(self, module: nn.Module, state_dict: Any, *_: Any, **__: Any) -> None:
        """`load_state_dict` has returned."""
        source = None if self._exported is None else self._exported()
        if source is None or source is module or type(source) is not type(module):
            return
        if _holds_weights_of(state_dict, source):
            self._tracer.send_event(self._tracer.everyone(), WeightsLoaded(source, module))


def _followed_by(hook: Function) -> Function:
    """A decorator for a method of nn.Module, which then calls `hook` with the same arguments."""

    def wrap(method: Function) -> Function:
        @eager_shell
        def call_and_hook(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if not is_dynamo_compiling():
                hook(*args, **kwargs)
            return result

        return functools.update_wrapper(call_and_hook, method)

    return wrap


def _holds_weights_of(state: Any, module: nn.Module) -> bool:
    """Whether a state dict shares memory with a module, and so is no checkpoint of it."""
    if not isinstance(state, Mapping):
        return False
    for name, parameter in module.named_parameters():
        given = state.get(name)
        if type(given) is not Tensor or type(parameter) is not nn.Parameter or given.is_sparse:
            return False
        return not given.is_meta and given.data_ptr() == parameter.data_ptr()
    return False

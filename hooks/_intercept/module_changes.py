"""Notices when modules are changed, nested or copied, and sends the listeners an event for each."""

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
from .._base.private import children, eager
from .._graph.events import ChildAdded, ModuleCopied, WeightsLoaded
from .tracer import TRACER


def patch_modules() -> None:
    """Patches nn.Module. Only `sidecar run` needs to know of nesting, and of loaded weights."""
    patches = TRACER.patches
    patches.keep(register_module_module_registration_hook(_on_registration))
    patches.keep(register_module_parameter_registration_hook(_on_registration))
    patches.call_after(nn.Module, "__setstate__", _on_restored)
    if TRACER.discoverer is not None:
        patches.keep(register_module_module_registration_hook(_on_child))
        _patch_state_dicts()


def _on_registration(module: nn.Module, name: str, new: Any) -> None:
    """A submodule or parameter is assigned to a module."""
    entry = TRACER.registry.entries.get(id(module))
    if entry is None:
        return
    TRACER.note_changed(entry)
    if isinstance(new, nn.Module):
        for inner in new.modules():
            TRACER.wrap_class(type(inner))


@eager
def _on_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A submodule is assigned to a module."""
    if not is_dynamo_compiling() and child is not None and TRACER.discoverer:
        TRACER.send_event([TRACER.discoverer], ChildAdded(parent, child))


def _on_restored(module: nn.Module, *_: Any, **__: Any) -> None:
    """`copy` or `pickle` has rebuilt a module, with no call of the registration hooks."""
    if "_modules" in vars(module):
        for name, child in children(module).items():
            _on_child(module, name, child)
    if type(source := being_copied()) is type(module):
        TRACER.send_event(TRACER.everyone(), ModuleCopied(source, module))


def _patch_state_dicts() -> None:
    """Sends `WeightsLoaded` after `copy.load_state_dict(source.state_dict())`."""
    exported: weakref.ref[nn.Module] | None = None  # the module whose `state_dict` returned last

    def on_exported(module: nn.Module, *_: Any, **__: Any) -> None:
        nonlocal exported
        exported = weakref.ref(module)

    def on_loaded(module: nn.Module, state_dict: Any, *_: Any, **__: Any) -> None:
        source = None if exported is None else exported()
        if source is None or source is module or type(source) is not type(module):
            return
        if _holds_weights_of(state_dict, source):
            TRACER.send_event(TRACER.everyone(), WeightsLoaded(source, module))

    TRACER.patches.call_after(nn.Module, "state_dict", on_exported)
    TRACER.patches.call_after(nn.Module, "load_state_dict", on_loaded)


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

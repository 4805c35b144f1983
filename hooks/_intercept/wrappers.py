"""Lists everything that the tracer patches in torch. The short wrappers are defined here too."""

import functools
import operator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from sidecar.terms.guards import own_errors

from .._base import private
from .._base.private_distributed import JOIN_HOOK
from .._graph.events import Joined
from .._replay.families import FAMILIES
from .checkpoints import patch_checkpoints
from .data_loader import LOADERS
from .engine import wrap_engine
from .forward import wrap_scripted_call
from .kernels import wrap_kernel
from .loops.finder import LOOP_FINDER
from .module_changes import patch_modules
from .patches import Function
from .tracer import TRACER, DdpPasses


def patch_torch() -> None:
    """Makes every change to torch itself, through `TRACER.patches`."""
    patches = TRACER.patches
    for family in FAMILIES:
        for name in (family.kernel, f"{family.kernel}_cell"):
            kernel, wrap = getattr(private.KERNELS, name), partial(wrap_kernel, name)
            patches.set(private.KERNELS, name, TRACER.wrappers.get(kernel, wrap))
    patches.wrap(*private.ENGINE, wrap_engine)
    patches.wrap(*private.SCRIPTER, _wrap_scripter)
    patches.wrap(*private.SCRIPTED_CALL, wrap_scripted_call)
    patches.call_after(torch.optim.Optimizer, "__init__", _on_new_optimizer)
    patches.keep(register_optimizer_step_post_hook(_after_optimizer_step))
    _patch_scaler(torch.amp.GradScaler)
    patches.set(torch.amp.GradScaler, "__init_subclass__", classmethod(_patch_scaler))
    patch_checkpoints()
    _patch_data_parallel()
    LOADERS.patch()
    patch_modules()
    if TRACER.discoverer is not None:
        _wrap_every_class()


def _wrap_scripter(script: Function) -> Function:
    @functools.wraps(script)
    def script_unpatched(*args: Any, **kwargs: Any) -> Any:
        """Takes our patches out: TorchScript reads source, and knows kernels by identity."""
        with TRACER.lock, TRACER.unpatched():
            return script(*args, **kwargs)

    return script_unpatched


def _on_new_optimizer(*_: Any, **__: Any) -> None:
    if LOOP_FINDER.is_wanted:
        LOOP_FINDER.resume()  # in a script with no module, the set-up is probably over


@private.outside_graphs  # torch's optimizers break the graph around their step already
def _after_optimizer_step(optimizer: Any, *_: Any) -> None:
    run = private.hidden_from_modes if private.count_dispatch_modes() else operator.call
    for listener in [*TRACER.listeners]:
        try:
            if listener.follows_optimizers:
                run(listener.on_optimizer_step, optimizer)
        except own_errors() as error:
            listener.on_error(error)
    if LOOP_FINDER.is_wanted:
        LOOP_FINDER.resume()


def _patch_scaler(cls: Any) -> None:
    """Makes a GradScaler class and its subclasses report their scale to `TRACER.scales`."""
    for name, wrap in (("scale", _wrap_scale), ("step", _wrap_step), ("update", _wrap_update)):
        if name in vars(cls):
            TRACER.patches.wrap(cls, name, wrap)
    for subclass in cls.__subclasses__():
        _patch_scaler(subclass)


def _wrap_scale(scale: Function) -> Function:
    @functools.wraps(scale)
    @private.eager
    def scale_and_note(scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        is_on = not is_dynamo_compiling() and scaler.is_enabled()
        if is_on and (factor := private.scale_of(scaler)) is not None:
            TRACER.scales.note_scaled(factor, scaled)
        return scaled

    return scale_and_note


def _wrap_step(step: Function) -> Function:
    @functools.wraps(step)
    def step_and_note(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = step(scaler, optimizer, *args, **kwargs)
        _after_optimizer_step(optimizer)  # the optimizer's own hook does not see a skipped step
        return result

    return step_and_note


def _wrap_update(update: Function) -> Function:
    @functools.wraps(update)
    def note_and_update(*args: Any, **kwargs: Any) -> Any:
        TRACER.scales.note_update()
        return update(*args, **kwargs)

    return note_and_update


def _patch_data_parallel() -> None:
    """Counts each DDP's forward passes in `TRACER.ddp_passes`, and sends `Joined`."""
    notify = Join.notify_join_context

    def passes_of(ddp: DistributedDataParallel) -> DdpPasses:
        return TRACER.ddp_passes.setdefault(ddp, DdpPasses())

    @functools.wraps(notify)
    @private.eager
    def count_and_notify(joinable: Any) -> Any:
        """DDP calls this in every forward pass, within `join()` or not."""
        if not is_dynamo_compiling() and isinstance(joinable, DistributedDataParallel):
            passes_of(joinable).run += 1
        return notify(joinable)

    def count_shadowed(hook: Any) -> None:
        passes_of(hook.ddp).shadowed += 1

    def send_joined(hook: Any, is_last_joiner: bool) -> None:
        TRACER.send_event(TRACER.listeners, Joined())

    TRACER.patches.set(Join, "notify_join_context", staticmethod(count_and_notify))
    TRACER.patches.call_after(JOIN_HOOK, "main_hook", count_shadowed)
    TRACER.patches.call_after(JOIN_HOOK, "post_hook", send_joined)


def _wrap_every_class() -> None:
    """Wraps the `forward` of every module class, including those that are defined later."""

    def on_subclass(cls: type[nn.Module], /, **kwargs: Any) -> None:
        super(nn.Module, cls).__init_subclass__(**kwargs)
        TRACER.wrap_class(cls)

    TRACER.patches.set(nn.Module, "__init_subclass__", classmethod(on_subclass))
    classes = [nn.Module]
    for cls in classes:
        TRACER.wrap_class(cls)
        classes += cls.__subclasses__()

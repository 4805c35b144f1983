"""Lists everything that the tracer patches in torch. The short wrappers are defined here too."""

import functools
import operator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import CheckpointFunction

from sidecar.terms.guards import own_errors

from .._base import private
from .._replay.families import FAMILIES
from .checkpoints import reentrant_backward, reentrant_forward
from .data_loader import LOADERS
from .data_parallel import patch_data_parallel
from .engine import wrap_engine
from .forward import wrap_scripted_call
from .kernels import wrap_kernel
from .module_changes import patch_modules
from .patches import Function
from .tracer import Tracer


def patch_torch(tracer: Tracer) -> None:
    """Makes every change to torch itself, through `tracer.patches`."""
    patches = tracer.patches
    for family in FAMILIES:
        for name in (family.kernel, f"{family.kernel}_cell"):
            kernel, wrap = getattr(private.KERNELS, name), partial(wrap_kernel, tracer, name)
            patches.set(private.KERNELS, name, tracer.wrappers.get(kernel, wrap))
    patches.wrap(*private.ENGINE, partial(wrap_engine, tracer))
    patches.wrap(*private.SCRIPTER, partial(_wrap_scripter, tracer))
    patches.wrap(*private.SCRIPTED_CALL, partial(wrap_scripted_call, tracer))
    _patch_checkpoints(tracer)
    _patch_optimizers(tracer)
    patch_data_parallel(tracer)
    LOADERS.patch(patches, tracer.passes)
    patch_modules(tracer)
    if tracer.discoverer is not None:
        _wrap_every_class(tracer)


def _wrap_scripter(tracer: Tracer, script: Function) -> Function:
    @functools.wraps(script)
    def script_unpatched(*args: Any, **kwargs: Any) -> Any:
        """Takes our patches out: TorchScript reads source, and knows kernels by identity."""
        with tracer.lock, tracer.unpatched():
            return script(*args, **kwargs)

    return script_unpatched


def _patch_checkpoints(tracer: Tracer) -> None:
    def wrap_init(init: Function) -> Function:
        def init_and_note(frame: Any, *args: Any, **kwargs: Any) -> None:
            init(frame, *args, **kwargs)
            tracer.checkpoint_frames.add(frame)

        return init_and_note

    first, second = CheckpointFunction.forward, CheckpointFunction.backward

    def forward(node: Any, *args: Any) -> Any:
        return reentrant_forward(tracer, first, node, *args)

    def backward(node: Any, *grads: Any) -> Any:
        return reentrant_backward(tracer, second, node, *grads)

    tracer.patches.wrap(*private.FRAME_INIT, wrap_init)
    tracer.patches.set(CheckpointFunction, "forward", staticmethod(forward))
    tracer.patches.set(CheckpointFunction, "backward", staticmethod(backward))


def _patch_optimizers(tracer: Tracer) -> None:
    """Reports optimizer steps to the listeners, and a GradScaler's scale to `tracer.scales`."""

    @private.outside_graphs  # torch's optimizers break the graph around their step already
    def after_step(optimizer: Any, *_: Any) -> None:
        run = private.hidden_from_modes if private.count_dispatch_modes() else operator.call
        for listener in [*tracer.listeners]:
            try:
                if listener.follows_optimizers:
                    run(listener.on_optimizer_step, optimizer)
            except own_errors() as error:
                listener.on_error(error)
        if tracer.loops.is_wanted:
            tracer.loops.resume()

    def wrap_scale(scale: Function) -> Function:
        @functools.wraps(scale)
        @private.eager
        def scale_and_note(scaler: Any, outputs: Any) -> Any:
            scaled = scale(scaler, outputs)
            is_on = not is_dynamo_compiling() and scaler.is_enabled()
            if is_on and (factor := private.scale_of(scaler)) is not None:
                tracer.scales.note_scaled(factor, scaled)
            return scaled

        return scale_and_note

    def wrap_step(step: Function) -> Function:
        @functools.wraps(step)
        def step_and_note(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            result = step(scaler, optimizer, *args, **kwargs)
            after_step(optimizer)  # the optimizer's own hook does not see a skipped step
            return result

        return step_and_note

    def wrap_update(update: Function) -> Function:
        @functools.wraps(update)
        def note_and_update(*args: Any, **kwargs: Any) -> Any:
            tracer.scales.note_update()
            return update(*args, **kwargs)

        return note_and_update

    def wrap_init(init: Function) -> Function:
        @functools.wraps(init)
        def init_and_resume(*args: Any, **kwargs: Any) -> None:
            init(*args, **kwargs)
            if tracer.loops.is_wanted and not is_dynamo_compiling():
                tracer.loops.resume()  # in a script with no module, the set-up is probably over

        return init_and_resume

    tracer.patches.wrap(torch.optim.Optimizer, "__init__", wrap_init)
    tracer.patches.keep(register_optimizer_step_post_hook(after_step))

    def wrap_scaler(cls: Any) -> None:
        """Wraps a scaler class and its subclasses, such as ShardedGradScaler."""
        for name, wrap in (("scale", wrap_scale), ("step", wrap_step), ("update", wrap_update)):
            if name in vars(cls):
                tracer.patches.wrap(cls, name, wrap)
        for subclass in cls.__subclasses__():
            wrap_scaler(subclass)

    wrap_scaler(torch.amp.GradScaler)
    tracer.patches.set(torch.amp.GradScaler, "__init_subclass__", classmethod(wrap_scaler))


def _wrap_every_class(tracer: Tracer) -> None:
    """Wraps the `forward` of every module class, including those that are defined later."""

    def on_subclass(cls: type[nn.Module], /, **kwargs: Any) -> None:
        super(nn.Module, cls).__init_subclass__(**kwargs)
        tracer.wrap_class(cls)

    tracer.patches.set(nn.Module, "__init_subclass__", classmethod(on_subclass))
    classes = [nn.Module]
    for cls in classes:
        tracer.wrap_class(cls)
        classes += cls.__subclasses__()

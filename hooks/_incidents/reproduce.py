"""`reproduce`: runs a saved step again."""

import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sidecar.terms.causes import Operation
from sidecar.terms.errors import UsageError
from sidecar.terms.terminal import say
from sidecar.terms.words import shortlist

from .._base.failures import warn
from .._base.options import Dims, Names, Options, site_patterns
from .._base.trees import outputs_in
from .._recording.capture import Capture, Gradients, chosen_signals
from .saved_file import Header, SavedCall, decode, load
from .snapshot import modules_of, named_tensors
from .trace import StepTrace


class Reproduced(Gradients):
    """The gradients of a saved step."""

    operation: Operation | None = None
    """The one in the model that made a NaN or an infinity, if one did."""


def reproduce(
    file: str | os.PathLike[str],
    model: Any,
    *,
    sites: Names | None = None,
    signals: Names | None = None,
    time_dim: Dims = None,
    batch_dim: Dims = None,
    loops: bool = True,
) -> Reproduced:
    """Runs a step that `incidents="save"` stored, and gives its gradients as `capture` would.

    `model` must be built like the one that was trained. It gets the saved weights while the step
    runs, and is then left as it was. A warning says if its output differs from the saved one.
    """
    header, tensors = load(file)
    patterns = None if sites is None else site_patterns(sites)
    options = Options.of(time_dim, batch_dim, header.loss_scale, loops)
    recorder = Capture(model, patterns, chosen_signals(model, signals), options)
    recorder.check_names()
    modules = dict(modules_of(recorder.index))
    state = _part(tensors, "state.")
    _check_model(file, header, modules, state)
    with _as_saved(modules, state, header.in_eval), _keeping_generators(), torch.enable_grad():
        recorder.open()
        trace = StepTrace(lambda: 0, recorder.on_error)
        try:
            trace.request(0, 0, is_announced=False)
            _run(header, tensors, modules)
        finally:
            trace.close()
            recorder.close()
    found = Reproduced(recorder)
    found.operation = trace.operation(0)
    if found.operation is not None:
        say(f"the NaN or infinity began in {found.operation}")
    return found


def _part(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name[len(prefix) :]: each for name, each in tensors.items() if name.startswith(prefix)}


def _check_model(
    file: object, header: Header, modules: dict[str, nn.Module], saved: dict[str, Tensor]
) -> None:
    """Raises UsageError if the model's tensors and modules are not the saved ones."""
    own = dict(named_tensors(modules.items()))
    lacking = [name for name in saved if name not in own]
    lacking += [call.module for call in header.calls if call.module not in modules]
    problems = []
    if lacking:
        problems.append(f"it lacks {shortlist(lacking, 8)}")
    if extra := [name for name in own if name not in saved]:
        problems.append(f"it also has {shortlist(extra, 8)}")
    for name in (name for name in saved if name in own):
        ours, theirs = (f"{list(each[name].shape)} {each[name].dtype}" for each in (own, saved))
        if ours != theirs:
            problems.append(f"its {name} is {ours}, and the saved one {theirs}")
            break
    if problems:
        raise UsageError(
            f"this model is not like the {header.model} that {file} was saved from: "
            f"{'; '.join(problems)}. Build it as in training"
        )


@contextmanager
def _as_saved(
    modules: dict[str, nn.Module], saved: dict[str, Tensor], in_eval: list[str]
) -> Iterator[None]:
    """Gives the model the saved weights and modes, and afterwards its own again."""
    own = dict(named_tensors(modules.items()))
    before = {name: (each.detach().clone(), each.grad) for name, each in own.items()}
    modes = {path: module.training for path, module in modules.items()}
    try:
        for name, tensor in own.items():
            tensor.detach().copy_(saved[name])
            tensor.grad = None
        for path, module in modules.items():
            module.training = path not in in_eval
        yield
    finally:
        for name, tensor in own.items():
            tensor.detach().copy_(before[name][0])
            tensor.grad = before[name][1]
        for path, module in modules.items():
            module.training = modes[path]


@contextmanager
def _keeping_generators() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _run(header: Header, tensors: dict[str, Tensor], modules: dict[str, nn.Module]) -> None:
    """Repeats the saved calls, and backpropagates the saved gradients of their outputs."""
    weights = (tensor for _, tensor in named_tensors(modules.items()))
    device = next(weights, torch.empty(0)).device
    made: list[list[Tensor]] = []
    roots: dict[int, tuple[Tensor, Tensor]] = {}
    for n, call in enumerate(header.calls):
        saved = _part(tensors, f"call.{n}.")
        args, kwargs = decode(call.arguments, _inputs(call, saved, made, device))
        _set_generators(call, saved)
        with ExitStack() as stack:
            for kind, dtype in call.autocast.items():
                stack.enter_context(torch.autocast(kind, getattr(torch, dtype)))
            made.append([each for _, each in outputs_in(modules[call.module](*args, **kwargs))])
        _compare(call.module, made[-1], _part(saved, "output."))
        for number, grad in _part(saved, "grad.").items():
            output = made[-1][int(number)]
            roots[id(output)] = output, grad.to(output.device)
    # The saved gradients are totals: they already include what one output passes to another.
    for output, grad in roots.values():
        output.register_hook(partial(_replace, grad))
    if not roots:
        warn("the saved step had no backward pass, so each output is given a gradient of 1")
        roots = {id(each): (each, torch.ones_like(each)) for each in made[-1] if each.requires_grad}
    outputs, grads = zip(*roots.values(), strict=True)
    torch.autograd.backward(outputs, grads)


def _replace(saved: Tensor, arrived: Tensor) -> Tensor:
    return saved


def _inputs(
    call: SavedCall, saved: dict[str, Tensor], made: list[list[Tensor]], device: torch.device
) -> list[Tensor]:
    """A call's input tensors: earlier calls' outputs, or saved values in their saved layout."""
    inputs = []
    for k, strides in enumerate(call.strides):
        if k in call.links:
            earlier, output = call.links[k]
            inputs.append(made[earlier][output])
            continue
        values = saved[f"input.{k}"]
        is_lengths = call.on_host[k] and not all(call.on_host)
        tensor = values.new_empty_strided(
            values.shape, strides, device="cpu" if is_lengths else device
        ).copy_(values)
        # A copy of the leaf, as the module may change its input in place.
        inputs.append(tensor.requires_grad_().clone() if call.needs_grad[k] else tensor)
    return inputs


def _set_generators(call: SavedCall, saved: dict[str, Tensor]) -> None:
    torch.set_rng_state(saved["random.cpu"].clone())
    if "random.cuda" in saved and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(saved["random.cuda"].clone())
    version, numbers, gauss = call.python_random
    random.setstate((version, tuple(numbers), gauss))
    np.random.set_state(tuple(call.numpy_random))


def _compare(path: str, outputs: list[Tensor], saved: dict[str, Tensor]) -> None:
    """Raises if the outputs have other shapes, and warns if they have other values."""
    for number, expected in saved.items():
        k = int(number)
        if k >= len(outputs) or outputs[k].shape != expected.shape:
            found = [list(each.shape) for each in outputs]
            raise UsageError(
                f"this model is not like the saved one: output {k} of {path!r} had the shape "
                f"{list(expected.shape)}, and its outputs now have {found}"
            )
        actual = outputs[k].detach().to(expected)
        differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
        if differs.any():
            largest = (actual[differs].double() - expected[differs].double()).abs().max()
            warn(
                f"output {k} of {path!r} differs from the saved one, by up to {largest:.3g}, so "
                "these are not exactly that step's gradients. The model's code, the device, or "
                "state that is kept outside its parameters and buffers is not the same"
            )
            return

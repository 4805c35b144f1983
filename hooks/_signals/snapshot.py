"""The Python state and the random generators that a custom backward can reach, to be put back."""

import operator
import random
import types
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# `ctx.cell.buffer.stack` is six steps from `ctx`, since each object's `__dict__` is one too.
_DEPTH = 8
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
_CONTAINERS = (dict, list, set, deque, tuple)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Snapshot:
    """Covers the default generators, and what `ctx`, its Function and the backward's names hold."""

    def __init__(self, context: object, function: type, devices: Iterable[torch.device]) -> None:
        self._undo: list[Callable[[], object]] = []
        self._remember_default_generators(devices)
        level = [vars(context), *self._remember_attributes(function), *_named_by(function)]
        seen: dict[int, object] = {}
        for _ in range(_DEPTH):
            level, parents = [], level
            for value in parents:
                if id(value) not in seen:
                    seen[id(value)] = value
                    level += self._remember(value)

    def restore(self) -> None:
        """Puts back all that has changed."""
        for undo in self._undo:
            undo()

    def _remember_default_generators(self, devices: Iterable[torch.device]) -> None:
        self._undo.append(partial(random.setstate, random.getstate()))
        self._undo.append(partial(np.random.set_state, np.random.get_state(legacy=False)))
        self._undo.append(partial(torch.set_rng_state, torch.get_rng_state()))
        for device in devices:
            if device.type not in ("cpu", "meta"):
                module = torch.get_device_module(device.type)
                self._undo.append(
                    partial(module.set_rng_state, module.get_rng_state(device), device)
                )

    def _remember_attributes(self, function: type) -> list[Any]:
        """Notes the data on the Function's class, such as a counter, and returns it."""
        values = []
        for name, value in vars(function).items():
            if not name.startswith("__") and not callable(value):
                self._undo.append(partial(_restore_attribute, function, name, value))
                values.append(value)
        return values

    def _remember(self, value: Any) -> list[Any]:
        """Notes the state of one object, and returns the objects that it holds."""
        if isinstance(value, _CONTAINERS):
            contents = _contents(value)
            self._undo.append(partial(_restore_contents, value, contents))
            return contents
        if isinstance(value, _GENERATORS):
            self._undo.append(_generator_undo(value))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, Tensor):
            if value.is_leaf and value.requires_grad:
                self._undo.append(partial(_restore_attribute, value, "grad", value.grad))
        elif not isinstance(value, _CODE) and hasattr(value, "__dict__"):
            return [vars(value)]
        return []


def _named_by(function: Any) -> list[Any]:
    """The containers, generators, tensors and modules among the backward's globals and closure."""
    backward = function.backward
    while hasattr(backward, "__wrapped__"):  # `once_differentiable` and `custom_bwd`
        backward = backward.__wrapped__
    if not isinstance(backward, types.FunctionType):
        return []
    values = [backward.__globals__.get(name) for name in backward.__code__.co_names]
    for cell in backward.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    # Not any object: a logger, say, leads to state that other threads are changing.
    kinds = (*_CONTAINERS, *_GENERATORS, np.ndarray, Tensor, nn.Module)
    return [value for value in values if isinstance(value, kinds)]


def _generator_undo(generator: Any) -> Callable[[], object]:
    """What sets a generator back to where it is now."""
    if isinstance(generator, random.SystemRandom):  # it has no state
        return lambda: None
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    return partial(generator.set_state, generator.get_state())


def _contents(container: Any) -> list[Any]:
    """A container's items. Of a dict: its keys, and then its values."""
    if isinstance(container, dict):
        return [*container.keys(), *container.values()]
    return list(container)


def _restore_contents(container: Any, contents: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _restore_attribute(owner: object, name: str, value: object) -> None:
    if getattr(owner, name, None) is not value:
        setattr(owner, name, value)

"""Gives the copy of a graph the random numbers that the real one drew, from generators of its own.

Most backends call torch's random operations, as eager code does. Inductor draws one seed for each
operation, and computes each element from the seed and its index, with the Philox generator.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._base import private_compiler as dynamo
from .._base.private_nodes import OperationMode

_aten = torch.ops.aten
_DROPOUT = inspect.signature(functional.dropout)
_UNIFORM = (_aten.rand.default, _aten.rand_like.default)
_NORMAL = (_aten.randn.default, _aten.randn_like.default)
_WORD = 0xFFFFFFFF
_SEEDS = 1 << 16  # more than a graph has random operations


class CannotDraw(Exception):
    """A random operation takes no generator, so it would use up the script's numbers."""


def generator_states(devices: Iterable[torch.device]) -> dict[torch.device, Tensor]:
    """The states of the default generators, as they are now."""
    return {
        device: torch.get_rng_state() if device.type == "cpu" else torch.cuda.get_rng_state(device)
        for device in devices
        if device.type in ("cpu", "cuda")
    }


class Draws(OperationMode):
    """While it is entered, random operations draw from its generators."""

    def __init__(self, states: dict[torch.device, Tensor], like_inductor: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._states, self._like_inductor = states, like_inductor
        self._generators: dict[torch.device, torch.Generator] = {}
        self._seeds: dict[torch.device, tuple[Tensor, itertools.count[int]]] = {}
        self.count = 0
        """How many operations have drawn."""

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls one operation of a graph."""
        if self._like_inductor and function is functional.dropout:
            given = _DROPOUT.bind(*args, **kwargs)
            given.apply_defaults()
            x, probability, training, is_in_place = given.args
            if training and 0 < probability < 1:
                mask = next(self._uniforms(x)) > probability
                dropped = mask * x * (1 / (1 - probability))
                return x.copy_(dropped) if is_in_place else dropped
        with self:
            return function(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if not is_random or dynamo.argument_of(func, "dropout_p", args, kwargs) == 0:
            return func(*args, **kwargs)
        self.count += 1
        tensors = (each.device for each in args if isinstance(each, Tensor))
        device = torch.empty(0, device=kwargs.get("device") or next(tensors, "cpu")).device
        generator, overload = self._generator(device), dynamo.with_generator(func)
        if func is _aten.native_dropout.default and device.type != "cpu":
            return dynamo.fused_dropout(args[0], 1 - args[1], generator)
        if overload is None:
            raise CannotDraw(func.__name__)
        if not (self._like_inductor and func in _UNIFORM + _NORMAL):
            return overload(*args, **kwargs | {"generator": generator})
        result = overload(*args, **kwargs | {"generator": generator.clone_state()})
        if func in _UNIFORM:
            return result.copy_(next(self._uniforms(result)))
        a, b = (1 - each if result.is_cpu else each for each in self._uniforms(result))
        return result.copy_((-2 * a.log()).sqrt() * (2 * math.pi * b).cos())  # Box-Muller

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._states:
            raise CannotDraw(f"a random operation on {device}")
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).set_state(self._states[device])
        return self._generators[device]

    def _uniforms(self, like: Tensor) -> Iterator[Tensor]:
        """Two tensors of uniform numbers, from inductor's next seed. `rand` gives the first."""
        device = like.device
        if device not in self._seeds:
            limits, generator = torch.iinfo(torch.int64), self._generator(device).clone_state()
            options: Any = {"generator": generator, "device": device}
            seeds = torch.randint(limits.min, limits.max, (_SEEDS,), **options)
            self._seeds[device] = seeds, itertools.count()
        seeds, numbers = self._seeds[device]
        seed, index = seeds[next(numbers)], torch.arange(like.numel(), device=device)
        for bits in _philox(index, seed & _WORD, 0 if like.is_cpu else seed >> 32):
            bits = bits & (_WORD >> 1) if like.is_cpu else torch.minimum(bits, _WORD - bits)
            yield (bits.float() * 4.6566127342e-10).view(like.shape)


def _philox(counter: Tensor, low_key: Tensor, high_key: Tensor | int) -> tuple[Tensor, Tensor]:
    """The first two words of Philox4x32-10. Each 32-bit word is held in an int64."""
    a, b, c, d = counter, *[torch.zeros_like(counter)] * 3
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = ((right >> 32) ^ b ^ low_key) & _WORD, ((left >> 32) ^ d ^ high_key) & _WORD
        b, d = right, left  # only their low words count
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return a, b & _WORD

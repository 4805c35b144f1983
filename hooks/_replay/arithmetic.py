"""The quickest way to do the replay's few operations, which depends on the size and the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.private import onednn_linear, onednn_pack, readable

# In multiplications. oneDNN's products were twice as fast as MKL's, but take 15 µs to start.
_WORTH_ONEDNN = 1 << 20
# Below this, a timestep's time goes into starting operations, and numpy starts them 3 times faster.
_WORTH_TORCH = 1 << 16


def _suits_onednn(x: Tensor, multiplications: int) -> bool:
    return (
        multiplications >= _WORTH_ONEDNN
        and x.dtype == torch.float32
        and readable(x)
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )


def _gapless(weight: Tensor) -> Tensor:
    """Given a slice of a wider matrix as its weight, oneDNN is a thousand times slower."""
    return weight if weight.t().is_contiguous() else weight.contiguous()


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, plus: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias + plus`."""
    if _suits_onednn(x, x.numel() * len(weight)):
        return onednn_linear(x, _gapless(weight), bias, plus)
    product = torch.nn.functional.linear(x, weight, bias)
    return product if plus is None else product.add_(plus)


def tanh(x: Tensor) -> Tensor:
    """numpy's was 5 times as fast as torch's on one thread."""
    return torch.from_numpy(np.tanh(x.numpy())) if readable(x) else x.tanh()


class Steps:
    """Operations on one timestep's `[samples, features]`, for a loop over timesteps."""

    def __init__(self, recurrent: Tensor, samples: int, steps: int) -> None:
        self._weight, self._packed = recurrent, None
        if _suits_onednn(recurrent, samples * recurrent.numel()):
            many = steps * samples > 1000  # packing costs about as much as a product of 100 rows
            weight = _gapless(recurrent.t())
            self._packed = onednn_pack(weight, samples) if many else weight

    @staticmethod
    def each(values: Tensor) -> Any:
        return values.unbind()

    @staticmethod
    def one(value: Tensor) -> Any:
        return value

    def act(self, function: Any) -> Callable[[int, Any], Any] | None:
        return function  # type: ignore[no-any-return]

    @staticmethod
    def add_times(total: Any, a: Any, b: Any) -> None:
        total.addcmul_(a, b)

    @staticmethod
    def sum_times(base: Any, a: Any, b: Any, out: Any) -> None:
        torch.addcmul(base, a, b, out=out)

    def add_product(self, total: Any, gates: Any) -> None:
        """`total += gates @ weight_hh`."""
        if self._packed is None:
            total.addmm_(gates, self._weight)
        else:
            total += onednn_linear(gates, self._packed, None, None)


class SmallSteps(Steps):
    def __init__(self, recurrent: Tensor) -> None:
        self._matrix = recurrent.detach().numpy()

    @staticmethod
    def each(values: Tensor) -> Any:
        return values.numpy()

    @staticmethod
    def one(value: Tensor) -> Any:
        return value.numpy()

    def act(self, function: Any) -> Callable[[int, Any], Any] | None:
        if isinstance(function, Bounds):
            low, high = (np.array(b, self._matrix.dtype) for b in (function.low, function.high))
            return lambda _, grad: np.minimum(np.maximum(grad, low, out=grad), high, out=grad)
        return function and (lambda t, grad: function(t, torch.from_numpy(grad)))

    @staticmethod
    def add_times(total: Any, a: Any, b: Any) -> None:
        total += a * b

    @staticmethod
    def sum_times(base: Any, a: Any, b: Any, out: Any) -> None:
        np.add(base, a * b, out)

    def add_product(self, total: Any, gates: Any) -> None:
        total += gates.dot(self._matrix)


class Bounds:
    """A plain clamp, which the scan can do in one operation."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def __call__(self, t: int, grad: Tensor) -> None:
        grad.clamp_(self.low, self.high)


def steps_for(recurrent: Tensor, samples: int, steps: int) -> Steps:
    if steps > 1 and samples * recurrent.numel() < _WORTH_TORCH and readable(recurrent):
        return SmallSteps(recurrent)
    return Steps(recurrent, samples, steps)

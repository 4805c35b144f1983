"""The operations that the scan repeats at every timestep, in torch or, when small, in numpy."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._base.devices import as_array
from .._base.private import readable
from .arithmetic import Bounds, RepeatedProduct, matmul

Array: TypeAlias = Any
"""A tensor or a numpy array, as the `TimestepOps` in use prefers."""
GradientHook: TypeAlias = Callable[[int, Array], object]
"""Called with a timestep and its gradient `[samples, features]`, which it changes in place."""
GradientHooks: TypeAlias = Mapping[str, GradientHook]
"""The hook of each signal that a rule acts on."""

# In multiplications. Below this, a timestep's time goes into starting operations, and numpy starts
# them 3 times faster.
_WORTH_TORCH = 1 << 16


class TimestepOps:
    """Operations on one timestep's `[samples, features]`, for one layer's weights, in torch."""

    def __init__(
        self, weight_hh: Tensor, weight_hr: Tensor | None, samples: int, steps: int
    ) -> None:
        self._weight_hr: Array = weight_hr
        self._recurrent = RepeatedProduct(weight_hh, samples, steps)

    def view(self, tensor: Tensor) -> Array:
        """The tensor as an array that shares its memory."""
        return tensor

    def unbind(self, tensor: Tensor) -> Array:
        """A view of each timestep of `[steps, ...]`, in a sequence that can be sliced."""
        return tensor.unbind()

    def adapt(self, hook: GradientHook | None) -> GradientHook | None:
        """Turns a hook that takes tensors into one that takes these arrays."""
        return hook

    def addcmul_(self, total: Array, a: Array, b: Array) -> None:
        """`total += a * b`."""
        total.addcmul_(a, b)

    def addcmul(self, base: Array, a: Array, b: Array, out: Array) -> None:
        """`out[...] = base + a * b`."""
        torch.addcmul(base, a, b, out=out)

    def unproject(self, dh: Array) -> Array:
        """`dh @ weight_hr`, the gradient of `h` before its projection."""
        return matmul(dh, self._weight_hr)

    def add_recurrent(self, total: Array, gates: Array) -> None:
        """`total += gates @ weight_hh`, which carries a gradient one timestep back."""
        self._recurrent.add_to(total, gates)


class NumpyOps(TimestepOps):
    """The same operations on numpy views, for small layers on the CPU."""

    def __init__(self, weight_hh: Tensor, weight_hr: Tensor | None) -> None:
        self._weight_hh = as_array(weight_hh)
        self._weight_hr = None if weight_hr is None else as_array(weight_hr)

    def view(self, tensor: Tensor) -> Array:
        return as_array(tensor)

    def unbind(self, tensor: Tensor) -> Array:
        return as_array(tensor)

    def adapt(self, hook: GradientHook | None) -> GradientHook | None:
        if hook is None:
            return None
        if isinstance(hook, Bounds):
            low = np.array(hook.low, self._weight_hh.dtype)
            high = np.array(hook.high, self._weight_hh.dtype)
            return lambda _, grad: np.minimum(np.maximum(grad, low, out=grad), high, out=grad)
        return lambda t, grad: hook(t, torch.from_numpy(grad))

    def addcmul_(self, total: Array, a: Array, b: Array) -> None:
        total += a * b

    def addcmul(self, base: Array, a: Array, b: Array, out: Array) -> None:
        np.add(base, a * b, out)

    def unproject(self, dh: Array) -> Array:
        return dh @ self._weight_hr

    def add_recurrent(self, total: Array, gates: Array) -> None:
        total += gates.dot(self._weight_hh)


def choose_ops(
    weight_hh: Tensor, weight_hr: Tensor | None, samples: int, steps: int
) -> TimestepOps:
    """The quicker operations for a layer of this size, on its device."""
    if steps > 1 and samples * weight_hh.numel() < _WORTH_TORCH and readable(weight_hh):
        return NumpyOps(weight_hh, weight_hr)
    return TimestepOps(weight_hh, weight_hr, samples, steps)

"""The replay's matrix products and `tanh`, done the quickest way that keeps full precision."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.devices import as_array
from .._base.private import onednn_linear, onednn_pack, readable

# In multiplications. oneDNN's products were twice as fast as MKL's, but take 15 µs to start.
_WORTH_ONEDNN = 1 << 20
# In rows. Packing a weight for oneDNN costs about as much as a product of 100 rows.
_WORTH_PACKING = 1000
# A fading gradient below this gives subnormal products, 100 times slower on some processors.
_NEGLIGIBLE = 1e-35


def rounds_products(x: Tensor) -> bool:
    """True if the user lets torch round a tensor like `x` to TF32 or bfloat16 in a product.

    We then multiply in float64, which the setting does not touch. The setting is shared by all
    threads, so switching it off for a moment would change the user's own products.
    """
    if x.dtype != torch.float32:
        return False
    # Unlike `allow_tf32` and `get_float32_matmul_precision`, these two reflect both of torch's
    # precision APIs, and do not raise when the user has mixed them.
    backends: Any = torch.backends
    if x.is_cuda:
        return backends.cuda.matmul.fp32_precision not in ("none", "ieee")
    if x.is_cpu:
        return backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")
    return False


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, in full precision."""
    if rounds_products(left):
        return (left.double() @ right.double()).float()
    return left @ right


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, plus: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias + plus`, in full precision."""
    if rounds_products(x):
        if bias is not None:
            bias = bias.double()
        product = torch.nn.functional.linear(x.double(), weight.double(), bias).float()
    elif _suits_onednn(x, x.numel() * len(weight)):
        return onednn_linear(x, _gapless(weight), bias, plus)
    else:
        product = torch.nn.functional.linear(x, weight, bias)
    if plus is not None:
        product.add_(plus)
    return product


def tanh(x: Tensor) -> Tensor:
    """`x.tanh()`. On the CPU it uses numpy's, which was 5 times as fast on one thread."""
    if readable(x):
        return torch.from_numpy(np.tanh(as_array(x)))
    return x.tanh()


def linear_recurrence_(values: Tensor, factors: Tensor, reverse: bool) -> None:
    """`values[t] += factors[t] * values[t - 1]` for each t in turn, in 3 log2(steps) operations.

    With `reverse` it runs down from the last t, and takes `values[t + 1]`. It overwrites `factors`
    with products of many of them, which need the range of float64.
    """
    steps = len(values)

    def pairs(first: int, span: int) -> list[slice]:
        """Every other span's last timestep from `first` on, and the one `span` before each."""
        late = range(first, steps, 2 * span)
        start, back = (steps - 1 - late[-1], span) if reverse else (first, -span)
        ends = start + late[-1] - first + 1
        return [slice(start + shift, ends + shift, 2 * span) for shift in (0, back)]

    spans = [1 << level for level in range(steps.bit_length() - 1)]
    for span in spans:  # joins neighbouring spans in pairs, into the last timestep of each pair
        late, early = pairs(2 * span - 1, span)
        values[late].addcmul_(factors[late], values[early])
        if span != spans[-1]:
            factors[late].mul_(factors[early])
    for span in reversed(spans):  # completes each span that follows a complete timestep
        if 3 * span <= steps:
            late, early = pairs(3 * span - 1, span)
            values[late].addcmul_(factors[late], values[early])


class RepeatedProduct:
    """Multiplies by one matrix at each of `steps` timesteps, with the matrix prepared once."""

    def __init__(self, matrix: Tensor, samples: int, steps: int) -> None:
        self._in_float64 = rounds_products(matrix)
        self._in_onednn = not self._in_float64 and _suits_onednn(matrix, samples * matrix.numel())
        if self._in_float64:
            matrix = matrix.double()
        elif self._in_onednn:
            matrix = _gapless(matrix.t())
            if steps * samples > _WORTH_PACKING:
                matrix = onednn_pack(matrix, samples)
        self._matrix = matrix

    def add_to(self, total: Tensor, rows: Tensor) -> None:
        """`total += rows @ matrix`, in full precision."""
        if self._in_float64:
            total += rows.double() @ self._matrix
        elif self._in_onednn:
            total += onednn_linear(torch.hardshrink(rows, _NEGLIGIBLE), self._matrix, None, None)
        else:
            total.addmm_(rows, self._matrix)


class Bounds:
    """A rule that only clamps. The scan knows this type, and can apply it without calling torch."""

    def __init__(self, low: float, high: float) -> None:
        self.low = low
        self.high = high

    def __call__(self, t: int, grad: Tensor) -> None:
        grad.clamp_(self.low, self.high)


def _suits_onednn(x: Tensor, multiplications: int) -> bool:
    """True if oneDNN can do a product of this size with `x`, and is worth starting."""
    return (
        multiplications >= _WORTH_ONEDNN
        and x.dtype == torch.float32
        and readable(x)
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )


def _gapless(weight: Tensor) -> Tensor:
    """The weight in one block of memory. On a slice, oneDNN is a thousand times slower."""
    if weight.t().is_contiguous():
        return weight
    return weight.contiguous()

"""Finds the first non-finite element, or else the largest, in each tensor of the boundary."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.devices import with_float64
from .boundary import ReachedCall

_MOST_LISTED = 32


class _Searched(NamedTuple):
    """Which tensor a search result is for."""

    side: str
    module: str
    number: int
    call: int
    """The call's index among that module's outermost calls in the step."""
    order: int
    """The call's index among all outermost calls in the step."""
    shape: tuple[int, ...]
    is_floating: bool


class Extremes:
    """Starts the searches on the tensors' devices. Copy `results` to the host for `describe`."""

    def __init__(self, model_calls: Iterable[ReachedCall]) -> None:
        self._searched: list[_Searched] = []
        self.results: list[Tensor] = []
        calls: dict[str, int] = {}
        for order, (call, grads) in enumerate(model_calls):
            count = calls[call.path] = calls.get(call.path, -1) + 1
            for side, tensors in (("inputs", call.inputs()), ("output_gradients", grads)):
                for number, tensor in tensors.items():
                    if tensor.numel() and tensor.layout is torch.strided:
                        where = side, call.path, number, count, order
                        self._searched.append(
                            _Searched(*where, tensor.shape, tensor.is_floating_point())
                        )
                        self.results.append(_search(tensor))

    def describe(self, results: list[Tensor], scale: float | None) -> dict[str, list[Any]]:
        """An entry for each input and output. Of a module's many calls, the worst is given."""
        worst: dict[tuple[str, str, int], tuple[float, dict[str, Any]]] = {}
        for searched, result in zip(self._searched, results, strict=True):
            position, value, mean, nonfinite = result.tolist()
            size = math.inf if math.isnan(value) else abs(value)
            key, is_gradient = searched[:3], searched.side == "output_gradients"
            # A NaN spreads forwards through the inputs, and backwards through the gradients.
            if key not in worst or size > worst[key][0] or (is_gradient and size == math.inf):
                unit = scale if is_gradient and scale else 1.0
                worst[key] = size, _entry(searched, int(position), value / unit, mean / unit)
                worst[key][1]["nonfinite"] = int(nonfinite)
        found: dict[str, list[Any]] = {"inputs": [], "output_gradients": []}
        for (side, _, _), (_, entry) in sorted(worst.items(), key=lambda x: x[1][0] < math.inf):
            found[side].append(entry)
        return {side: entries[:_MOST_LISTED] for side, entries in found.items()}


def _search(tensor: Tensor) -> Tensor:
    """The position and value of the element, the mean finite size, and how many are not finite."""
    flat = tensor.reshape(-1)
    if flat.is_complex():
        flat = flat.abs()
    if not flat.is_floating_point():
        flat = flat.to(torch.float32)
    sizes = flat.abs()
    position = sizes.nan_to_num(math.inf, math.inf).argmax().reshape(1)
    mean = sizes.nan_to_num(0.0, 0.0).mean(dtype=torch.promote_types(flat.dtype, torch.float32))
    nonfinite = (~sizes.isfinite()).sum().reshape(1)
    parts = (position, flat.index_select(0, position), mean.reshape(1), nonfinite)
    return torch.cat([with_float64(part).to(torch.float64) for part in parts])


def _entry(searched: _Searched, position: int, value: float, mean: float) -> dict[str, Any]:
    is_finite = math.isfinite(value)
    return {
        "module": searched.module,
        "call": searched.call,
        "order": searched.order,
        "number": searched.number,
        "shape": list(searched.shape),
        "index": [int(k) for k in np.unravel_index(position, searched.shape)],
        "floating": searched.is_floating,
        "finite": is_finite,
        "value": value if is_finite else str(value),
        "mean_abs": mean if math.isfinite(mean) else None,
    }

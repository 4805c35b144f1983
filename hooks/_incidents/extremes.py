"""Finds the first non-finite element, or else the largest, in each tensor of the boundary."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.devices import with_float64
from .boundary import ReachedCall

_MOST_LISTED = 32


class Extremes:
    """Starts the searches on the tensors' devices. Copy `results` to the host for `describe`."""

    def __init__(self, model_calls: Iterable[ReachedCall]) -> None:
        self._searched: list[tuple[str, dict[str, Any], bool]] = []
        """For each result: its side, the start of its entry, and whether it is floating point."""
        self.results: list[Tensor] = []
        calls: dict[str, int] = {}
        for order, (call, grads) in enumerate(model_calls):
            # `call` counts the module's own outermost calls in the step, and `order` everyone's.
            calls[call.path] = calls.get(call.path, -1) + 1
            which_call = {"module": call.path, "call": calls[call.path], "order": order}
            for side, tensors in (("inputs", call.inputs()), ("output_gradients", grads)):
                for number, tensor in tensors.items():
                    if tensor.numel() and tensor.layout is torch.strided:
                        where = {**which_call, "number": number, "shape": list(tensor.shape)}
                        self._searched.append((side, where, tensor.is_floating_point()))
                        self.results.append(_search(tensor))

    def describe(self, results: list[Tensor], scale: float | None) -> dict[str, list[Any]]:
        """An entry for each input and output. Of a module's many calls, the worst is given."""
        worst: dict[tuple[str, str, int], tuple[float, dict[str, Any]]] = {}
        for (side, where, is_floating), result in zip(self._searched, results, strict=True):
            position, value, mean, nonfinite = result.tolist()
            size = math.inf if math.isnan(value) else abs(value)
            key, is_gradient = (side, where["module"], where["number"]), side == "output_gradients"
            # A NaN spreads forwards through the inputs, and backwards through the gradients.
            if key not in worst or size > worst[key][0] or (is_gradient and size == math.inf):
                if is_gradient and scale:
                    value, mean = value / scale, mean / scale
                element = {
                    "index": [int(k) for k in np.unravel_index(int(position), where["shape"])],
                    "floating": is_floating,
                    "finite": math.isfinite(value),
                    "value": value if math.isfinite(value) else str(value),
                    "mean_abs": mean if math.isfinite(mean) else None,
                    "nonfinite": int(nonfinite),
                }
                worst[key] = size, where | element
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

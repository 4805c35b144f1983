"""The few numbers that are taken at every step: the loss, and the norm of the gradient."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._base.devices import with_float64
from .._base.options import Scale
from .._base.private import local_part, norms_of
from .._graph.backward import BackwardPass
from .._recording.readback import host_float

Number: TypeAlias = float | Tensor | None
"""A tensor is one number that is still on its device."""
_SAFE_IN_FLOAT32 = (1e-15, 1e18)  # outside this, the squares underflow or overflow


class Reading(NamedTuple):
    """One step's numbers, with the loss scale divided out."""

    loss: float | None
    total_norm: float | None
    """Of the parameters' `.grad` after the pass: accumulated, and all-reduced under DDP."""
    own_norm: float | None
    """Of what this pass alone computed on this rank."""
    scale: float | None

    @classmethod
    def of(cls, numbers: list[Any]) -> "Reading":
        """From what `Gauge.read` gave, once it is on the host."""
        loss, total, own, scale = (_as_float(number) for number in numbers)
        if scale is not None:
            loss, total, own = (_unscaled(number, scale) for number in (loss, total, own))
        if own is None:
            own = total
        return cls(loss, own if total is None else total, own, scale)


def _as_float(number: Number) -> float | None:
    if isinstance(number, Tensor):
        return host_float(number)
    return number


def _unscaled(number: float | None, scale: float) -> float | None:
    if number is None:
        return None
    return number / scale if scale else math.nan


class Gauge:
    """Measures one backward pass. Call it with each parameter's gradient to get `own_norm`."""

    def __init__(self, scale: Scale) -> None:
        self.scale = scale
        self._own: list[Number] = []

    def __call__(self, grad: Tensor) -> None:
        self._own.append(norm([grad]))

    def read(self, backward: BackwardPass, parameters: Iterable[Tensor]) -> list[Number]:
        """The arguments of `Reading.of`, of which some may be on a device."""
        total = None
        if backward.is_complete:  # `autograd.grad` leaves `.grad` as it was
            grads = [each.grad for each in parameters if each.is_leaf]
            total = norm([grad for grad in grads if grad is not None])
        return [_loss(backward), total, _combined(self._own), self.scale]


def _loss(backward: BackwardPass) -> Tensor | None:
    """The scalar that backward was called on, if it was called on one."""
    if len(backward.outputs) != 1:
        return None
    root = backward.outputs[0]
    if not isinstance(root, Tensor) or root.numel() != 1 or not root.is_floating_point():
        return None
    return local_part(root.detach())


def norm(grads: list[Tensor]) -> Number:
    """The norm of all the gradients together, right at any size. None if there are none."""
    if (quick := _quick_norm(grads)) is not None:
        return quick
    by_device: dict[torch.device, list[Tensor]] = {}
    for grad in map(_dense_values, map(Tensor.detach, grads)):
        by_device.setdefault(grad.device, []).append(grad)
    return _combined([_norm_on_device(some) for some in by_device.values()])


def _quick_norm(grads: list[Tensor]) -> float | None:
    """The norm of ordinary float32 gradients on the CPU, unless their squares leave its range."""
    for grad in grads:
        is_plain = type(grad) is Tensor and grad.layout is torch.strided and not grad.requires_grad
        if not (is_plain and grad.is_cpu and grad.dtype is torch.float32):
            return None
    if not grads:
        return None
    quick = math.hypot(*map(host_float, norms_of(grads, None)))
    if _SAFE_IN_FLOAT32[0] < quick < _SAFE_IN_FLOAT32[1] or math.isnan(quick):
        return quick
    return None


def _dense_values(grad: Tensor) -> Tensor:
    grad = local_part(grad)
    if grad.layout is not torch.strided:
        grad = grad.to_sparse().coalesce().values()
    return torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad


def _norm_on_device(grads: list[Tensor]) -> Number:
    if not grads[0].is_cpu:
        has_float64 = not with_float64(grads[0].new_empty(0)).is_cpu
        return _combined([*norms_of(grads, torch.float64 if has_float64 else torch.float32)])
    if (quick := _quick_norm(grads)) is not None:
        return quick
    return math.hypot(*map(_careful_norm, grads))


def _careful_norm(grad: Tensor) -> float:
    if not grad.numel():
        return 0.0
    peak = host_float(grad.abs().amax())
    if not 0 < peak < math.inf:
        return peak
    return peak * host_float((grad.to(torch.float64) / peak).norm())


def _combined(norms: list[Number]) -> Number:
    """The norm of several parts, from the norm of each."""
    tensors = [each for each in norms if isinstance(each, Tensor)]
    floats = [each for each in norms if isinstance(each, float)]
    if not tensors:
        return math.hypot(*floats) if floats else None
    first = tensors[0]
    parts = [
        each if each.device == first.device else each.to(first.device, non_blocking=True)
        for each in tensors
    ]
    parts += [first.new_full((), each) for each in floats]
    return parts[0] if len(parts) == 1 else torch.stack(parts).norm()

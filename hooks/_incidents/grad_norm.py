"""Measures the loss and the global gradient norm at every step, without overflow."""

import math
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._base.devices import widest_float
from .._base.options import Scale
from .._base.private import local_part, norms_of
from .._base.private_kernels import when_engine_is_done
from .._recording.copy_queue import host_float

Norms: TypeAlias = list[float | Tensor]
"""The norms of the parts of a gradient. A tensor is one number that is still on its device."""
_SAFE_IN_FLOAT32 = (1e-15, 1e18)  # outside this, the squares underflow or overflow
_MOST_ELEMENTS_HELD = 1 << 24


class StepMetrics(NamedTuple):
    """One step's loss and gradient norms, with the loss scale divided out."""

    loss: float | None
    total_norm: float | None
    """The norm of `.grad` after the pass: accumulated, and all-reduced under DDP."""
    own_norm: float | None
    """The norm of what this pass alone computed on this rank."""
    scale: float | None

    @classmethod
    def of(cls, numbers: list[Any]) -> "StepMetrics":
        """Builds the metrics from the result of `GradNormMeter.read`, once copied to the CPU."""
        loss, scale = (host_float(n) if isinstance(n, Tensor) else n for n in numbers[:2])
        norms: tuple[list[float], list[float]] = [], []
        for kinds, values in zip(numbers[2::2], numbers[3::2], strict=True):
            listed = values.tolist() if isinstance(values, Tensor) else values
            for is_own, value in zip(kinds, listed, strict=True):
                norms[is_own].append(value)
        total, own = (_combined(parts) for parts in norms)
        if scale is not None:
            loss, total, own = (_unscaled(number, scale) for number in (loss, total, own))
        if own is None:
            own = total
        return cls(loss, own if total is None else total, own, scale)


def _combined(norms: list[float]) -> float | None:
    if any(map(math.isnan, norms)):
        return math.nan  # `hypot` would let an infinity hide it
    return math.hypot(*norms) if norms else None


def _unscaled(number: float | None, scale: float) -> float | None:
    if number is None:
        return None
    return number / scale if scale else math.nan


class GradNormMeter:
    """Measures one backward pass. Call it with each parameter's gradient to get `own_norm`."""

    def __init__(self, scale: Scale, can_hold: bool) -> None:
        """`can_hold`: nothing changes or frees a gradient before the engine has run every node."""
        self.scale, self._can_hold = scale, can_hold
        self._own: Norms = []
        self._held: list[Tensor] = []
        self._elements_held = 0

    def __call__(self, grad: Tensor) -> None:
        if grad.is_cpu or not self._can_hold:
            self._own += norms([grad])
            return
        # On a GPU, hold the gradients so that one kernel launch measures many. Our callback runs
        # before DDP's, which overwrites them with the average across ranks.
        if not self._held:
            when_engine_is_done(self._measure_held)
        self._held.append(grad.data)  # a reference to `grad` would make autograd copy it
        self._elements_held += grad.numel()
        if self._elements_held > _MOST_ELEMENTS_HELD:
            self._measure_held()

    def _measure_held(self) -> None:
        held, self._held, self._elements_held = self._held, [], 0
        self._own += norms(held)

    def read(self, loss: Tensor | None, grads: list[Tensor]) -> list[Any]:
        """Returns `[loss, scale, flags, norms, flags, norms, ...]` for `StepMetrics.of`.

        Each device has one pair. A flag is True if its norm belongs to `own_norm`. The norms are
        stacked, so that they take one copy to the CPU.
        """
        total = norms(grads)
        by_device: dict[torch.device | None, tuple[list[bool], list[Any]]] = {}
        for is_own, parts in ((False, total), (True, self._own)):
            for part in parts:
                kinds, values = by_device.setdefault(getattr(part, "device", None), ([], []))
                kinds.append(is_own)
                values.append(part)
        numbers = [loss, self.scale]
        for device, (kinds, values) in by_device.items():
            if device is None or device.type != "meta":
                numbers += [kinds, values if device is None else torch.stack(values)]  # type: ignore[list-item]
        return numbers


def norms(grads: list[Tensor]) -> Norms:
    """Returns partial norms, without overflow. Their L2 norm is the norm of all the gradients."""
    if (quick := host_norm(grads)) is not None:
        return [quick]
    by_device: dict[torch.device, list[Tensor]] = {}
    for grad in map(_dense_values, map(Tensor.detach, grads)):
        by_device.setdefault(grad.device, []).append(grad)
    found: Norms = []
    for device, some in by_device.items():
        if device.type == "cpu":
            quick = host_norm(some)
            found += map(_careful_norm, some) if quick is None else [quick]
        else:
            found += norms_of(some, dtype=widest_float(device))
    return found


def host_norm(grads: list[Tensor]) -> float | None:
    """The fast path for dense float32 CPU gradients. None for others, or on over- or underflow."""
    for grad in grads:
        is_plain = type(grad) is Tensor and grad.layout is torch.strided and not grad.requires_grad
        if not (is_plain and grad.is_cpu and grad.dtype is torch.float32):
            return None
    if not grads:
        return None
    quick = math.hypot(*map(Tensor.tolist, norms_of(grads)))  # type: ignore[arg-type]
    if _SAFE_IN_FLOAT32[0] < quick < _SAFE_IN_FLOAT32[1] or math.isnan(quick):
        return quick
    return None


def _dense_values(grad: Tensor) -> Tensor:
    grad = local_part(grad)
    if grad.layout is not torch.strided:
        grad = grad.to_sparse().coalesce().values()
    return torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad


def _careful_norm(grad: Tensor) -> float:
    if not grad.numel():
        return 0.0
    peak = host_float(grad.abs().amax())
    if not 0 < peak < math.inf:
        return peak
    return peak * host_float((grad.to(torch.float64) / peak).norm())

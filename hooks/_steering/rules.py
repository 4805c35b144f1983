"""The rules that `steer` takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from sidecar.terms.signals import groups_of, matches, parse_signals

from .._base.options import Names, site_patterns

_STEERABLE = frozenset({"state", "gates", "inputs"})


@dataclass(frozen=True, slots=True)
class At:
    """Where a rule is being applied."""

    t: int
    site: str
    signal: str
    module: nn.Module | None
    inputs: tuple[Any, ...] = field(repr=False)
    """The arguments of that call, as they were."""
    output: Any = field(repr=False)


@dataclass(frozen=True, eq=False)
class Rule:
    """Made by `clamp`, `clip_norm`, `rule`, `surrogate` or `route`, and given to `steer`."""

    _sites: tuple[str, ...]
    _signals: tuple[str, ...]

    def __repr__(self) -> str:
        name = {"ClipNorm": "clip_norm", "Custom": "rule"}.get(type(self).__name__)
        names = [",".join(self._sites), ",".join(self._signals)][
            : 1 + (type(self) is not Surrogate)
        ]
        return f"{name or type(self).__name__.lower()}({', '.join(map(repr, names))})"

    def _chooses(self, signal: str) -> bool:
        return any(matches(pattern, signal) for pattern in self._signals)

    def _touches_inputs(self) -> bool:
        return any("inputs" in groups_of(pattern) for pattern in self._signals)


@dataclass(frozen=True, eq=False, repr=False)
class Clamp(Rule):
    _low: float
    _high: float

    def _bounds(self, dtype: torch.dtype) -> list[float]:
        most = torch.finfo(dtype).max  # torch refuses a finite bound past it
        return [b if math.isinf(b) else min(max(b, -most), most) for b in (self._low, self._high)]

    def _apply(self, grad: Tensor) -> Tensor:
        return grad.clamp_(*self._bounds(grad.dtype))


@dataclass(frozen=True, eq=False, repr=False)
class ClipNorm(Rule):
    _max_norm: float

    def _apply(self, grad: Tensor, sample_axis: int | None) -> Tensor:
        """Divides by the largest element first: squares overflow just where this rule is needed."""
        if not grad.numel():
            return grad
        rows = grad[None] if sample_axis is None else grad.movedim(sample_axis, 0)
        finite = rows.nan_to_num(0.0, 0.0, 0.0).reshape(len(rows), -1)
        peak = finite.abs().amax(1, keepdim=True)
        relative = torch.linalg.vector_norm(finite / peak, dim=1, keepdim=True)
        over = peak * relative > self._max_norm
        shape = (-1, *[1] * (rows.dim() - 1))
        rows.div_(torch.where(over, peak, 1.0).view(shape))
        rows.mul_(torch.where(over, self._max_norm / relative, 1.0).view(shape))
        return grad


@dataclass(frozen=True, eq=False, repr=False)
class Custom(Rule):
    _function: Callable[[Tensor, At], Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class Surrogate(Rule):
    _function: Callable[[Any, At], Any]


@dataclass(frozen=True, eq=False, repr=False)
class Route(Rule):
    _t: int
    _to: Tensor


def clamp(sites: Names, signals: Names, bound: float | tuple[float, float]) -> Rule:
    """Clamps each element of the gradient to `[-bound, bound]`, or to `(low, high)`."""
    if isinstance(bound, tuple | list) and len(bound) == 2:
        low, high = (_number("a bound", value) for value in bound)
    else:
        high = _number("bound", bound, "a number or (low, high)")
        low = -high
    if low > high:
        raise ValueError(f"bound must be 0 or more, or (low, high) with low <= high, not {bound}")
    return Clamp(site_patterns(sites), _steerable(signals), low, high)


def clip_norm(sites: Names, signals: Names, max_norm: float) -> Rule:
    """Scales each sample's gradient down to a norm of at most `max_norm`, at each timestep."""
    if _number("max_norm", max_norm) < 0:
        raise ValueError(f"max_norm must be 0 or more, not {max_norm}")
    return ClipNorm(site_patterns(sites), _steerable(signals), float(max_norm))


def rule(sites: Names, signals: Names, function: Callable[[Tensor, At], Tensor]) -> Rule:
    """Replaces the gradient at each timestep with `function(grad, at)`."""
    return Custom(site_patterns(sites), _steerable(signals), _function(function))


def surrogate(site: str, function: Callable[[Any, At], Any]) -> Rule:
    """Gives a module's input the gradient `function(output_grad, at)`, in place of its own.

    With several floating-point outputs `output_grad` is a tuple. The function may return a tuple
    too, with a gradient or None for each floating-point input.
    """
    return Surrogate(site_patterns(site), (), _function(function))


def route(site: str, signal: str = "input", t: int = -1, *, to: Tensor) -> Rule:
    """Adds the gradient at timestep `t` to that of the parameter `to`. It also flows on."""
    if type(t) is not int:
        raise TypeError(f"t must be a whole number, negative to count from the end, not {t!r}")
    if not isinstance(to, Tensor) or not to.requires_grad:
        raise TypeError("to= must be a parameter, or another tensor that requires a gradient")
    return Route(site_patterns(site), _steerable(signal), t, to)


def _steerable(signals: Names) -> tuple[str, ...]:
    patterns = parse_signals(signals)
    for pattern in patterns:
        if not groups_of(pattern) & _STEERABLE:
            raise ValueError(
                f"a rule cannot act on {pattern!r}, which does not flow on. Choose among the "
                "signals of state (h, c, output), gates (gate.*) and inputs (input)"
            )
    return patterns


def _number(name: str, value: Any, wanted: str = "a number") -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be {wanted}, not {value!r}")
    if math.isnan(value):
        raise ValueError(f"{name} must not be NaN")
    return float(value)


def _function(function: Any) -> Any:
    if not callable(function):
        raise TypeError(f"expected a function of (grad, at), not {function!r}")
    return function

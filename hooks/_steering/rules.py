"""The rules that `steer` takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sidecar.terms.errors import UsageError
from sidecar.terms.signals import STEERABLE, groups_of, matches, parse_signals

from .._base.options import Names, site_patterns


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

    sites: tuple[str, ...]
    signals: tuple[str, ...]
    name: ClassVar[str]
    """The function that makes this kind of rule."""

    def __repr__(self) -> str:
        arguments = [repr(",".join(self.sites))]
        if self.signals:
            arguments.append(repr(",".join(self.signals)))
        return f"{self.name}({', '.join(arguments)})"

    def chooses(self, signal: str) -> bool:
        """True if the rule acts on this signal."""
        return any(matches(pattern, signal) for pattern in self.signals)

    def touches_inputs(self) -> bool:
        """True if the rule may act on the gradient of an input."""
        return any("inputs" in groups_of(pattern) for pattern in self.signals)

    def limit_(self, grad: Tensor, sample_axis: int | None) -> None:
        """Limits one timestep's gradient in place, if the rule is a clamp or a `clip_norm`.

        The loss scale has been divided out. `sample_axis` is None if `grad` is a single sample.
        """
        raise NotImplementedError(f"{self!r} does not rewrite the gradient of a timestep")


@dataclass(frozen=True, eq=False, repr=False)
class Clamp(Rule):
    """Limits each element to `[low, high]`."""

    name = "clamp"
    low: float
    high: float

    def bounds(self, dtype: torch.dtype) -> list[float]:
        """`[low, high]`, brought within the range of `dtype`."""
        return [_representable(self.low, dtype), _representable(self.high, dtype)]

    def limit_(self, grad: Tensor, sample_axis: int | None) -> None:
        grad.clamp_(*self.bounds(grad.dtype))


@dataclass(frozen=True, eq=False, repr=False)
class ClipNorm(Rule):
    """Limits the norm of each sample, taken over its finite elements."""

    name = "clip_norm"
    max_norm: float

    def limit_(self, grad: Tensor, sample_axis: int | None) -> None:
        if not grad.numel():
            return
        samples = grad[None] if sample_axis is None else grad.movedim(sample_axis, 0)
        finite = samples.nan_to_num(0.0, 0.0, 0.0).reshape(len(samples), -1)
        # Divide by the largest element first: squares overflow just where this rule is needed.
        peak = finite.abs().amax(1, keepdim=True)
        relative_norm = torch.linalg.vector_norm(finite / peak, dim=1, keepdim=True)
        too_large = peak * relative_norm > self.max_norm
        per_sample = [-1] + [1] * (samples.dim() - 1)
        samples.div_(torch.where(too_large, peak, 1.0).view(per_sample))
        samples.mul_(torch.where(too_large, self.max_norm / relative_norm, 1.0).view(per_sample))


@dataclass(frozen=True, eq=False, repr=False)
class Replace(Rule):
    """Replaces a gradient with what the user's function returns."""

    name = "rule"
    function: Callable[[Tensor, At], Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class Surrogate(Rule):
    """Replaces the backward pass of a whole call, so it has no signals."""

    name = "surrogate"
    function: Callable[[Any, At], Any]


@dataclass(frozen=True, eq=False, repr=False)
class Route(Rule):
    """Adds the gradient at timestep `t` to that of `to`, and leaves it as it is."""

    name = "route"
    t: int
    to: Tensor


def clamp(sites: Names, signals: Names, bound: float | tuple[float, float]) -> Rule:
    """Clamps each element of the gradient to `[-bound, bound]`, or to `(low, high)`."""
    if isinstance(bound, tuple | list) and len(bound) == 2:
        low, high = (_number("a bound", value) for value in bound)
    else:
        high = _number("bound", bound, "a number or (low, high)")
        low = -high
    if low > high:
        raise UsageError(f"bound must be 0 or more, or (low, high) with low <= high, not {bound}")
    return Clamp(site_patterns(sites), _steerable(signals), low, high)


def clip_norm(sites: Names, signals: Names, max_norm: float) -> Rule:
    """Scales each sample's gradient down to a norm of at most `max_norm`, at each timestep."""
    if _number("max_norm", max_norm) < 0:
        raise UsageError(f"max_norm must be 0 or more, not {max_norm}")
    return ClipNorm(site_patterns(sites), _steerable(signals), float(max_norm))


def rule(sites: Names, signals: Names, function: Callable[[Tensor, At], Tensor]) -> Rule:
    """Replaces the gradient at each timestep with `function(grad, at)`."""
    return Replace(site_patterns(sites), _steerable(signals), _checked_function(function))


def surrogate(site: str, function: Callable[[Any, At], Any]) -> Rule:
    """Gives a module's input the gradient `function(output_grad, at)`, in place of its own.

    With several floating-point outputs `output_grad` is a tuple. The function may return a tuple
    too, with a gradient or None for each floating-point input.
    """
    return Surrogate(site_patterns(site), (), _checked_function(function))


def route(site: str, signal: str = "input", t: int = -1, *, to: Tensor) -> Rule:
    """Adds the gradient at timestep `t` to that of the parameter `to`. It also flows on."""
    if type(t) is not int:
        raise TypeError(f"t must be a whole number, negative to count from the end, not {t!r}")
    if not isinstance(to, Tensor) or not to.requires_grad:
        raise TypeError("to= must be a parameter, or another tensor that requires a gradient")
    return Route(site_patterns(site), _steerable(signal), t, to)


def _representable(bound: float, dtype: torch.dtype) -> float:
    """The nearest bound that torch accepts: it refuses a finite one that `dtype` cannot hold."""
    if math.isinf(bound):
        return bound
    largest = torch.finfo(dtype).max
    return min(max(bound, -largest), largest)


def _steerable(signals: Names) -> tuple[str, ...]:
    """The patterns in a `signals` argument, each checked to name a gradient that flows on."""
    patterns = parse_signals(signals)
    for pattern in patterns:
        if groups_of(pattern).isdisjoint(STEERABLE):
            raise UsageError(
                f"a rule cannot act on {pattern!r}, which does not flow on. Choose among the "
                "signals of state (h, c, output), gates (gate.*) and inputs (input)"
            )
    return patterns


def _number(name: str, value: Any, wanted: str = "a number") -> float:
    """Checks that the argument called `name` is a real number, and not NaN."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be {wanted}, not {value!r}")
    if math.isnan(value):
        raise UsageError(f"{name} must not be NaN")
    return float(value)


def _checked_function(function: Any) -> Any:
    if not callable(function):
        raise TypeError(f"expected a function of (grad, at), not {function!r}")
    return function

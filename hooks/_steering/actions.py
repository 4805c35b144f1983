"""Applies one rule to one signal of one call, in one backward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.options import Scale
from .._base.trees import Path
from .._intercept.process import TRACER
from .._sites.site import Site, Timesteps
from .rules import At, Clamp, ClipNorm, Route, Rule, Surrogate


@dataclass(slots=True)
class CallValues:
    """Copies of a call's arguments and output, for the `At` that a user's function gets."""

    inputs: tuple[Any, ...] = ()
    output: Any = None


@dataclass(slots=True)
class Pending:
    """Gradients that routes and surrogates have made, until one of our nodes hands them on."""

    routed: dict[Route, Tensor] = field(default_factory=dict)
    replaced: dict[tuple[Path, ...], Tensor] = field(default_factory=dict)
    """What a surrogate gives to each input."""


class InputSpec(NamedTuple):
    """An input to which a surrogate may give a gradient."""

    paths: tuple[Path, ...]
    shape: torch.Size
    dtype: torch.dtype


@dataclass(slots=True)
class Action:
    """A rule bound to a site, signal and call. The rule sees gradients without the loss scale."""

    rule: Rule
    site: Site
    signal: str
    timesteps: Timesteps
    values: CallValues
    pending: Pending
    scale: Scale

    @property
    def is_order_free(self) -> bool:
        """Whether the rule treats all samples alike, so that their order does not matter."""
        return isinstance(self.rule, Clamp | ClipNorm)

    def apply(self, step: int, grad: Tensor, sample_axis: int | None = 0) -> None:
        """Changes the gradient of the call's `step`th timestep in place."""
        t = self.timesteps.first + step
        if isinstance(self.rule, Route):
            self._route(self.rule, t, grad)
            return

        def ask(function: Callable[[Any, At], Any], given: Tensor) -> Tensor:
            return self._checked(t, self._ask(function, t, given), grad.shape, "the gradient")

        scale = self._scale_beside(grad)
        if scale is None:
            new = self.rule.change(grad, sample_axis, ask)
        else:
            new = self.rule.change(grad / scale, sample_axis, ask)
            # An overflow must reach the scaler, and what the rule left alone keeps its bits.
            new = torch.where(grad.isfinite() & (new != grad / scale), new * scale, grad)
        if new is not grad:
            grad.copy_(new)

    def surrogate(self, grads: list[Tensor], inputs: list[InputSpec]) -> list[Tensor | None]:
        """Calls the user's surrogate on the outputs' gradients. Returns one for each input."""
        assert isinstance(self.rule, Surrogate)
        t, scale = self.timesteps.first, self._scale_beside(grads[0])
        plain = [
            grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True) for grad in grads
        ]
        if scale is not None:
            plain = [grad / scale for grad in plain]
        made = self._ask(self.rule.function, t, plain[0] if len(plain) == 1 else tuple(plain))
        if not isinstance(made, tuple | list):
            made = [made]
        if len(made) > len(inputs) or all(grad is None for grad in made):
            raise ValueError(
                f"{self._where(t)} must return a gradient for its input, or a tuple with "
                f"one or None for each of its {len(inputs)} floating-point inputs"
            )
        found: list[Tensor | None] = [None] * len(inputs)
        for k, new in enumerate(made):
            if new is not None:
                new = self._checked(t, new, inputs[k].shape, "the input")
                if scale is not None:
                    new = new * scale + sum((grad * 0).sum() for grad in plain)  # keeps an overflow
                found[k] = new.detach().to(inputs[k].dtype)
        return found

    def _scale_beside(self, grad: Tensor) -> Scale:
        if isinstance(self.scale, Tensor) and self.scale.device != grad.device:
            self.scale = self.scale.to(grad.device, non_blocking=not grad.is_cpu)
        return self.scale

    def _route(self, rule: Route, t: int, grad: Tensor) -> None:
        """If `t` is the route's timestep, adds the gradient to what its parameter will get."""
        length = self.timesteps.sequence.length(self.site.time_dim)
        if not -length <= rule.t < length:
            raise ValueError(
                f"{rule!r} names t={rule.t}, but site {self.site.name!r} has {length} "
                "timesteps. Calls under no_grad are not timesteps"
            )
        if t != rule.t % length:
            return
        missing_axes = max(rule.to.dim() - grad.dim(), 0)
        try:
            share = grad[(None,) * missing_axes].sum_to_size(rule.to.shape)
        except RuntimeError:
            raise ValueError(
                f"{self._where(t)} has the shape {list(grad.shape)}, to which the parameter's "
                f"{list(rule.to.shape)} does not broadcast"
            ) from None
        share, routed = share.to(rule.to, copy=True), self.pending.routed
        routed[rule] = routed[rule] + share if rule in routed else share

    def _ask(self, function: Callable[[Any, At], Any], t: int, grad: Any) -> Any:
        """Calls the user's function. If it raises, a note says at which site and timestep."""
        site, values = self.site, self.values
        at = At(t, site.name, self.signal, site.target.module, values.inputs, values.output)
        try:
            with TRACER.passes.paused():
                return function(grad, at)
        except Exception as error:
            error.add_note(f"raised by {self._where(t)}")
            raise

    def _checked(self, t: int, new: Any, shape: torch.Size, what: str) -> Tensor:
        if not isinstance(new, Tensor):
            raise TypeError(f"{self._where(t)} returned {new!r}. It must return a tensor")
        if new.shape != shape:
            raise ValueError(
                f"{self._where(t)} returned the shape {list(new.shape)}. It must return that of "
                f"{what}, {list(shape)}"
            )
        return new

    def _where(self, t: int) -> str:
        return f"{self.rule!r} at site {self.site.name!r}, signal {self.signal!r}, t={t}"

"""One rule, bound to one signal of one call in one backward pass."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._base.options import Scale
from .._sites import Site
from .._trace import passes
from .._trace.calls import Call
from .._trace.passes import Arrival
from .rules import At, Clamp, ClipNorm, Custom, Route, Rule, Surrogate


@dataclass(slots=True)
class Action:
    rule: Rule
    site: Site
    signal: str
    call: Call
    arrival: Arrival
    scale: Scale
    first: int
    """The call's first timestep."""
    length: int

    @property
    def any_order(self) -> bool:
        """It treats all samples and timesteps alike, so it needs no particular arrangement."""
        return isinstance(self.rule, Clamp | ClipNorm)

    def __call__(self, step: int, grad: Tensor, sample_axis: int | None = 0) -> None:
        """Changes the gradient of the call's `step`th timestep in place."""
        rule, t = self.rule, self.first + step
        if isinstance(rule, Route):
            self._route(rule, t, grad)
            return
        scale = self._scale(grad)
        plain = grad if scale is None else grad / scale
        if isinstance(rule, Clamp):
            new = rule._apply(plain)
        elif isinstance(rule, ClipNorm):
            new = rule._apply(plain, sample_axis)
        else:
            assert isinstance(rule, Custom)
            new = self._ask(rule, t, plain.clone() if scale is None else plain)
            self._check(t, new, grad, "the gradient")
        if scale is not None:
            # An overflow must reach the scaler, and what the rule left alone keeps its bits.
            new = torch.where(grad.isfinite() & (new != grad / scale), new * scale, grad)
        if new is not grad:
            grad.copy_(new)

    def surrogate(self, grads: list[Tensor], inputs: list[Any]) -> list[Tensor | None]:
        """The gradient of each input, of which `inputs` has the shape and type."""
        assert isinstance(self.rule, Surrogate)
        scale = self._scale(grads[0])
        plain = [
            grad.to(torch.promote_types(grad.dtype, torch.float32))
            / (1 if scale is None else scale)
            for grad in grads
        ]
        made = self._ask(self.rule, self.first, plain[0] if len(plain) == 1 else tuple(plain))
        made = list(made) if isinstance(made, tuple | list) else [made]
        if len(made) > len(inputs) or all(grad is None for grad in made):
            raise ValueError(
                f"{self._where(self.first)} must return a gradient for its input, or a tuple with "
                f"one or None for each of its {len(inputs)} floating-point inputs"
            )
        found: list[Tensor | None] = [None] * len(inputs)
        for k, new in enumerate(made):
            if new is not None:
                self._check(self.first, new, inputs[k], "the input")
                if scale is not None:
                    new = new * scale + sum((grad * 0).sum() for grad in plain)  # keeps an overflow
                found[k] = new.detach().to(inputs[k].dtype)
        return found

    def _scale(self, grad: Tensor) -> Scale:
        if isinstance(self.scale, Tensor) and self.scale.device != grad.device:
            self.scale = self.scale.to(grad.device, non_blocking=not grad.is_cpu)
        return self.scale

    def _route(self, rule: Route, t: int, grad: Tensor) -> None:
        if not -self.length <= rule._t < self.length:
            raise ValueError(
                f"{rule!r} names t={rule._t}, but site {self.site.name!r} has {self.length} "
                "timesteps. Calls under no_grad are not timesteps"
            )
        if t != rule._t % self.length:
            return
        target, routed = rule._to, self.arrival.routed
        extra = target.dim() - grad.dim()
        try:
            share = grad[(None,) * max(extra, 0)].sum_to_size(target.shape)
        except RuntimeError:
            raise ValueError(
                f"{self._where(t)} has the shape {list(grad.shape)}, to which the parameter's "
                f"{list(target.shape)} does not broadcast"
            ) from None
        share = share.to(target, copy=True)
        routed[rule] = routed[rule] + share if rule in routed else share

    def _ask(self, rule: Custom | Surrogate, t: int, grad: Any) -> Any:
        inputs, output = self.call.context or ((), None)
        at = At(t, self.site.name, self.signal, self.site.track.module(), inputs, output)
        try:
            with passes.aside():
                return rule._function(grad, at)
        except Exception as error:
            error.add_note(f"raised by {self._where(t)}")
            raise

    def _check(self, t: int, new: Any, like: Any, what: str) -> None:
        if not isinstance(new, Tensor):
            raise TypeError(f"{self._where(t)} returned {new!r}. It must return a tensor")
        if new.shape != like.shape:
            raise ValueError(
                f"{self._where(t)} returned the shape {list(new.shape)}. It must return that of "
                f"{what}, {list(like.shape)}"
            )

    def _where(self, t: int) -> str:
        return f"{self.rule!r} at site {self.site.name!r}, signal {self.signal!r}, t={t}"

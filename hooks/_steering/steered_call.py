"""The backward half of steering: applies the rules of one call when its gradients arrive."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, sample_axis, timed
from .._base.options import Scale
from .._base.trees import Path
from .._graph.backward import BackwardPass
from .._graph.calls import Call
from .._graph.names import Side
from .._intercept.process import TRACER
from .._replay.scan import precise
from .._sites.site import Site, Timesteps
from .rules import At, Clamp, Replace, Route, Rule, Surrogate
from .ruleset import Match, RuleSet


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

    def apply(self, step: int, grad: Tensor, sample_axis: int | None = 0) -> None:
        """Changes the gradient of the call's `step`th timestep in place."""
        t = self.timesteps.first + step
        if isinstance(self.rule, Route):
            self._route(self.rule, t, grad)
            return
        scale = self._scale_beside(grad)
        new = grad if scale is None else grad / scale
        if isinstance(self.rule, Replace):
            made = self._ask(self.rule.function, t, new.clone())  # the function may keep it
            new = self._checked(t, made, grad.shape, "the gradient")
        else:
            self.rule.limit_(new, sample_axis)
        if scale is not None:
            # An overflow must reach the scaler, and what the rule left alone keeps its bits.
            new = torch.where(grad.isfinite() & (new != grad / scale), new * scale, grad)
        if new is not grad:
            grad.copy_(new)

    def apply_to_call(self, grad: Tensor) -> None:
        """Changes each timestep of a custom call's gradient in place, last first."""
        if isinstance(self.rule, Clamp):  # it needs no axes
            self.apply(0, grad)
            return
        site = self.site
        try:
            steps = timed(grad, site.time_dim, self.timesteps.steps)
            axis = sample_axis(steps.dim() - 1, site.time_dim, site.batch_dim)
        except NoSuchAxis as problem:
            raise ValueError(f"{self._where(self.timesteps.first)}: {problem}") from None
        for step in reversed(range(len(steps))):
            self.apply(step, steps[step], axis)

    def surrogate(self, grads: list[Tensor], inputs: list[InputSpec]) -> list[Tensor | None]:
        """Calls the user's surrogate on the outputs' gradients. Returns one for each input."""
        assert isinstance(self.rule, Surrogate)
        t, scale = self.timesteps.first, self._scale_beside(grads[0])
        plain = [grad.to(precise(grad.dtype), copy=True) for grad in grads]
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


class SteeredCall:
    """The `CallRules` of one call. The graph holds it, so it holds no tensor of the graph."""

    def __init__(self, rulesets: tuple[RuleSet, ...], values: CallValues) -> None:
        self.rulesets, self.values = rulesets, values
        self.overwrote_input = False
        """The module changed, in place, an input on which a rule was to act."""
        self._pending: tuple[weakref.ref[BackwardPass], Pending] | None = None

    def reached(self) -> tuple[BackwardPass, Call] | None:
        """The running pass and the call, if that pass has reached it."""
        backward = TRACER.passes.current()
        if backward is None or self not in backward.steered:
            return None
        return backward, backward.steered[self]

    def pending(self, backward: BackwardPass) -> Pending:
        """The gradients that rules have made for this call in a pass."""
        if self._pending is None or self._pending[0]() is not backward:
            self._pending = weakref.ref(backward), Pending()
        return self._pending[1]

    def actions(
        self, backward: BackwardPass, call: Call, signal_of: Callable[[Match], str | None]
    ) -> list[Action]:
        """Makes an `Action` of each live match for which `signal_of` returns a signal."""
        return [
            self._bind(backward, call, ruleset, match, signal)
            for ruleset in self.rulesets
            for match in ruleset.live_matches(call.target)
            if (signal := signal_of(match)) is not None
        ]

    def surrogates(self, backward: BackwardPass, call: Call) -> list[Action]:
        """Makes an `Action` of each surrogate."""
        return self.actions(
            backward, call, lambda match: "input" if isinstance(match.rule, Surrogate) else None
        )

    def _bind(
        self, backward: BackwardPass, call: Call, ruleset: RuleSet, match: Match, signal: str
    ) -> Action:
        (rule, site), state = match, ruleset.state(backward)
        ruleset.applied.add((rule, call.target))
        timesteps = sequence, first, steps = site.locate(call.position)
        if isinstance(rule, Route):
            state.routes.setdefault((rule, sequence), site.name)
            if first <= rule.t % sequence.length(site.time_dim) < first + steps:
                state.routes[rule, sequence] = None
        pending = self.pending(backward)
        return Action(rule, site, signal, timesteps, self.values, pending, state.scale)

    def apply(self, side: Side, paths: tuple[Path, ...], grad: Tensor) -> tuple[Tensor, Tensor]:
        """Applies the rules to a custom module's gradient. Returns it before and after."""
        reached = self.reached()
        if reached is None or reached[0].creates_graph:
            return grad, grad
        backward, call = reached
        if side == "input":
            grad = self.pending(backward).replaced.pop(paths, grad)

        def signal_of(match: Match) -> str | None:
            """The first of the tensor's names that the rule chooses, so that it acts only once."""
            names = (match.site.names.name(side, path) for path in paths)
            return next(filter(match.rule.chooses, names), None)

        actions = self.actions(backward, call, signal_of)
        if not actions:
            return grad, grad
        work = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)
        for action in actions:
            action.apply_to_call(work)
        return grad, work.to(grad.dtype)

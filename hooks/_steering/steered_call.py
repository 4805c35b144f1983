"""The backward half of steering: applies the rules of one call when its gradients arrive."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, sample_axis, timed
from .._base.trees import Path
from .._graph.backward import BackwardPass
from .._graph.calls import Call
from .._graph.names import Side
from .._intercept.process import TRACER
from .actions import Action, CallValues, Pending
from .rules import Clamp, Route, Surrogate
from .ruleset import Match, RuleSet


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
            _apply_by_timestep(action, work)
        return grad, work.to(grad.dtype)


def _apply_by_timestep(action: Action, grad: Tensor) -> None:
    """Applies an action to each timestep of a custom call's gradient, last first, in place."""
    if isinstance(action.rule, Clamp):  # it needs no axes
        action.apply(0, grad)
        return
    site = action.site
    try:
        steps = timed(grad, site.time_dim, action.timesteps.steps)
        axis = sample_axis(steps.dim() - 1, site.time_dim, site.batch_dim)
    except NoSuchAxis as problem:
        raise ValueError(
            f"{action.rule!r} at site {site.name!r}, signal {action.signal!r}, "
            f"t={action.timesteps.first}: {problem}"
        ) from None
    for step in reversed(range(len(steps))):
        action.apply(step, steps[step], axis)

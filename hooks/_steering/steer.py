"""`steer`: which rules act where."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _sites
from .._base.axes import NoSuchAxis, sample_axis, timed
from .._base.failures import warn
from .._base.options import Dims, LossScale, Options, Scale
from .._base.trees import Path
from .._sites import Site
from .._trace import models, passes, patches
from .._trace.calls import Call
from .._trace.clients import ONLY_IN_BACKWARD, Client, Handle
from .._trace.passes import Pass
from .._trace.tracks import Plan, Track
from .actions import Action
from .rules import Clamp, Custom, Route, Rule, Surrogate
from .verify import verify


class Steering(Client):
    def __init__(self, model: Any, rules: tuple[Rule, ...], options: Options) -> None:
        super().__init__(model, options)
        self.rules = rules
        self.applied: set[tuple[Rule, Track]] = set()
        self.preferred.update(site for rule in rules for site in rule._sites)
        self.met: set[Track] = set()
        """The modules that have been called since it was opened."""
        self._transformed = False
        self._stepped = False
        self._targets: dict[Track, list[tuple[Rule, Site]]] = {}

    def invalidate(self) -> None:
        super().invalidate()
        self._targets.clear()

    def targets(self, track: Track) -> list[tuple[Rule, Site]]:
        """The rules that may act on a module, in the order given."""
        if track not in self._targets:
            self._targets[track] = [
                (rule, site)
                for rule in (self.rules if track in self.paths else ())
                for site in _sites.candidates(self, track, rule._sites)
                if _may_act(rule, track) and (site.named or not isinstance(rule, Surrogate | Route))
            ]
        return self._targets[track]

    def rules_of(self, track: Track) -> list[Rule]:
        return list(dict.fromkeys(rule for rule, _ in self.targets(track)))

    def needs_context(self, track: Track) -> bool:
        return any(isinstance(rule, Custom | Surrogate) for rule, _ in self.targets(track))

    def acts_on(self, track: Track, first: int, count: int) -> bool:
        return any(first <= site.layer < first + count for _, site in self.targets(track))

    def contribute(self, track: Track, plan: Plan) -> None:
        super().contribute(track, plan)
        self.met.add(track)
        # A pattern chooses among the default sites, which depend on the loops around them too.
        if self.targets(track) or any(
            not site.named and self.inside(inner, track)
            for inner in self.paths
            for _, site in self.targets(inner)
        ):
            plan.steerers.append(self)
            for rule, site in self.targets(track):
                plan.named |= site.named
                plan.timed |= site.time_dim is not None
                plan.routed |= isinstance(rule, Route)

    def begin(self, now: Pass) -> None:
        self.find_sites()
        now.state[self] = {}

    def _scale(self, now: Pass) -> Scale:
        state = now.state.setdefault(self, {})
        if "scale" not in state:
            state["scale"] = self.options.scale(now.scale)
        return state["scale"]  # type: ignore[no-any-return]

    def actions(self, now: Pass, call: Call, layer: int, signals: Iterable[str]) -> list[Action]:
        """`signals` are the names of one tensor. A rule acts on it once, whichever it matches."""
        return [
            self._bind(now, call, rule, site, signal)
            for rule, site in self.targets(call.track)
            if site.layer == layer and (site.named or call.track in self.found) and not self.closed
            if (signal := next(filter(rule._chooses, signals), None)) is not None
        ]

    def surrogates(self, now: Pass, call: Call) -> list[Action]:
        return [
            self._bind(now, call, rule, site, "input")
            for rule, site in self.targets(call.track)
            if isinstance(rule, Surrogate) and not self.closed
        ]

    def _bind(self, now: Pass, call: Call, rule: Rule, site: Site, signal: str) -> Action:
        self.applied.add((rule, call.track))
        sequence, first, steps = site.locate(call.place)
        length = sequence.length(site.time_dim)
        if isinstance(rule, Route):
            now.routes.setdefault((rule, sequence), site.name)
            if first <= rule._t % length < first + steps:
                now.routes[rule, sequence] = None
        return Action(rule, site, signal, call, now.arrival(call), self._scale(now), first, length)

    def transform(
        self, now: Pass, call: Call, family: str, paths: tuple[Path, ...], grad: Tensor
    ) -> Tensor:
        """The gradient of a tensor of a module that is not built in, after the rules."""
        actions = self.actions(now, call, 0, [call.track.signal(family, path) for path in paths])
        if not actions:
            return grad
        work = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)
        for action in actions:
            site = action.site
            if isinstance(action.rule, Clamp):
                action(0, work)
                continue
            try:
                steps = timed(work, site.time_dim, site.locate(call.place)[2])
                axis = sample_axis(steps.dim() - 1, site.time_dim, site.batch_dim)
            except NoSuchAxis as problem:
                raise ValueError(
                    f"{action.rule!r} at site {site.name!r}, signal {action.signal!r}, "
                    f"t={action.first}: {problem}"
                ) from None
            for step in reversed(range(len(steps))):
                action(step, steps[step], axis)
        return work.to(grad.dtype)

    def verify(self, now: Pass) -> None:
        if not (now.creates_graph or self.closed) and verify(self, now):
            self._stepped, self.since = True, passes.begun

    def called_in_backward(self, track: Track) -> None:
        for rule, site in self.targets(track):
            if site.named or track in self.found:
                raise RuntimeError(f"{rule!r} cannot act on site {site.name!r}: {ONLY_IN_BACKWARD}")

    def called_in_transform(self, track: Track) -> None:
        if self.targets(track) and not self._transformed:
            self._transformed = True
            warn("rules do not act under torch.func or jit.trace, as under create_graph")

    def close(self) -> None:
        acted = {rule for rule, _ in self.applied}
        idle = [] if self.closed else [rule for rule in self.rules if rule not in acted]
        super().close()
        for rule in idle if self._stepped and self.explicit else ():
            warn(f"{rule!r} never acted: no backward pass reached its sites")


def _may_act(rule: Rule, track: Track) -> bool:
    if track.kind is None:
        return True
    signals = (*track.kind.states, *track.kind.gates, "input")
    return any(map(rule._chooses, signals)) or not (track.stock or track.standard)


def steer(
    model: Any,
    *rules: Rule,
    time_dim: Dims = None,
    batch_dim: Dims = None,
    loss_scale: LossScale = None,
) -> Handle:
    """Applies rules to the gradient at every timestep of every backward pass, until closed."""
    if not rules or not all(isinstance(rule, Rule) for rule in rules):
        raise TypeError(
            "steer takes a model and then one or more rules, as in "
            "steer(model, clamp('rnn', 'c', 1.0))"
        )
    steering = Steering(model, rules, Options.of(time_dim, batch_dim, loss_scale))
    try:
        steering.survey()
        _sites.check_dims(steering, model)
        for rule in rules:
            _check(steering, model, rule)
    except BaseException:
        patches.uninstall()
        raise
    steering.open()
    return Handle(steering)


def _check(steering: Steering, model: Any, rule: Rule) -> None:
    _sites.check_sites(steering, model, repr(rule), rule._sites)
    if isinstance(rule, Surrogate):
        for track in steering.paths:
            if track.stock and _sites.candidates(steering, track, rule._sites):
                raise ValueError(
                    f"{rule!r}: {steering.paths[track]!r} is a built-in, whose input has a true "
                    "gradient. Change that with rule(site, 'input', ...)"
                )
        return
    for signal in rule._signals:
        _sites.check_signals(steering, rule._sites, (signal,))
    for pattern in rule._sites:
        if not any(_sites.could_give(steering, (pattern,), signal) for signal in rule._signals):
            raise ValueError(
                f"{rule!r}: site {pattern!r} has none of these signals. Give it a rule of its own"
            )
    for track in steering.paths:
        names = [site.name for each, site in steering.targets(track) if each is rule]
        if isinstance(rule, Route) and len({name.removesuffix("_reverse") for name in names}) > 1:
            raise ValueError(
                f"{rule!r} would add up the gradients of several layers. Name one: "
                f"{_sites.shortlist(names)}"
            )
        for _, site in steering.targets(track):
            if site.named and models.is_scripted(track.module()):
                raise ValueError(
                    f"{rule!r} cannot act on site {site.name!r}: {steering.why_unseen(track)}"
                )

"""`steer`, and the checks of its rules against the model."""

from typing import Any

from sidecar.terms.errors import UsageError
from sidecar.terms.signals import is_loop_state

from .._base.modules import is_scripted
from .._base.options import Dims, LossScale, Options
from .._base.self_test import require_supported_torch
from .._graph.targets import Builtin
from .._sites.checks import check_dims, check_signals, check_sites, could_give
from .._sites.copies import CopyGuard
from .._sites.handle import Handle
from .._sites.select import candidates, shortlist
from .._sites.unseen import why_unseen
from .rules import Route, Rule, Surrogate
from .ruleset import RuleSet
from .steering import Steering


def steer(
    model: Any,
    *rules: Rule,
    time_dim: Dims = None,
    batch_dim: Dims = None,
    loss_scale: LossScale = None,
    loops: bool = True,
) -> Handle:
    """Applies rules to the gradient at every timestep of every backward pass, until closed."""
    if not rules or not all(isinstance(rule, Rule) for rule in rules):
        raise TypeError(
            "steer takes a model and then one or more rules, as in "
            "steer(model, clamp('rnn', 'c', 1.0))"
        )
    require_supported_torch()
    steering = Steering(model, rules, Options.of(time_dim, batch_dim, loss_scale, loops))
    check_dims(steering.index)
    for rule in rules:
        check_sites(steering.index, repr(rule), rule.sites)
        if isinstance(rule, Surrogate):
            _check_surrogate(steering.ruleset, rule)
        else:
            _check_rule(steering.ruleset, rule)
    steering.open()
    guard = CopyGuard(steering, steering.index, steering.may_act_on, steering.on_copy)
    guard.open()

    def close() -> None:
        guard.close()
        steering.close()

    return Handle(close)


def _check_surrogate(ruleset: RuleSet, rule: Surrogate) -> None:
    index = ruleset.index
    for target, path in index.paths.items():
        is_torch = isinstance(target, Builtin) and target.has_torch_forward
        if is_torch and candidates(index, target, rule.sites):
            raise UsageError(
                f"{rule!r}: {path!r} is a built-in, whose input has a true gradient. Change that "
                "with rule(site, 'input', ...)"
            )


def _check_rule(ruleset: RuleSet, rule: Rule) -> None:
    """Raises UsageError if a rule can never act on the sites that it names."""
    index = ruleset.index
    if isinstance(rule, Route) and any(map(is_loop_state, rule.signals)):
        raise UsageError(f"{rule!r} cannot act on a loop's state. Mark that tensor with tap()")
    for signal in rule.signals:
        check_signals(index, rule.sites, (signal,))
    for pattern in rule.sites:
        if not any(could_give(index, (pattern,), signal) for signal in rule.signals):
            raise UsageError(
                f"{rule!r}: site {pattern!r} has none of these signals. Give it a rule of its own"
            )
    for target in index.paths:
        sites = [site for each, site in ruleset.matches(target) if each is rule]
        names = [site.name for site in sites]
        if isinstance(rule, Route) and len({site.depth for site in sites}) > 1:
            raise UsageError(
                f"{rule!r} would add up the gradients of several layers. Name one: "
                f"{shortlist(names)}"
            )
        if is_scripted(target.module) and any(site.named for site in sites):
            raise UsageError(
                f"{rule!r} cannot act on site {names[0]!r}: {why_unseen(index, target)}"
            )

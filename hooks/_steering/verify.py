"""Raises if a rule was skipped: after each backward pass, and when a loop cannot be traced."""

from collections.abc import Collection

from sidecar.terms.errors import UsageError
from sidecar.terms.signals import is_loop_state

from .._graph.backward import BackwardPass
from .._graph.events import LoopsHidden, Obstacle
from .._graph.targets import Builtin, Target
from .._intercept.loops.target import Loop
from .._sites.select import chooses, is_live, listing, shortlist
from .._sites.site import Site
from .._sites.unseen import why_unseen
from .rewrite import overwrites_input
from .rules import Rule
from .ruleset import Match, PassState, RuleSet
from .steered_call import SteeredCall


def verify(ruleset: RuleSet, backward: BackwardPass, state: PassState, is_explicit: bool) -> bool:
    """Raises if a rule should have acted and did not. False if the pass was not the model's."""
    index = ruleset.index
    calls = [
        (rules, call.target)
        for rules, call in backward.steered.items()
        if isinstance(rules, SteeredCall) and ruleset in rules.rulesets
    ]
    reached, trained = {target for _, target in calls}, index.steps.trained_in(backward)
    if not (trained or reached):
        return False
    for rules, target in calls:
        if rules.overwrote_input and target in index.found:
            raise RuntimeError(overwrites_input(index.paths[target]))
    if backward.is_complete:
        _check_routes(ruleset, backward, state, calls)
    matches = ruleset.all_matches()
    for match in matches:
        if match.site.target not in reached:
            _check_unreached(ruleset, match, trained)
    if backward.is_complete:
        for rule in ruleset.rules:
            sites = [site for each, site in matches if each is rule and is_live(index, site)]
            if is_explicit and not (sites or ruleset.has_acted(rule)):
                raise UsageError(
                    f"{rule!r} matches no site. A pattern chooses only among built-ins and modules "
                    "called in a loop of three or more: name any other by its exact path. This "
                    f"model has: {shortlist(listing(index))}"
                )
            _check_signals(ruleset, rule, [site for site in sites if site.target in reached])
    return True


def _check_routes(
    ruleset: RuleSet,
    backward: BackwardPass,
    state: PassState,
    calls: list[tuple[SteeredCall, Target]],
) -> None:
    """Raises if a route's timestep got no gradient, or its parameter did not receive it."""
    for rules, target in calls:
        for route in rules.pending(backward).routed:
            raise RuntimeError(
                f"{route!r} could not deliver its gradient: site "
                f"{ruleset.index.paths.get(target)!r} has no floating-point input that its output "
                "depends on"
            )
    for (route, _), site_name in state.routes.items():
        if site_name is not None:
            raise RuntimeError(
                f"{route!r}: no gradient reached t={route.t} of site {site_name!r}. If a later "
                "call does not lead to the loss, make it under no_grad"
            )


def _check_unreached(ruleset: RuleSet, match: Match, trained: Collection[Target | None]) -> None:
    """Raises if the site's parameters got a gradient from calls that were hidden from us."""
    index, (rule, site) = ruleset.index, match
    if not any(index.is_inside(inner, site.target) for inner in trained if inner is not None):
        return
    reason = why_unseen(index, site.target, is_for_rule=True)
    if reason is None and site.named and site.target not in ruleset.met:
        reason = (
            "its parameters got a gradient, but not from a call that was seen. Open `steer` before "
            "the forward pass"
        )
    if reason is not None and (is_live(index, site) or not ruleset.has_acted(rule)):
        raise RuntimeError(f"{rule!r} cannot act on site {site.name!r}: {reason}")


def _check_signals(ruleset: RuleSet, rule: Rule, reached: list[Site]) -> None:
    """Raises if a custom site turns out to have none of the rule's signals."""
    for site in reached:
        if isinstance(site.target, Builtin) or (rule, site.target) in ruleset.applied:
            continue
        if site.name in rule.sites or not ruleset.has_acted(rule):
            names = [*site.names.all("output"), *site.names.all("input")]
            raise UsageError(
                f"{rule!r} met no gradient at site {site.name!r}, at any timestep. The site has: "
                f"{shortlist(names)}. An input has a gradient only if it requires one"
            )


def check_hidden_loops(ruleset: RuleSet, event: LoopsHidden) -> None:
    """Raises if a rule is meant for a loop that cannot be traced."""
    index = ruleset.index
    if event.owner is not None and event.owner not in index.paths:
        return
    for rule in ruleset.loop_rules():
        path = index.whole if event.owner is None else index.paths[event.owner]
        names = (path, f"{path}.loop0")
        is_chosen = any(chooses(pattern, name) for pattern in rule.sites for name in names)
        if is_chosen if event.owner is not None else _needs_loop(ruleset, rule):
            is_compiled = event.obstacle is Obstacle.COMPILED_EARLIER
            reason = Obstacle.COMPILED_RULE if is_compiled else event.obstacle
            raise RuntimeError(f"{rule!r} cannot act on a loop of {path!r}: {reason}")


def _needs_loop(ruleset: RuleSet, rule: Rule) -> bool:
    """Whether a rule must be meant for a loop: it names loop state, or has no other site."""
    targets = [site.target for each, site in ruleset.all_matches() if each is rule]
    if any(map(is_loop_state, rule.signals)) or any(type(each) is Loop for each in targets):
        return True
    return not any(each.is_always_site or each.history.longest > 1 for each in targets)

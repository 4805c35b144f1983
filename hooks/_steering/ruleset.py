"""The rules of one handle, and the sites that each matches."""

import weakref
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from sidecar.terms.signals import is_loop_state, may_choose_loop_state

from .._base.options import Options, Scale
from .._graph.backward import BackwardPass, Graph
from .._graph.sequences import Sequence
from .._graph.targets import Builtin, Target
from .._intercept.loops.target import Loop
from .._intercept.process import TRACER
from .._sites.index import SiteIndex
from .._sites.select import candidates, is_live, may_choose_loop
from .._sites.site import Site
from .rules import Route, Rule, Surrogate


class Match(NamedTuple):
    """A rule, and a site on which it may act."""

    rule: Rule
    site: Site


@dataclass
class PassState:
    """What a rule set has done in one backward pass."""

    options: Options
    graph: Graph
    routes: dict[tuple[Route, Sequence], str | None] = field(default_factory=dict)
    """For each route and sequence: its site's name, or None once its timestep has been reached."""

    @cached_property
    def scale(self) -> Scale:
        """The loss scale. It is asked for only if a rule acts."""
        return self.options.scale(lambda: TRACER.scales.of(self.graph))


class RuleSet:
    """Matches one handle's rules to the model's sites, and notes which have acted."""

    def __init__(self, index: SiteIndex, rules: tuple[Rule, ...]) -> None:
        self.index, self.rules = index, rules
        self.applied: set[tuple[Rule, Target]] = set()
        self.met: set[Target] = set()
        """The targets that have been called since the handle opened."""
        self._matches: dict[Target, list[Match]] = {}
        self._loop_rules: list[Rule] | None = None
        self._states: weakref.WeakKeyDictionary[BackwardPass, PassState]
        self._states = weakref.WeakKeyDictionary()

    def forget_matches(self) -> None:
        """Called when the model has changed."""
        self._matches.clear()
        self._loop_rules = None

    def matches(self, target: Target) -> list[Match]:
        """The rules that may act on a target, in the order given."""
        if target not in self.index.paths:
            return []
        if target not in self._matches:
            self._matches[target] = [
                Match(rule, site)
                for rule in self.rules
                for site in candidates(self.index, target, rule.sites)
                if _may_act(rule, site)
            ]
        return self._matches[target]

    def live_matches(self, target: Target) -> list[Match]:
        """Those `matches` whose site is live. Empty once the handle is closed."""
        if self.index.is_closed:
            return []
        return [match for match in self.matches(target) if is_live(self.index, match.site)]

    def all_matches(self) -> list[Match]:
        """The matches of every target."""
        return [match for target in self.index.paths for match in self.matches(target)]

    def loop_rules(self) -> list[Rule]:
        """The rules that may act on a loop without a module, which is unknown until it has run."""
        if self._loop_rules is None:
            self._loop_rules = [
                rule
                for rule in self.rules
                if any(map(may_choose_loop_state, rule.signals))
                and may_choose_loop(self.index, rule.sites)
            ]
        return self._loop_rules

    def has_acted(self, rule: Rule) -> bool:
        """Whether a rule has met a gradient anywhere."""
        return any(each is rule for each, _ in self.applied)

    def state(self, backward: BackwardPass) -> PassState:
        """The rule set's state in a running pass."""
        if backward not in self._states:
            self._states[backward] = PassState(self.index.options, backward.graph)
        return self._states[backward]

    def end(self, backward: BackwardPass) -> PassState:
        """Returns and forgets the state of a pass that is over."""
        state = self.state(backward)
        del self._states[backward]
        return state


def _may_act(rule: Rule, site: Site) -> bool:
    """Whether a site is of a kind that can have one of a rule's signals."""
    if isinstance(rule, Surrogate | Route) and not site.named:
        return False
    target = site.target
    if isinstance(target, Loop):
        return not isinstance(rule, Route) and any(map(may_choose_loop_state, rule.signals))
    if rule.signals and all(map(is_loop_state, rule.signals)):
        return False
    if not (isinstance(target, Builtin) and target.matches_builtin):
        return True
    return any(map(rule.chooses, (*target.family.states, *target.family.gates, "input")))

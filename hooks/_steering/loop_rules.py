"""Rules on loops without a module. Such a loop is not known until it has run."""

from sidecar.terms.signals import is_loop_state, may_choose_loop_state

from .._graph.events import LoopsHidden, Obstacle
from .._graph.protocols import LoopDemand
from .._intercept.loops.target import Loop, LoopCalled
from .._sites.select import chooses, may_choose_loop
from .rules import Rule
from .ruleset import RuleSet


class LoopRules:
    """Asks for loop tracing while a rule may act on a loop, and raises if a loop is missed."""

    def __init__(self, ruleset: RuleSet) -> None:
        self._ruleset = ruleset
        self._rules: list[Rule] | None = None

    def forget(self) -> None:
        """Called when the model has changed."""
        self._rules = None

    def rules(self) -> list[Rule]:
        """The rules that may act on a loop."""
        if self._rules is None:
            self._rules = [
                rule
                for rule in self._ruleset.rules
                if any(map(may_choose_loop_state, rule.signals))
                and may_choose_loop(self._ruleset.index, rule.sites)
            ]
        return self._rules

    def demand(self, is_first_step: bool) -> LoopDemand:
        """How far loops must be traced. After the first step, `check_new` catches a missed loop."""
        if not self.rules():
            return LoopDemand.NONE
        return LoopDemand.ALL if is_first_step else LoopDemand.SEARCH

    def check_new(self, event: LoopCalled) -> None:
        """Raises if a loop with a rule may have run without it."""
        if event.may_have_run_unseen:
            for rule, site in self._ruleset.matches(event.loop):
                raise RuntimeError(
                    f"{rule!r} may have missed the first steps of site {site.name!r}, a loop "
                    "outside any module's forward. Call sidecar.hooks.steer just before training"
                )

    def check_hidden(self, event: LoopsHidden) -> None:
        """Raises if a rule is meant for a loop that cannot be traced."""
        index = self._ruleset.index
        if event.owner is not None and event.owner not in index.paths:
            return
        for rule in self.rules():
            path = index.whole if event.owner is None else index.paths[event.owner]
            names = (path, f"{path}.loop0")
            is_chosen = any(chooses(pattern, name) for pattern in rule.sites for name in names)
            if is_chosen if event.owner is not None else self._needs_loop(rule):
                is_compiled = event.obstacle is Obstacle.COMPILED_EARLIER
                reason = Obstacle.COMPILED_RULE if is_compiled else event.obstacle
                raise RuntimeError(f"{rule!r} cannot act on a loop of {path!r}: {reason}")

    def _needs_loop(self, rule: Rule) -> bool:
        """Whether a rule must be meant for a loop: it names loop state, or has no other site."""
        ruleset = self._ruleset
        targets = [site.target for each, site in ruleset.all_matches() if each is rule]
        if any(map(is_loop_state, rule.signals)) or any(type(each) is Loop for each in targets):
            return True
        return not any(each.is_always_site or each.history.longest > 1 for each in targets)

"""The listener behind `steer` and `--clamp`."""

from typing import Any

from .._base.failures import warn
from .._base.options import Options
from .._graph.backward import BackwardPass
from .._graph.events import CallHidden, LoopsHidden, Obstacle, TracerEvent
from .._graph.protocols import AfterPass, Listener, LoopDemand, PassListener, Rewriter
from .._graph.spec import CaptureSpec
from .._graph.targets import Builtin, Target
from .._intercept.loops.target import LoopCalled
from .._intercept.process import TRACER
from .._sites.index import SiteIndex
from .._sites.unseen import COPIED
from .rewrite import TargetRules
from .rules import Route, Rule
from .ruleset import RuleSet
from .verify import check_hidden_loops, verify


class Steering(Listener):
    """Applies rules to one model. Any failure is raised, as training must not go on without."""

    has_rules = True

    def __init__(
        self, model: Any, rules: tuple[Rule, ...], options: Options, is_explicit: bool = True
    ) -> None:
        self.is_explicit = is_explicit
        named = [site for rule in rules for site in rule.sites]
        self.index = SiteIndex(self, model, options, named)
        self.ruleset = RuleSet(self.index, rules)
        self._has_stepped = False
        self._warnings: set[str] = set()

    def open(self) -> None:
        """Starts steering."""
        self.index.open()
        self.ruleset.forget_matches()

    def close(self) -> None:
        """Stops steering, and warns of each rule that never met a gradient."""
        if self.index.is_closed:
            return
        self.index.close()
        if self._has_stepped and self.is_explicit:
            for rule in self.ruleset.rules:
                if not self.ruleset.has_acted(rule):
                    warn(f"{rule!r} never acted: no backward pass reached its sites")

    def spec(self, target: Target) -> CaptureSpec:
        self.index.steps.hook_module(target)  # FSDP shows the real parameters only during a call
        self.ruleset.met.add(target)
        matches = self.ruleset.matches(target)
        return CaptureSpec(
            named=any(match.site.named for match in matches),
            timed=any(match.site.time_dim is not None for match in matches),
            is_root=self.index.is_root(target),
            restarts_without_grad=any(isinstance(match.rule, Route) for match in matches),
            names=(self.index.names(target),),
        )

    def loop_demand(self) -> LoopDemand:
        if not self.ruleset.loop_rules():
            return LoopDemand.NONE
        # After the first step, `on_event` raises if a loop turns out to have been missed.
        return LoopDemand.ALL if self.is_explicit and not self._has_stepped else LoopDemand.SEARCH

    def rewriter(self, target: Target) -> Rewriter | None:
        # A pattern chooses among the default sites, which depend on the loops around them too.
        if self.ruleset.matches(target) or any(
            not site.named and self.index.is_inside(site.target, target)
            for _, site in self.ruleset.all_matches()
        ):
            return TargetRules(target, (self.ruleset,))
        return None

    def on_backward(self, backward: BackwardPass) -> PassListener:
        self.index.steps.rehook_if_swapped()
        self.index.find_sites()
        return AfterPass(self.verify, backward)

    def verify(self, backward: BackwardPass) -> None:
        """Raises if a rule was skipped in a pass that has just ended."""
        state = self.ruleset.end(backward)
        if backward.raised or backward.creates_graph or self.index.is_closed:
            return
        for target in {call.target for call in backward.second_order}:
            if isinstance(target, Builtin):
                self._warn_of_second_order(target)
        if verify(self.ruleset, backward, state, self.is_explicit):
            self._has_stepped, self.index.since = True, TRACER.passes.begun

    def _warn_of_second_order(self, target: Builtin) -> None:
        for rule, site in self.ruleset.live_matches(target):
            self._warn_once(
                f"{rule!r} cannot act on the second-order gradient that site {site.name!r} gets "
                "from a create_graph pass, as in a gradient penalty. That part reaches the weights "
                "unchanged: use clip_grad_norm_ to bound it"
            )

    def on_event(self, event: TracerEvent) -> None:
        if self.index.on_event(event):
            self.ruleset.forget_matches()
        if isinstance(event, LoopCalled) and event.may_have_run_unseen:
            for rule, site in self.ruleset.matches(event.loop):
                raise RuntimeError(
                    f"{rule!r} may have missed the first steps of site {site.name!r}, a loop "
                    "outside any module's forward. Call sidecar.hooks.steer just before training"
                )
        if isinstance(event, LoopsHidden):
            check_hidden_loops(self.ruleset, event)
        if not isinstance(event, CallHidden):
            return
        target, obstacle = event.target, event.obstacle
        if obstacle is Obstacle.TRANSFORM:
            if self.ruleset.matches(target):
                self._warn_once(
                    "rules do not act under torch.func or jit.trace, as under create_graph"
                )
        elif obstacle is not Obstacle.ONLY_IN_BACKWARD or target.last_called < self.index.since:
            for rule, site in self.ruleset.live_matches(target):
                raise RuntimeError(f"{rule!r} cannot act on site {site.name!r}: {obstacle}")

    def may_act_on(self, target: Target) -> bool:
        """Whether a rule matches a target, which need not have proved to be a site yet."""
        return bool(self.ruleset.matches(target))

    def on_copy(self, target: Target, is_certain: bool) -> None:
        """Raises if copies train in the model's place, and warns if they may do so."""
        for rule, site in self.ruleset.matches(target)[:1]:
            message = f"{rule!r} cannot act on site {site.name!r}: {COPIED}"
            if is_certain:
                raise RuntimeError(message)
            self._warn_once(message)

    def on_error(self, error: Exception) -> None:
        raise error

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)

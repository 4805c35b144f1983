"""Stores in a run which steering rules act on the recorded model."""

import math
from typing import Any

from sidecar.terms.events import EventKind

from .._intercept.process import TRACER
from .._steering.rules import Rule
from .._steering.steering import Steering
from .recorder import Recorder

_BOUNDS = ("low", "high", "max_norm")


class RuleList:
    """Sends an event for each rule once, and again if the rule comes to act on other sites."""

    def __init__(self, recorder: Recorder[Any]) -> None:
        self._recorder = recorder
        self._looked_at: tuple[object, ...] = ()
        self._announced: list[dict[str, Any]] = []

    def announce(self) -> None:
        """Called before every pass, as `steer` may be opened at any time."""
        steerings = [each for each in TRACER.listeners if isinstance(each, Steering)]
        if not steerings:
            return
        index = self._recorder.index
        now = (len(index.paths), len(index.found), *(each.ruleset.rules for each in steerings))
        if now == self._looked_at:
            return
        self._looked_at = now
        described = [rule for steering in steerings for rule in self._describe(steering)]
        if new := [rule for rule in described if rule not in self._announced]:
            self._announced += new
            self._recorder.emit_event(EventKind.RULES, {"rules": new})

    def _describe(self, steering: Steering) -> list[dict[str, Any]]:
        """The rules of one handle that match the model, with the recorder's names for the sites."""
        recorder = self._recorder
        sites: dict[Rule, list[str]] = {}
        for target in recorder.index.paths:
            recorded = {site.layer: site.name for site in recorder.sites_of(target)}
            for rule, site in steering.ruleset.matches(target):
                names = sites.setdefault(rule, [])
                if site.layer in recorded:
                    names.append(recorded[site.layer])
        return [_entry(rule, sites[rule]) for rule in steering.ruleset.rules if rule in sites]


def _entry(rule: Rule, sites: list[str]) -> dict[str, Any]:
    entry = {"rule": repr(rule), "kind": rule.name, "signals": list(rule.signals), "sites": sites}
    bounds = {name: getattr(rule, name) for name in _BOUNDS if hasattr(rule, name)}
    return entry | {name: bound for name, bound in bounds.items() if math.isfinite(bound)}

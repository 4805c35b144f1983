"""Explains the gradients that a site missed: its calls were hidden, or they were second-order."""

from collections.abc import Collection

from sidecar.terms.reasons import DropReason

from .._base.modules import has_own_forward
from .._graph.calls import Call
from .._graph.targets import Builtin, CustomModule, Fused, Target
from .._signals.builtin import SECOND_ORDER
from .._signals.choice import SignalChoice
from .._signals.tape import Tape
from .._sites.index import SiteIndex
from .._sites.site import Site
from .._sites.unseen import may_hide_loop, why_unseen
from .problems import Problems
from .sinks import StepSink

_NO_SHARE = (
    "a create_graph pass went through it, and what its parameters get from second-order "
    "gradients is in no timestep's share"
)


def explain_unreached(
    index: SiteIndex,
    problems: Problems,
    chosen: list[Target],
    sites: set[Target],
    reached: set[Target],
    trained: Collection[Target | None],
) -> dict[Target, str]:
    """Says why targets that were trained got no gradient, and warns if that will not change.

    `chosen` are the targets that the user's patterns allow, and `sites` those that are sites now.
    """
    reasons: dict[Target, str] = {}
    for target in chosen:
        is_site = target in sites
        if target in reached or (target.last_called >= index.since and not is_site):
            continue
        # Mixed-precision libraries replace the whole model's `forward`, which hides no site.
        is_wrapped = bool(reached) and index.is_root(target) and has_own_forward(target.module)
        reason = None
        if is_site or (may_hide_loop(target) and not is_wrapped):
            reason = why_unseen(index, target)
        if reason is None and (not is_site or target.history.last is not None):
            continue
        if not any(index.is_inside(inner, target) for inner in trained if inner is not None):
            continue
        if reason is None:
            reasons[target] = problems.reason_for(index.paths[target]) or DropReason.EARLY
        elif is_site or not any(index.is_inside(target, outer) for outer in reasons):
            reasons[target] = reason
            problems.miss(index.paths[target], reason)
    return reasons


def name_second_order(recorder: object, tape: Tape, signals: SignalChoice, sink: StepSink) -> None:
    """Reports the signals that miss a second-order gradient, which passes none of our hooks."""
    backward = tape.backward
    for site in tape.sites:
        calls = [each for each in backward.second_order if each.target is site.target]
        calls = [each for each in calls if recorder in each.recorders]
        if calls and isinstance(site.target, CustomModule) and "params" in signals.groups:
            sink.miss(site, "params", _NO_SHARE)
        elif isinstance(site.target, Builtin) and _is_unnoticed(calls, tape):
            missed = _replayed_signals(site, signals)
            if missed:
                sink.miss(site, ",".join(missed), SECOND_ORDER)


def _is_unnoticed(calls: list[Call], tape: Tape) -> bool:
    """Whether the pass reached none of the calls. If it did, their collector has warned."""
    return bool(calls) and not any(call in tape.backward.reached for call in calls)


def _replayed_signals(site: Site, signals: SignalChoice) -> list[str]:
    target = site.target
    assert isinstance(target, Builtin)
    wanted = [each for each in target.family.signals(target.module) if signals.wants(site, each)]
    if isinstance(target, Fused):
        return wanted
    return [each for each in wanted if each not in target.family.states]  # hooks see a cell's

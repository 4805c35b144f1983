"""Warns of the signals that miss a second-order gradient, as from a gradient penalty."""

from .._graph.calls import Call
from .._graph.targets import Builtin, CustomModule, Fused
from .._signals.builtin import SECOND_ORDER
from .._signals.choice import SignalChoice
from .._signals.tape import Tape
from .._sites.site import Site
from .sinks import StepSink

_NO_SHARE = (
    "a create_graph pass went through it, and what its parameters get from second-order "
    "gradients is in no timestep's share"
)


def name_second_order(
    recorder: object, tape: Tape, signals: SignalChoice, sink: StepSink[object]
) -> None:
    """Reports each such signal. The gradient enters a call from inside, and passes no hook."""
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

"""Wiring mistakes that show between calls or between steps, and so in no single health check."""

from dataclasses import dataclass
from typing import Any

from sidecar.terms.events import EventKind

from .._graph.backward import BackwardPass
from .._graph.calls import Call
from .._graph.needs import CallObserver
from .._graph.node_hooks import ports_of
from .._graph.targets import Builtin, Fused, Target
from .recorder import Recorder
from .rule_list import RuleList
from .state_arguments import FEWEST_CALLS, StateArguments, may_take_state

_FIRST_PASSES, _LATER_GAP = 8, 100  # the passes before which calls' arguments are looked at
_FEWEST_GROWTHS = 3


@dataclass(slots=True)
class _Growth:
    """A site's latest sequence, as it was at the last pass that kept its graph."""

    serial: int
    first: int
    """Its timesteps at the first such pass."""
    timesteps: int
    times: int = 0
    report_at: int = _FEWEST_GROWTHS


class WiringWatch:
    """Reports a recorder's wiring mistakes, and the rules that act on its model, as events."""

    def __init__(self, recorder: Recorder[Any], finds_mistakes: bool) -> None:
        self._recorder, self._finds_mistakes = recorder, finds_mistakes
        self._rules = RuleList(recorder)
        self._passes = 0
        self._arguments: dict[Target, StateArguments] = {}
        self._growths: dict[Target, _Growth] = {}
        self._unlinked: set[Target] = set()

    def observers(self, target: Target) -> tuple[CallObserver, ...]:
        """What must see a target's calls. Nothing, once they have formed a sequence."""
        if not self._finds_mistakes or target.history.longest > 1 or target in self._unlinked:
            return ()
        if target not in self._arguments:
            if not (may_take_state(target) and self._recorder.candidates(target)):
                return ()
            self._arguments[target] = StateArguments(target, self._is_looking)
        return (self._arguments[target],)

    def before_pass(self, backward: BackwardPass) -> None:
        """Called before the recorder chooses the pass's sites, as it may add one."""
        try:
            self._rules.announce()
            if self._finds_mistakes and not backward.creates_graph:
                if self._is_looking():
                    self._find_unlinked(backward)
                if backward.retains_graph and backward.is_complete:
                    self._find_growing()
                self._passes += 1
        except Exception as error:
            self._recorder.problems.fail(error)

    def _is_looking(self) -> bool:
        return self._passes < _FIRST_PASSES or self._passes % _LATER_GAP == 0

    def _find_unlinked(self, backward: BackwardPass) -> None:
        """Reports each cell that was not handed its state, and makes it a site."""
        index = self._recorder.index
        mistakes = {target: seen.take_mistake() for target, seen in self._arguments.items()}
        for target, path in list(index.paths.items()):  # outer modules come first
            mistake = mistakes.get(target)
            if mistake is None or self._has_recurrence(target):
                continue
            if any(outer in self._unlinked for outer in (target, *index.ancestors(target))):
                continue
            calls = _calls_in(backward, target)
            if len(calls) < FEWEST_CALLS or not all(map(_is_one_timestep, calls)):
                continue
            self._unlinked.add(target)
            index.found.add(target)
            index.invalidate()
            detail = {"code": "state_not_passed", "site": path, "calls": len(calls)}
            self._recorder.emit_event(EventKind.WIRING, detail | mistake._asdict())

    def _has_recurrence(self, target: Target) -> bool:
        """Whether a module's calls are linked, or it holds something that runs through time."""
        index = self._recorder.index
        if target.history.longest > 1:
            return True
        return any(
            isinstance(inner, Builtin) or inner.history.longest > 1
            for inner in index.paths
            if target in index.ancestors(inner)
        )

    def _find_growing(self) -> None:
        """Reports each sequence that goes on from pass to pass, again whenever it has doubled."""
        for site in {site.target: site for site in self._recorder.sites()}.values():
            last = site.target.history.last
            if last is None:
                continue
            sequence = last.sequence
            timesteps = sequence.length(site.time_dim)
            growth = self._growths.get(site.target)
            if growth is None or growth.serial != sequence.serial:
                report_at = growth.report_at if growth else _FEWEST_GROWTHS
                growth = _Growth(sequence.serial, timesteps, timesteps, 0, report_at)
                self._growths[site.target] = growth
            if timesteps > growth.timesteps:
                growth.timesteps, growth.times = timesteps, growth.times + 1
            if growth.times >= growth.report_at:
                growth.report_at *= 2
                detail = {"code": "state_not_detached", "site": site.path, "first": growth.first}
                detail |= {"timesteps": timesteps, "steps": growth.times + 1}
                self._recorder.emit_event(EventKind.WIRING, detail)


def _calls_in(backward: BackwardPass, target: Target) -> set[Call]:
    """The calls of a target that the pass is about to go through."""
    ports = (port for node in backward.graph.nodes for port in ports_of(node))
    return {call for call, _, _ in ports if call.target is target}


def _is_one_timestep(call: Call) -> bool:
    time_dim = 0 if isinstance(call.target, Fused) else None
    return call.position.sequence.length(time_dim) == 1

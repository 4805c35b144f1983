"""Finds mistakes that show only across calls or steps: a state never passed, or never detached."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sidecar.terms.events import EventKind
from sidecar.terms.guards import own_errors

from .._base.private import readable
from .._graph.backward import BackwardPass
from .._graph.calls import Call
from .._graph.forward_hooks import BeforeForward
from .._graph.node_hooks import receivers_of
from .._graph.targets import Builtin, Fused, Target
from .._recording.recorder import Recorder
from .._sites.site import Site
from .state_arguments import StateArguments, may_take_state

# The steps in which calls' arguments are looked at.
_FIRST_STEPS, _EARLY_GAP, _LATER_GAP = 8, 10, 100
_FEWEST_GROWTHS = 3
_SAMPLED = 64  # values of each weight, to tell whether it has changed


def looks_at_arguments(age: int, is_due: bool) -> bool:
    """Whether to inspect the arguments of calls, `age` steps into a run."""
    return age < _FIRST_STEPS or (
        is_due and age % (_EARLY_GAP if age < _LATER_GAP else _LATER_GAP) == 0
    )


class WiringWatch:
    """Reports a recorder's wiring mistakes as events."""

    def __init__(self, recorder: Recorder[Any], finds_mistakes: bool) -> None:
        self._recorder, self._finds_mistakes = recorder, finds_mistakes
        self._arguments: dict[Target, StateArguments] = {}
        self._growth = _GrowthWatch(recorder)
        self._unlinked: set[Target] = set()

    def hooks(self, target: Target) -> tuple[BeforeForward, ...]:
        """Returns the forward hooks for a target's calls, until those calls form a sequence."""
        if not self._finds_mistakes or target.history.longest > 1 or target in self._unlinked:
            return ()
        if target not in self._arguments:
            if not (may_take_state(target) and self._recorder.candidates(target)):
                return ()
            self._arguments[target] = StateArguments(target)
        return (self._arguments[target].before_call,)

    def before_pass(self, backward: BackwardPass, is_looking: bool) -> None:
        """Called before the recorder chooses the pass's sites, as it may add one."""
        try:
            self._forget_dead()
            if self._finds_mistakes and not backward.creates_graph:
                if is_looking:
                    self._find_unlinked(backward)
                if backward.retains_graph and backward.is_complete:
                    self._growth.before_pass()
        except own_errors() as error:
            self._recorder.problems.fail(error)

    def _forget_dead(self) -> None:
        """Drops the modules that were freed. A script may copy its model at every step."""
        for target in [each for each in self._arguments if each.has_died]:
            del self._arguments[target]
        self._unlinked = {each for each in self._unlinked if not each.has_died}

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
            if not calls or not all(map(_is_one_timestep, calls)):
                continue
            self._unlinked.add(target)
            index.found.add(target)
            index.invalidate()
            detail = {"code": "state_not_passed", "site": path}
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


def _calls_in(backward: BackwardPass, target: Target) -> set[Call]:
    """The calls of a target that the pass is about to go through."""
    ports = (port for node in backward.graph.nodes for port in receivers_of(node))
    return {call for call, _, _ in ports if call.target is target}


def _is_one_timestep(call: Call) -> bool:
    time_dim = 0 if isinstance(call.target, Fused) else None
    return call.position.sequence.length(time_dim) == 1


@dataclass(slots=True)
class _Growth:
    """A site's latest sequence, as it was at the last backward pass with `retain_graph=True`."""

    serial: int
    first: int
    """The sequence's length at the first such pass."""
    timesteps: int
    times: int = 0
    updates: int = 0
    """How many of the `times` that the sequence grew came after an update of the model."""
    weights: list[Any] = field(default_factory=list)


class _GrowthWatch:
    """Finds a state that is never detached, so that its sequence grows with every step.

    It reports one that has grown three times, and again each time that count doubles.
    """

    def __init__(self, recorder: Recorder[Any]) -> None:
        self._recorder = recorder
        self._growths: dict[Target, _Growth] = {}
        self._reported: dict[Target, tuple[bool, int]] = {}

    def before_pass(self) -> None:
        """Called before each backward pass with `retain_graph=True`."""
        for site in {site.target: site for site in self._recorder.sites()}.values():
            last = site.target.history.last
            if last is None:
                continue
            serial, timesteps = last.sequence.serial, last.sequence.length(site.time_dim)
            growth = self._growths.get(site.target)
            if growth is None or growth.serial != serial:
                self._growths[site.target] = _Growth(serial, timesteps, timesteps)
            elif timesteps > growth.timesteps:
                growth.timesteps = timesteps
                growth.times += 1
                growth.updates += _was_trained(site.target, growth)
                self._report(site, growth)

    def _report(self, site: Site, growth: _Growth) -> None:
        is_trained = growth.updates > 1
        was_trained, times = self._reported.get(site.target, (False, 0))
        if growth.times < _FEWEST_GROWTHS or (is_trained, growth.times) < (was_trained, 2 * times):
            return
        self._reported[site.target] = is_trained, growth.times
        detail = {
            "code": "state_not_detached",
            "site": site.path,
            "first": growth.first,
            "timesteps": growth.timesteps,
            "steps": growth.times + 1,
            "trained": is_trained,
        }
        self._recorder.emit_event(EventKind.WIRING, detail)


def _was_trained(target: Target, growth: _Growth) -> bool:
    """Whether the weights changed, or their gradients were cleared, since the last pass.

    If not, the passes may only be adding up the losses of one episode. Values are compared because
    an update through `.data` leaves no other trace. Weights on a GPU are not read.
    """
    if target.module is None:
        return False
    trained = [each for each in target.module.parameters() if each.requires_grad]
    before, growth.weights = growth.weights, [_sample(each) for each in trained if readable(each)]
    is_cleared = bool(trained) and all(each.is_leaf and each.grad is None for each in trained)
    return is_cleared or (bool(before) and before != growth.weights)


def _sample(weight: Tensor) -> list[Any]:
    return weight.detach().flatten()[:_SAMPLED].tolist()

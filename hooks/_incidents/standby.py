"""Standby: a step that is not recorded keeps its tensors, in case it is an incident."""

from dataclasses import replace

from sidecar.terms.guards import own_errors
from sidecar.terms.reasons import DropReason
from sidecar.terms.signals import Group

from .._base.options import Scale
from .._graph.backward import BackwardPass
from .._graph.saved import ChangedInPlace
from .._graph.spec import CaptureSpec
from .._graph.targets import Builtin, Fused, Target
from .._intercept.call_log import link_logged
from .._recording.payload import Payload, StatsSink
from .._recording.recorder import KeptPass, Recorder
from .._signals.builtin import BuiltinSignals
from .._signals.outputs import Outputs
from .._signals.streamed import StreamedStates
from .._signals.tape import Tape
from .._signals.values import Values
from .._sites.site import Site
from .._sites.steps import parameters_of

# The other collectors hook the graph, which is too slow for every step.
_COLLECTORS = (BuiltinSignals, Outputs, StreamedStates, Values)


def why_not_kept(target: Target, after_incident: bool) -> str | None:
    """Why a site is not kept on standby, or None if it is. After an incident, more are kept."""
    if not (target.kept_on_standby or after_incident):
        return "following a compiled loop, or one without a module, at every step would be slow"
    if target.undoes_checkpoint:
        return "keeping its calls at every step would take the memory that its checkpoint saves"
    is_subclass = isinstance(target, Builtin) and not target.has_torch_forward
    if is_subclass and target.matches_builtin:  # type: ignore[attr-defined]
        weights = parameters_of(target).values()
        if any(each is not None and not each.is_cpu for each in weights):
            return "comparing it with LSTMCell would wait for the GPU at every call"
    return None


def standby_spec(target: Target, spec: CaptureSpec) -> CaptureSpec:
    """The cheap part of what a recorded step needs of a site."""
    if isinstance(target, Builtin):
        return replace(spec, is_standby=True)
    return replace(spec, is_standby=True, groups=spec.groups & {Group.STATE, Group.VALUES})


class StandbyPass:
    """The calls of a backward pass that is not recorded. Nothing is computed before `reduce`."""

    __slots__ = ("_backward", "_recorder", "_scale", "_sites", "is_held", "kept")

    def __init__(
        self, recorder: Recorder[StatsSink], backward: BackwardPass, sites: list[Site], scale: Scale
    ) -> None:
        self._recorder, self._backward, self._sites, self._scale = recorder, backward, sites, scale
        self.kept: KeptPass[StatsSink] | None = None
        self.is_held = False

    def hold(self) -> None:
        """Keeps the calls' tensors after the pass has ended, for a device's numbers to arrive."""
        self.is_held = True
        self._backward.hold()

    def start_tape(self) -> KeptPass[StatsSink]:
        """Makes the tape. Call it before the pass runs, unless all the sites' calls are logged."""
        if self.kept is None:
            recorder, sites = self._recorder, self._sites
            sink = recorder.new_sink(self._scale)
            sink.entering = all(
                isinstance(site.target, Fused) and site.target.history.longest == 1
                for site in sites
            )
            tape = Tape(recorder, self._backward, sites, recorder.signals, sink, _COLLECTORS)
            self.kept = KeptPass(tape, sink)
        return self.kept

    def reduce(self) -> Payload | str:
        """Computes the step's record, or returns the reason why it has none."""
        try:
            if (reason := link_logged(self._backward)) is not None:
                return reason
            kept = self.start_tape()
            kept.tape.reduce()
            if kept.sink.size.is_too_large:
                return DropReason.TOO_LARGE
            return kept.sink.lay_out() if kept.sink.blocks else DropReason.UNREACHED
        except ChangedInPlace:
            return DropReason.CHANGED_IN_PLACE
        except own_errors() as error:
            return self._recorder.problems.fail(error)

    def discard(self) -> None:
        """Frees the tensors. Call it once."""
        if self.kept is not None:
            self.kept.tape.discard()
        if self.is_held:
            self._backward.release()

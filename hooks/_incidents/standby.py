"""What is kept of a step that is not chosen, in case it turns out to be an incident."""

from dataclasses import replace

from sidecar.terms.signals import Group

from .._graph.backward import BackwardPass
from .._graph.needs import Needs
from .._graph.targets import Builtin, Fused, Target
from .._recording.payload import Reducing
from .._recording.recorder import KeptPass, Recorder
from .._signals.builtin import BuiltinSignals
from .._signals.outputs import Outputs
from .._signals.tape import Tape
from .._sites.site import Site
from .._sites.steps import parameters_of

# The others do their work while the pass runs, so keeping a step for them would not be cheap.
_COLLECTORS = (BuiltinSignals, Outputs)


def why_not_kept(target: Target) -> str | None:
    """Why a site is not kept on standby, if it is not."""
    if not target.kept_on_standby:
        return "following a loop without a module at every step would slow training"
    return why_keeping_changes_training(target)


def why_keeping_changes_training(target: Target) -> str | None:
    """Some built-ins on a GPU are recorded only at the steps that the user chose."""
    if not isinstance(target, Builtin):
        return None
    if not any(each is not None and not each.is_cpu for each in parameters_of(target).values()):
        return None
    if target.matches_builtin and not target.has_torch_forward:
        return "comparing it with LSTMCell would wait for the GPU at every call"
    return None


def standby_needs(target: Target, needs: Needs) -> Needs:
    """The cheap part of what a chosen step needs of a site."""
    if isinstance(target, Builtin):
        return replace(needs, is_standby=True)
    return replace(needs, is_standby=True, groups=needs.groups & {Group.STATE})


def keep_on_standby(
    recorder: Recorder[Reducing], backward: BackwardPass, sites: list[Site], sink: Reducing
) -> KeptPass[Reducing]:
    """Starts a tape that adds no hook to the pass."""
    sink.entering = all(
        isinstance(site.target, Fused) and site.target.history.longest == 1 for site in sites
    )
    return KeptPass(Tape(recorder, backward, sites, recorder.signals, sink, _COLLECTORS), sink)

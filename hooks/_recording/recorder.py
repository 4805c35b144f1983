"""What `capture` and `watch` share: choosing sites, keeping a pass, and saying what is missing."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from sidecar.terms.events import EventKind
from sidecar.terms.guards import own_errors
from sidecar.terms.reasons import DropReason
from sidecar.terms.signals import Group, matches

from .._base.options import Options, Scale
from .._graph.backward import BackwardPass
from .._graph.events import CallHidden, LoopsHidden, Obstacle, TracerEvent
from .._graph.forward_hooks import BeforeForward
from .._graph.protocols import Listener
from .._graph.saved import ChangedInPlace
from .._graph.spec import CaptureSpec
from .._graph.targets import Builtin, Target
from .._intercept.process import TRACER
from .._signals.choice import SignalChoice
from .._signals.influence.sites import InfluenceSites
from .._signals.tape import Tape
from .._sites import checks
from .._sites.index import SiteIndex
from .._sites.select import (
    Patterns,
    candidates,
    chooses,
    has_loop_in_a_method,
    is_live,
    may_choose_loop,
)
from .._sites.site import Site
from .._sites.unseen import COPIED
from .missed import explain_unreached, name_second_order
from .problems import Problems
from .sinks import StepSink

SinkType = TypeVar("SinkType", bound=StepSink)


@dataclass(frozen=True, slots=True)
class KeptPass(Generic[SinkType]):
    """A pass's tape, and the sink that it will be reduced into."""

    tape: Tape
    sink: SinkType


class Recorder(Listener, Generic[SinkType]):
    """Records one model. A subclass says which passes to keep, and what becomes of them."""

    def __init__(
        self,
        model: Any,
        sites: Patterns,
        signals: tuple[str, ...],
        options: Options,
        spec: CaptureSpec,
        is_explicit: bool = True,
    ) -> None:
        """`spec` is what the subclass's sink needs of every site."""
        self.is_explicit, self.patterns = is_explicit, sites
        self.index = SiteIndex(self, model, options, sites or ())
        self.problems = Problems(self.emit_event)
        self.influence: InfluenceSites | None = None
        self._candidates: dict[Target, list[Site]] = {}
        self.choose_signals(signals, spec)

    def choose_signals(self, signals: tuple[str, ...], spec: CaptureSpec) -> None:
        """Sets what is recorded. While the index is open, invalidate it afterwards."""
        self.signals = SignalChoice(signals)
        if not self.signals.names_influence:
            self.influence = None
        elif self.influence is None:
            self.influence = InfluenceSites(self.index, self.patterns, self.emit_event)
        if Group.VALUES in self.signals.groups:
            spec = replace(spec, statistics=True)  # which keeps the forward values
        self._site_spec = replace(spec, records=True, groups=self.signals.groups)
        self._may_record_loops: bool | None = None

    @abstractmethod
    def new_sink(self, scale: Scale) -> SinkType:
        """The sink for one pass."""

    def emit_event(self, kind: EventKind, detail: dict[str, Any]) -> None:
        """Stores an event, if there is a place for one."""

    def check_names(self) -> None:
        """Raises UsageError for a site or signal that the model cannot have."""
        checks.check_sites(self.index, "sites", self.patterns or ())
        checks.check_dims(self.index)
        checks.check_signals(self.index, self.patterns, self.signals.patterns)

    def open(self) -> None:
        """Starts recording."""
        self.index.open()
        self._candidates.clear()

    def close(self) -> None:
        """Stops recording."""
        if not self.index.is_closed:
            self.index.close()

    def follows_compiled(self) -> bool:
        return True

    def accepts(self, target: Target) -> bool:
        """Whether a target is this recorder's to record."""
        return True

    def candidates(self, target: Target) -> list[Site]:
        """A target's sites that the patterns allow, whether or not they are sites yet."""
        if not self.accepts(target):
            return []
        if target not in self._candidates:
            self._candidates[target] = candidates(self.index, target, self.patterns)
        return self._candidates[target]

    def sites_of(self, target: Target) -> list[Site]:
        """A target's live sites."""
        if target not in self.index.paths:
            return []
        return [site for site in self.candidates(target) if is_live(self.index, site)]

    def sites(self) -> list[Site]:
        """The sites of all modules and taps."""
        index = self.index
        named = {*(self.patterns or ()), *index.options.time_dim}
        likely = [
            each for each, path in index.paths.items() if index.is_default(each) or path in named
        ]
        return [site for target in likely for site in self.sites_of(target)]

    def site_names(self) -> list[str]:
        """The name of every site so far, those of `influence` too."""
        names = [site.name for site in self.sites()]
        if self.influence is not None:
            names += self.influence.names()
        return list(dict.fromkeys(names))

    def _tensor_sites(self) -> list[Site]:
        signals, patterns = self.signals.patterns, self.patterns or ("*",)
        if not any(matches(signal, "param") or signal == "param.*" for signal in signals):
            return []
        return [
            Site(name, target, self.index.names(target), named=True)
            for name, target in self.index.tensors.items()
            if any(chooses(pattern, name) for pattern in patterns)
        ]

    def spec(self, target: Target) -> CaptureSpec:
        index = self.index
        index.steps.hook_module(target)  # FSDP shows the real parameters only during a call
        sites = self.candidates(target)
        if not (sites or self._loop_matters(target)):
            return CaptureSpec()
        return replace(
            self._site_spec if sites else CaptureSpec(records=True),
            may_summarise=self._site_spec.may_summarise and all(s.batch_dim is None for s in sites),
            named=any(site.named for site in sites),
            timed=any(site.time_dim is not None for site in sites),
            is_root=index.is_root(target),
            names=(index.names(target),),
            inner_hooks=self._influence_hooks(target),
        )

    def _influence_hooks(self, target: Target) -> tuple[BeforeForward, ...]:
        if self.influence is not None and self.accepts(target) and self.influence.follows(target):
            return (self.influence.before_call,)
        return ()

    def _loop_matters(self, target: Target) -> bool:
        """Whether a module must be traced only to find out which sites a pattern chooses.

        A pattern chooses among the default sites, which depend on the loops around them.
        """
        paths = set(self.index.paths.values())
        return not isinstance(target, Builtin) and not paths.issuperset(self.patterns or ())

    def prepare(self, backward: BackwardPass, is_due: bool) -> bool:
        """Brings the sites up to date before a pass. False if nothing may be kept of it."""
        index = self.index
        index.steps.rehook_if_swapped()
        if is_due and index.find_sites():
            index.invalidate()
        if backward.capturing:  # chosen or not: the graph's replays will run no Python
            for site in self.sites():
                self.problems.miss(site.name, Obstacle.CUDA_GRAPH)
        return not backward.capturing

    def scale_of(self, backward: BackwardPass) -> Scale:
        """The loss scale of a pass that is about to run."""
        return self.index.options.scale(partial(TRACER.scales.of, backward.graph))

    def keep(self, backward: BackwardPass, sink: SinkType) -> KeptPass[SinkType]:
        """Starts a tape of all sites and signals."""
        sites = [*self.sites(), *self._tensor_sites()]
        tape = Tape(self, backward, sites, self.signals, sink, influence=self.influence)
        return KeptPass(tape, sink)

    def has_calls_in(self, backward: BackwardPass) -> bool:
        """Whether a pass reached any call that was traced for this recorder."""
        if self.influence is not None and self.influence.last_pass == TRACER.passes.begun:
            return True
        return any(self in call.recorders for call in backward.reached)

    def reduce(self, backward: BackwardPass, kept: KeptPass[SinkType] | None) -> SinkType | str:
        """Reduces the tape, and returns its sink. If the pass gave nothing, returns why."""
        failure = self.problems.take_failure()
        if backward.raised:
            return DropReason.RAISED
        if backward.capturing:
            return DropReason.CUDA_GRAPH
        if kept is None or failure is not None:
            return failure or DropReason.EARLY
        try:
            reached = kept.tape.reduce()
        except ChangedInPlace:
            return DropReason.CHANGED_IN_PLACE
        except own_errors() as error:
            return self.problems.fail(error)

        index, sink = self.index, kept.sink
        sink.note_approximate(backward.approximate)
        if backward.second_order:
            name_second_order(self, kept.tape, self.signals, sink)
        # The original of a functional copy gets gradients with no call of its own.
        seen = {index.paths.get(target) for target in reached}
        chosen = [each for each, path in index.paths.items() if path not in seen]
        chosen = list(filter(self.candidates, chosen))
        sites, trained = {site.target for site in kept.tape.sites}, index.steps.trained_in(backward)
        reasons = explain_unreached(index, self.problems, chosen, sites, reached, trained)
        if sink.blocks:
            for target, reason in reasons.items():
                if reason is DropReason.EARLY:
                    self.problems.miss(index.paths[target], reason)
            return sink
        for reason in (*reasons.values(), *sink.missed):
            return reason
        if self.has_calls_in(backward):
            return DropReason.UNREACHED
        is_copied = any(reason == COPIED for _, reason in self.problems.not_captured)
        return COPIED if is_copied else DropReason.EARLY

    def on_event(self, event: TracerEvent) -> None:
        if self.index.on_event(event):
            self._candidates.clear()
            self._may_record_loops = None
        if isinstance(event, LoopsHidden) and self.loop_demand():
            self._name_hidden_loops(event)
        if not isinstance(event, CallHidden) or event.obstacle is Obstacle.TRANSFORM:
            return
        target = event.target
        # An implicit layer is called during backward, but in the forward pass too.
        if event.obstacle is Obstacle.ONLY_IN_BACKWARD and target.last_called >= self.index.since:
            return
        if self.sites_of(target):
            self.problems.miss(self.index.paths[target], event.obstacle)

    def may_record_loops(self) -> bool:
        """Whether the options allow a loop without a module to be a site."""
        if self._may_record_loops is None:
            has_signal = not self.signals.groups.isdisjoint(
                (Group.STATE, Group.REACH, Group.VALUES)
            )
            is_chosen = self.patterns is None or may_choose_loop(self.index, self.patterns)
            self._may_record_loops = self.index.options.loops and has_signal and is_chosen
        return self._may_record_loops

    def _name_hidden_loops(self, event: LoopsHidden) -> None:
        """Warns of the sites that are missed because loops cannot be traced."""
        index, owner = self.index, event.owner
        if owner is not None:
            if owner in index.paths and self.accepts(owner):
                self.problems.miss(index.paths[owner], event.obstacle)
            return
        loops = [site for loop in index.loops() for site in self.sites_of(loop)]
        for site in loops:
            self.problems.miss(site.name, event.obstacle)
        if loops and event.is_cut_short:
            self.problems.failure = event.obstacle
        has_sequence = any(each.is_always_site or each.history.longest > 1 for each in index.paths)
        if not loops and (not has_sequence or has_loop_in_a_method(index)):
            self.problems.miss(index.whole, event.obstacle)

    def on_error(self, error: Exception) -> None:
        self.problems.failure = self.problems.fail(error)

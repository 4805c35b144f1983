"""The listener behind `watch` and `sidecar run`: it counts steps, and sends the chosen ones.

A step is "due" if the schedule selects it for recording. Other steps may be "on standby": they keep
references to their tensors, and are recorded only if they have an incident, such as a NaN.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from torch import nn

from sidecar.protocol.control import LiveSettings
from sidecar.protocol.launch import Destination, RecordConfig
from sidecar.terms.events import EventKind
from sidecar.terms.guards import own_errors
from sidecar.terms.reasons import DropReason
from sidecar.terms.sites import SiteKind, SiteStructure
from sidecar.terms.terminal import say

from .._base.modules import class_name, unwrap
from .._base.options import Options, Scale
from .._graph.backward import BackwardPass, Graph
from .._graph.events import GraphCalled, Joined, Reminder, TracerEvent
from .._graph.protocols import LoopDemand, PassListener, guarded
from .._graph.spec import CaptureSpec
from .._graph.targets import Target
from .._health.between_steps import WiringWatch, looks_at_arguments
from .._health.schedule import HealthChecks, HealthPass
from .._incidents import standby
from .._incidents.flight import FinishedStep
from .._incidents.grad_norm import GradNormMeter, StepMetrics
from .._incidents.monitor import StepMonitor
from .._intercept.call_log import keep_logged_weights, link_logged
from .._intercept.contexts import plan_now
from .._intercept.loops.target import LoopCalled
from .._intercept.process import TRACER
from .._learning.checks import LearningChecks
from .._recording.payload import Payload, StatsSink
from .._recording.recorder import KeptPass, Recorder
from .._recording.rule_list import RuleList
from .._recording.schedule import Schedule, StepCounter
from .._recording.sender import IN_GROUP, LazySender, ModelSender
from .._signals.choice import SignalChoice
from .._signals.tape import Tape
from .._sites.site import Site
from .idle import IdleDetector
from .mode import StepMode
from .peers import Peers

_FULL_AFTER_INCIDENT = 3  # steps that keep costly sites, after an incompletely recorded incident

_NO_NUMBERS = StepMetrics(None, None, None, None)
_SITES_PER_EVENT = 100  # an event's size is limited


class Host(Protocol):
    """The watcher's owner, which provides its sender: the user's `watch`, or the launcher."""

    is_explicit: bool

    def accepts(self, watcher: "Watcher", target: Target) -> bool:
        """Whether a target is this watcher's to record."""

    def sender_for(self, watcher: "Watcher") -> ModelSender | None:
        """Returns the watcher's sender, or None if the watcher should send nothing yet."""

    def named_sender(self, watcher: "Watcher") -> ModelSender | None:
        """A sender even for a model with no site, so that its learning checks are stored."""


@dataclass(slots=True)
class _Pass(PassListener):
    """What a watcher holds during one backward pass."""

    watcher: "Watcher"
    backward: BackwardPass
    is_measured: bool = False
    scale: Scale = None
    meter: GradNormMeter | None = None
    on_standby: standby.StandbyPass | None = None
    kept: KeptPass[StatsSink] | None = None
    why_not_full: str | None = None
    health: HealthPass | None = None

    def extend(self, graph: Graph) -> None:
        for kept in (self.kept, self.on_standby.kept if self.on_standby else None):
            if kept is not None:
                kept.tape.extend(graph)
        if self.health is not None:
            self.health.extend(graph)

    def finish(self) -> None:
        try:
            self.watcher.end_pass(self)
        finally:
            if self.kept is not None:
                self.kept.tape.discard()
            if self.on_standby is not None:
                self.on_standby.discard()
            if self.health is not None:
                self.health.discard()


class _StandbySites(NamedTuple):
    """The sites that a step on standby keeps. Cached until `Registry.changes` increases."""

    changes: int
    sites: list[Site]
    are_logged: bool
    why_not_full: str | None


class Watcher(Recorder[StatsSink]):
    """Records one model into a run."""

    follows_optimizers = True

    def __init__(self, model: Any, config: RecordConfig, options: Options, host: Host) -> None:
        spec = _spec_for(config.signals)
        super().__init__(model, config.sites, config.signals, options, spec, host.is_explicit)
        self.class_name = class_name(unwrap(model)) if isinstance(model, nn.Module) else "model"
        self._config, self._host = config, host
        self._settings = LiveSettings(config.every, config.signals, config.tensors)
        self._has_resumed = False
        self._traced: tuple[int, int] | None = None
        self.counter, self._schedule = StepCounter(config.start_step), Schedule(config.every)
        self._health = HealthChecks(self, config.every) if config.health else None
        self._lazy_sender = LazySender(lambda: host.sender_for(self), self._flush)
        self.connect = self._lazy_sender.connect
        self._monitor = StepMonitor(self, config, self.counter, self.connect)
        self._wiring = WiringWatch(self, config.health)
        self._learning = LearningChecks(
            self, self.counter, self._monitor.copy_queue, self._emit_check, config.health
        )
        self._peers = Peers(
            self.index.parameter_ids, self._lazy_sender, self.emit_event, host.is_explicit
        )
        self._last_step_ended = self.index.since
        self._announced_sites: set[str] = set()
        self._has_announced_chain = self._has_advised_on_size = False
        self._rules, self._listeners_seen = RuleList(self), 0
        self._is_waiting = False
        """Some copy from a device may not have arrived yet."""
        self._standby_sites: _StandbySites | None = None
        self._idle = IdleDetector(self._update_mode)
        self._mode = StepMode(False, False, False, None, True)
        self._update_mode()

    @property
    def sender(self) -> ModelSender | None:
        """None until the host has given one."""
        return self._lazy_sender.sender

    def open(self) -> None:
        super().open()
        if self._config.trace is not None:
            self._monitor.trace.request(*self._config.trace)

    def close(self) -> None:
        self._lazy_sender.close()
        self._monitor.close()
        super().close()

    def _flush(self, sender: ModelSender) -> None:
        guarded(self, self._monitor.finish, sender)
        if self._monitor.flight.has_stored:
            guarded(self, self._announce_sites)

    def emit_event(self, kind: EventKind, detail: dict[str, Any]) -> None:
        self._lazy_sender.emit_event(kind, detail, self.counter.now.step)

    def _emit_check(self, detail: dict[str, Any], step: int) -> None:
        if (sender := self.connect() or self._host.named_sender(self)) is not None:
            sender.emit_event(EventKind.LEARNING, detail, step)

    def accepts(self, target: Target) -> bool:
        return self._host.accepts(self, target)

    def _update_mode(self) -> None:
        """Decides what to keep of the next step."""
        step, monitor = self.counter.now.step, self._monitor
        sender = self._lazy_sender.sender
        if sender and (now := sender.link.settings.at(sender.name, step)) is not self._settings:
            self._apply(now)
        if sender and (steps := sender.link.settings.traces.get(sender.name)) != self._traced:
            self._traced = steps
            monitor.trace.request(*steps or (0, -1))
        is_idle, age = self._idle.is_idle, step - self._config.start_step
        is_due = self._schedule.is_due(step) and not is_idle
        # Under `sidecar run`, a model that sends nothing costs nothing between recorded steps.
        may_send = self.is_explicit or sender is not None or not age
        is_on_standby = monitor.is_on and may_send and not is_due
        last = None if is_idle else monitor.flight.last_boundary_only
        follows_incident = (
            is_on_standby
            and not is_idle
            and last is not None
            and step <= last + _FULL_AFTER_INCIDENT
        )
        is_resting = is_idle or self._settings.paused
        health = None if self._health is None or is_resting else self._health.spec(step)
        is_looking = (is_due or self._mode.checks_wiring) and looks_at_arguments(age, is_due)
        mode = is_due, is_on_standby, follows_incident, health, is_looking
        if mode != self._mode:
            self._mode = StepMode(*mode)
            self.index.invalidate()
            if age and not is_due and health is None and not self.index.is_closed:
                plan_now(self.index.paths)
                self._find_standby_sites()

    def _apply(self, settings: LiveSettings) -> None:
        """Applies settings changed by `sidecar control` or the size limit, from the next step."""
        before, self._settings = self._settings, settings
        self._schedule.every, self._schedule.is_paused = settings.every, settings.paused
        self._learning.thinning = settings.thinning
        if self._health is not None and settings.every != before.every:
            self._health.follow(settings.every)
        if settings.signals != before.signals:
            self.choose_signals(settings.signals, _spec_for(settings.signals))
            self.index.invalidate()

    def is_active(self) -> bool:
        return self._mode.traces

    def follows_compiled(self) -> bool:
        return self._mode.follows_loops

    def loop_demand(self) -> LoopDemand:
        if not (self._mode.follows_loops and self.may_record_loops()):
            return LoopDemand.NONE
        if self.counter.now.step > self._config.start_step:
            return LoopDemand.RECORD
        if self.is_explicit and not self.index.has_modules:
            return LoopDemand.ALL  # only a module's call resumes paused tracing, so never pause
        return LoopDemand.SEARCH

    def spec(self, target: Target) -> CaptureSpec:
        is_site = bool(self.sites_of(target))
        spec = self._mode.narrow(super().spec(target), target, is_site)
        mode, hooks = self._mode, self._learning.hooks(target)
        if self._monitor.is_on and mode.sees_boundary:
            hooks = self._monitor.boundary.hooks(target, mode.is_due) + hooks
        may_idle = mode.follows_loops or self._idle.is_idle
        if may_idle and self._monitor.is_on and self._monitor.boundary.hooks(target, is_due=False):
            hooks += (self._idle.before_call,)
        if mode.checks_wiring:
            hooks += self._wiring.hooks(target)
        is_recorded = is_site or any(loop.owner is target for loop in self.index.loops())
        if is_recorded and (not spec.is_standby or self.index.steps.is_frozen()):
            hooks += (self.index.steps.before_call,)
        if self._health is not None and self._mode.health is not None:
            hooks += self._health.hooks(target)
        return replace(spec, hooks=hooks)

    def new_sink(self, scale: Scale) -> StatsSink:
        return StatsSink(self.problems, scale, self._settings.tensors, entering=True)

    def on_event(self, event: TracerEvent) -> None:
        super().on_event(event)
        if isinstance(event, LoopCalled) and self.is_explicit and event.loop in self.index.paths:
            TRACER.registry.claim([event.loop])
        if isinstance(event, Joined) and (missed := self._peers.steps_missed()):
            self.counter.skip(missed)
            self._update_mode()
        if isinstance(event, GraphCalled) and self._monitor.is_on and self._mode.sees_boundary:
            self._monitor.boundary.note_graph(event)
        if isinstance(event, Reminder):
            self._poll()

    def on_optimizer_step(self, optimizer: Any) -> None:
        counter, monitor, sender = self.counter, self._monitor, self._lazy_sender.sender
        if counter.now.step >= self._learning.next_step:
            self._learning.on_optimizer_step(optimizer)
        update = counter.now.update
        counter.count_update(optimizer, self.index.parameters)
        has_unreached = monitor.flight.bad_forwards or monitor.outputs.on_device
        if has_unreached and counter.now.update != update and sender is not None:
            monitor.settle(sender, is_last_chance=True)
        if self._is_waiting or has_unreached:
            self._poll()

    def on_backward(self, backward: BackwardPass) -> PassListener:
        if self._idle.target is not None:
            self._idle.before_pass()
        mode, part = self._mode, _Pass(self, backward)
        if self._is_waiting:
            self._poll()
        if not self._has_resumed:
            self._has_resumed = True
            guarded(self, self.counter.resume, self.index.parameters(), TRACER.passes.begun)
        if mode.checks_wiring or backward.retains_graph:
            self._wiring.before_pass(backward, mode.checks_wiring)
        if self.counter.now.step >= self._learning.next_step:
            self._learning.before_pass(backward)
        try:
            if mode.is_due or len(TRACER.listeners) != self._listeners_seen:
                self._listeners_seen = len(TRACER.listeners)
                self._rules.announce()
            if not self.prepare(backward, mode.is_due):
                return part
            if not (self._lazy_sender.sender or mode.traces):
                return part
            scale = part.scale = self.scale_of(backward)
            part.meter, part.is_measured = self._monitor.begin(backward, scale, mode.is_due), True
            if mode.is_due:
                self._keep_due(part, self.new_sink(scale))
            elif mode.is_on_standby:
                kept = self._standby_sites
                if kept is None or kept.changes != TRACER.registry.changes:
                    kept = self._find_standby_sites()
                part.why_not_full = kept.why_not_full
                if kept.sites:
                    part.on_standby = standby.StandbyPass(self, backward, kept.sites, scale)
                    if not kept.are_logged:
                        part.on_standby.start_tape()
            if self._health is not None and mode.health is not None:
                step, sites = self.counter.now.step, self._latest_of_each_name()
                part.health = self._health.begin(backward, step, sites, scale)
        except own_errors() as error:
            self.on_error(error)
        return part

    def _latest_of_each_name(self) -> list[Site]:
        """Returns one site per name. Where copies of a model share a name, the last called wins."""
        latest: dict[str, Site] = {}
        for site in self.sites():
            if site.target.last_called > latest.setdefault(site.name, site).target.last_called:
                latest[site.name] = site
        return list(latest.values())

    def _keep_due(self, part: _Pass, sink: StatsSink) -> None:
        if self._settings.tensors:
            sink.size.expect_shares(part.backward.graph, self.sites(), self.signals)
        if sink.size.is_too_large:  # its tape has no site, so nothing is hooked or made
            part.kept = KeptPass(Tape(self, part.backward, [], self.signals, sink), sink)
        else:
            part.kept = self.keep(part.backward, sink)

    def _find_standby_sites(self) -> _StandbySites:
        sites, why_not_full = [], None
        for site in self.sites():
            if (reason := standby.why_not_kept(site.target, self._mode.follows_incident)) is None:
                sites.append(site)
            else:
                why_not_full = why_not_full or f"{site.path} is not kept: {reason}"
        if not sites:
            why_not_full = why_not_full or "the model has no site that can be kept"
        entries = [TRACER.registry.entry_of(site.target) for site in sites]
        are_logged = all(entry is not None and entry.log is not None for entry in entries)
        self._standby_sites = _StandbySites(
            TRACER.registry.changes, sites, are_logged, why_not_full
        )
        return self._standby_sites

    def end_pass(self, part: _Pass) -> None:
        """If a backward pass was a step of this model, counts it and submits it for recording."""
        backward, index = part.backward, self.index
        model_calls = self._monitor.boundary.end(backward)
        is_step = not index.is_closed and (
            index.steps in backward.trained or self._is_frozen_step(backward)
        )
        if is_step and (self._mode.is_due or self._peers.is_needed):
            guarded(self, self._peers.before_step)
        if self.counter.now.step >= self._learning.next_step:
            self._learning.after_pass(backward, is_step)
        if not is_step:
            return
        try:
            step = self._finished_step(part)
            step.model_calls = model_calls
            if (sender := self._lazy_sender.sender or self.connect()) is not None:
                self._submit(sender, part, step)
        except own_errors() as error:
            self.problems.fail(error)
        finally:  # count the step even if the script raised, so that all ranks number steps alike
            self.counter.count_step()
            # `since` lags by one step, as a forward pass may run one step ahead of its backward.
            index.since, self._last_step_ended = self._last_step_ended, TRACER.passes.begun
            self._update_mode()

    def _is_frozen_step(self, backward: BackwardPass) -> bool:
        """Whether a pass reached a site of a model that has no parameter to train."""
        if not self.index.steps.is_frozen():
            return False
        link_logged(backward)
        return any(
            self in call.recorders and self.sites_of(call.target) for call in backward.reached
        )

    def _finished_step(self, part: _Pass) -> FinishedStep:
        """Builds the record of a selected step. Any other step keeps its tensors on standby."""
        number, schedule, backward = self.counter.now, self._schedule, part.backward
        context = self._monitor.context(backward, part.scale)
        step = FinishedStep(number, context, None, None, None, part.why_not_full, [])
        if not self._mode.is_due:
            if self.problems.failure is not None:
                step.why_not_full = self.problems.take_failure()
            elif not backward.raised:
                step.kept = part.on_standby
            if part.health is not None:
                self._check_health(part, None)
            return step
        schedule.record_next = False
        link_logged(backward)
        result = self._record(part)
        if isinstance(result, Payload):
            step.record = result
            return step
        # Retry at the next step: if two losses alternate, `every` could always miss the sites.
        schedule.record_next = result is DropReason.EARLY or (
            result is DropReason.UNREACHED and bool(self.sites())
        )
        if schedule.record_next and self._health is not None:
            self._health.postpone(number.step)
        if schedule.is_chosen(number.step) or not schedule.record_next:
            step.dropped = result
        if result is DropReason.EARLY and self._is_early(backward):
            # Its forward pass kept what standby needs, so it can still be recorded as an incident.
            step.kept = part.on_standby = standby.StandbyPass(self, backward, [], part.scale)
            step.kept.kept, part.kept = part.kept, None
        else:
            step.why_not_full = result
        return step

    def _is_early(self, backward: BackwardPass) -> bool:
        """Whether a step's forward pass ran before it was selected, and so kept too little."""
        ours = [call for call in backward.reached if self in call.recorders]
        return bool(ours) and all(call.spec.is_standby for call in ours)

    def _record(self, part: _Pass) -> Payload | str:
        """Builds a selected step's record, or returns the reason why it has none."""
        if not part.backward.raised and self._is_early(part.backward):
            return self.problems.take_failure() or DropReason.EARLY
        if self._is_too_large(part.kept):
            return DropReason.TOO_LARGE
        result = self.reduce(part.backward, part.kept)
        if self._is_too_large(part.kept):
            return DropReason.TOO_LARGE
        if isinstance(result, str):
            return result
        self._check_health(part, result)
        try:
            return result.lay_out()
        except own_errors() as error:  # out of memory, most likely
            return self.problems.fail(error)

    def _is_too_large(self, kept: KeptPass[StatsSink] | None) -> bool:
        if kept is None or not self._settings.tensors:
            return False
        kept.sink.expect(kept.tape, self.signals)
        if kept.sink.size.is_too_large and not self._has_advised_on_size:
            self._has_advised_on_size = True
            say(kept.sink.size.advice(as_flags=not self.is_explicit))
        return kept.sink.size.is_too_large

    def _check_health(self, part: _Pass, sink: StatsSink | None) -> None:
        if part.health is None or part.backward.raised:
            return
        try:
            measures = part.health.finish()
        except own_errors() as error:
            self.problems.fail(error)
            return
        if sink is not None:
            sink.measures = measures

    def _announce_sites(self) -> None:
        """Sends the names and structures of the sites that are new."""
        names = (*self.site_names(), *self.index.tensors)
        if not (new := [name for name in names if name not in self._announced_sites]):
            return
        self._announced_sites.update(new)
        known = {site.name: site.structure(self.index) for site in self.sites()}
        for name in set(new) - set(known):  # a module that has only `influence`
            known[name] = SiteStructure(SiteKind.MODULE, name, name)
        for start in range(0, len(new), _SITES_PER_EVENT):
            sites = new[start : start + _SITES_PER_EVENT]
            structure = {name: known[name]._asdict() for name in sites}
            self.emit_event(EventKind.SITES, {"sites": sites, "structure": structure})

    def _submit(self, sender: ModelSender, part: _Pass, step: FinishedStep) -> None:
        """Reads the step's metrics, and gives the step to the flight recorder."""
        if self._mode.is_due:
            self._announce_sites()
        if step.context.is_chained and not self._has_announced_chain:
            self._has_announced_chain = True
            self.emit_event(EventKind.CHAINED_PASSES, {})
        monitor, flight, backward = self._monitor, self._monitor.flight, part.backward
        numbers: StepMetrics | list[Any] = _NO_NUMBERS
        if part.is_measured and not backward.raised:
            try:
                numbers = monitor.read(backward, part.scale, part.meter)
                if step.kept is not None and not isinstance(numbers, StepMetrics):
                    keep_logged_weights(backward)
            except own_errors() as error:
                self.problems.fail(error)
        if step.kept is not None:
            part.on_standby = None  # the flight recorder discards it
        flight.add(sender, step, numbers)
        if flight.bad_forwards or monitor.outputs.on_device:
            monitor.settle(sender, is_last_chance=False)
        if self._mode.is_due or self._is_waiting or flight.has_stored or monitor.copy_queue.pending:
            self._poll()

    def _poll(self) -> None:
        """Handles finished GPU-to-CPU copies. If any are pending, asks for a later `Reminder`."""
        try:
            self._is_waiting = self._monitor.copy_queue.poll()
            if self._monitor.flight.has_stored:  # an incident may be the first to store a site
                self._monitor.flight.has_stored = False
                self._announce_sites()
            self._is_waiting |= self.sender is not None and self.sender.poll()
            if self._is_waiting:
                TRACER.remind(self)
        except own_errors() as error:
            self.problems.fail(error)


def _spec_for(signals: tuple[str, ...]) -> CaptureSpec:
    return CaptureSpec(statistics=True, may_summarise=SignalChoice(signals).groups == {"state"})


def names_in_use(destination: Destination) -> set[str]:
    """The names of the models that this process is sending to a run."""
    senders = (each.sender for each in TRACER.listeners if isinstance(each, Watcher))
    names = (sender.name for sender in senders if sender and sender.leads_to(destination))
    return {name.partition(IN_GROUP)[0] for name in names}

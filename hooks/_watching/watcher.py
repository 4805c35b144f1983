"""The listener behind `watch` and `sidecar run`: it counts steps, and sends the chosen ones."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import nn

from sidecar.client.telling import say
from sidecar.protocol.launch import Choice, Destination
from sidecar.terms.events import EventKind
from sidecar.terms.guards import own_errors
from sidecar.terms.reasons import DropReason
from sidecar.terms.sites import SiteKind, SiteStructure

from .._base.modules import class_name, unwrap
from .._base.options import Options, Scale
from .._graph.backward import BackwardPass, Graph
from .._graph.events import Event, Joined, LoopCalled, OptimizerStepped, Reminder
from .._graph.needs import Needs
from .._graph.protocols import LoopDemand, PassListener, guarded
from .._graph.targets import Target
from .._health.between_steps import WiringWatch
from .._health.schedule import HealthChecks, HealthPass
from .._incidents import standby
from .._incidents.flight import FinishedStep
from .._incidents.gauge import Gauge
from .._incidents.lookout import Lookout
from .._intercept.process import TRACER
from .._learning.checks import LearningChecks
from .._recording.connection import Connection
from .._recording.outlet import IN_GROUP, Outlet
from .._recording.payload import Payload, Reducing
from .._recording.recorder import KeptPass, Recorder
from .._recording.schedule import Schedule, StepCounter
from .._signals.choice import SignalChoice
from .._signals.tape import Tape
from .._sites.site import Site
from .mode import Mode
from .peers import Peers

_FULL_AFTER_INCIDENT = 3  # steps, when only the boundary of an incident could be kept

_SITES_PER_EVENT = 100  # an event's size is limited


class Host(Protocol):
    """Whoever made a watcher: the user's call of `watch`, or `sidecar run`."""

    is_explicit: bool

    def accepts(self, watcher: "Watcher", target: Target) -> bool:
        """Whether a target is this watcher's to record."""

    def outlet_for(self, watcher: "Watcher") -> Outlet | None:
        """The watcher's outlet, or None if it is to stay silent for now."""

    def named_outlet(self, watcher: "Watcher") -> Outlet | None:
        """For the findings of a model that stays silent otherwise."""


@dataclass(slots=True)
class _Pass(PassListener):
    """A watcher's part in one pass."""

    watcher: "Watcher"
    backward: BackwardPass
    gauge: Gauge | None = None
    kept: KeptPass[Reducing] | None = None
    why_not_full: str | None = None
    health: HealthPass | None = None

    def extend(self, graph: Graph) -> None:
        if self.kept is not None:
            self.kept.tape.extend(graph)
        if self.health is not None:
            self.health.extend(graph)

    def finish(self) -> None:
        try:
            self.watcher.end_pass(self)
        finally:
            if self.kept is not None:
                self.kept.tape.discard()
            if self.health is not None:
                self.health.discard()


class Watcher(Recorder[Reducing]):
    """Records one model into a run."""

    def __init__(self, model: Any, choice: Choice, options: Options, host: Host) -> None:
        needs = Needs(
            statistics=True, may_summarise=SignalChoice(choice.signals).groups == {"state"}
        )
        super().__init__(model, choice.sites, choice.signals, options, needs, host.is_explicit)
        self.class_name = class_name(unwrap(model)) if isinstance(model, nn.Module) else "model"
        self._choice, self._host = choice, host
        self.counter, self._schedule = StepCounter(choice.start_step), Schedule(choice.every)
        self._health = HealthChecks(self, choice.every) if choice.health else None
        self._connection = Connection(lambda: host.outlet_for(self), self._flush)
        self.connect = self._connection.connect
        self._lookout = Lookout(self, choice, self.counter, self.connect)
        self._wiring = WiringWatch(self, choice.health)
        self._learning = LearningChecks(
            self, self.counter, self._lookout.readback, self._emit_check, choice.health
        )
        self._peers = Peers(
            self.index.parameter_ids, self._connection, self.emit_event, host.is_explicit
        )
        self._last_step_ended = self.index.since
        self._announced_sites: set[str] = set()
        self._has_announced_chain = self._has_advised_on_size = False
        self._mode = self._next_mode()

    @property
    def outlet(self) -> Outlet | None:
        """None until the host has given one."""
        return self._connection.outlet

    def close(self) -> None:
        self._connection.close()
        super().close()

    def _flush(self, outlet: Outlet) -> None:
        guarded(self, self._lookout.finish, outlet)

    def emit_event(self, kind: EventKind, detail: dict[str, Any]) -> None:
        self._connection.emit_event(kind, detail, self.counter.now.step)

    def _emit_check(self, detail: dict[str, Any], step: int) -> None:
        if (outlet := self.connect() or self._host.named_outlet(self)) is not None:
            outlet.emit_event(EventKind.LEARNING, detail, step)

    def accepts(self, target: Target) -> bool:
        return self._host.accepts(self, target)

    def _next_mode(self) -> Mode:
        step, lookout = self.counter.now.step, self._lookout
        is_due = self._schedule.is_due(step)
        # Under `sidecar run`, a model with no site costs nothing between chosen steps.
        may_have_sites = (
            self.is_explicit or self.outlet is not None or step == self._choice.start_step
        )
        is_on_standby = lookout.is_on and may_have_sites and not is_due
        last = lookout.flight.last_boundary_only
        is_alert = is_on_standby and last is not None and step <= last + _FULL_AFTER_INCIDENT
        health = None if self._health is None else self._health.needs(step)
        return Mode(is_due, is_on_standby, is_alert, health)

    def is_active(self) -> bool:
        return self._mode.traces

    def loop_demand(self) -> LoopDemand:
        if not (self._mode.follows_loops and self.may_record_loops()):
            return LoopDemand.NONE
        if self.counter.now.step > self._choice.start_step:
            return LoopDemand.RECORD
        if self.is_explicit and not self.index.has_modules:
            return LoopDemand.ALL  # no module's call would end a pause
        return LoopDemand.SEARCH

    def needs(self, target: Target) -> Needs:
        is_site = bool(self.sites_of(target))
        needs = self._mode.narrow(super().needs(target), target, is_site)
        hooks = self._lookout.hooks(target) if self._mode.sees_boundary else ()
        hooks += self._wiring.hooks(target) + self._learning.hooks(target)
        if is_site or any(loop.owner is target for loop in self.index.loops()):
            hooks += (self.index.steps.before_call,)
        return replace(needs, hooks=hooks)

    def new_sink(self, scale: Scale) -> Reducing:
        return Reducing(self.problems, scale, self._choice.tensors, entering=True)

    def on_event(self, event: Event) -> None:
        super().on_event(event)
        if isinstance(event, LoopCalled) and self.is_explicit and event.loop in self.index.paths:
            TRACER.registry.claim([event.loop])
        if isinstance(event, OptimizerStepped):
            if self.counter.now.step >= self._learning.next_step:
                self._learning.on_optimizer_step(event.optimizer)
            update = self.counter.now.update
            self.counter.count_update(event.optimizer, self._lookout.parameters)
            if self.counter.now.update != update and self.outlet is not None:
                self._lookout.settle(self.outlet, is_last_chance=True)
        if isinstance(event, Joined) and (missed := self._peers.steps_missed()):
            self.counter.skip(missed)
            self._update_mode()
        if isinstance(event, OptimizerStepped | Reminder):
            self._poll()

    def on_backward(self, backward: BackwardPass) -> PassListener:
        self._poll()
        self._wiring.before_pass(backward)
        if self.counter.now.step >= self._learning.next_step:
            self._learning.before_pass(backward)
        mode, part = self._mode, _Pass(self, backward)
        try:
            if not self.prepare(backward, mode.is_due) or not (self.is_active() or self.outlet):
                return part
            scale = self.scale_of(backward)
            part.gauge = self._lookout.begin(backward, scale)
            if mode.is_due:
                self._keep_due(part, self.new_sink(scale))
            elif mode.is_on_standby:
                self._keep_on_standby(part, scale)
            if self._health is not None and mode.health is not None:
                step, sites = self.counter.now.step, self._latest_of_each_name()
                part.health = self._health.begin(backward, step, sites, scale)
        except own_errors() as error:
            self.on_error(error)
        return part

    def _latest_of_each_name(self) -> list[Site]:
        """Copies of a model have sites of one name. The one that ran last stands for them all."""
        latest: dict[str, Site] = {}
        for site in self.sites():
            if site.target.last_called > latest.setdefault(site.name, site).target.last_called:
                latest[site.name] = site
        return list(latest.values())

    def _keep_due(self, part: _Pass, sink: Reducing) -> None:
        if self._choice.tensors:
            sink.size.expect_shares(part.backward.graph, self.sites(), self.signals)
        if sink.size.is_too_large:  # its tape has no site, so nothing is hooked or made
            part.kept = KeptPass(Tape(self, part.backward, [], self.signals, sink), sink)
        else:
            part.kept = self.keep(part.backward, sink)

    def _keep_on_standby(self, part: _Pass, scale: Scale) -> None:
        sites = []
        for site in self.sites():
            if (reason := self._mode.why_not_on_standby(site.target)) is None:
                sites.append(site)
            else:
                part.why_not_full = part.why_not_full or f"{site.path} is not kept: {reason}"
        if sites:
            part.kept = standby.keep_on_standby(self, part.backward, sites, self.new_sink(scale))
        else:
            part.why_not_full = part.why_not_full or "the model has no site that can be kept"

    def end_pass(self, part: _Pass) -> None:
        """Counts a pass if it was a step of the model, and hands it to the flight recorder."""
        backward = part.backward
        crossings = self._lookout.end(backward)
        is_step = not self.index.is_closed and self._is_step(backward)
        if not is_step and self.counter.now.step >= self._learning.next_step:
            self._learning.after_pass(backward, is_step=False)
        if not is_step:
            return
        try:
            self._peers.before_step()
            if self.counter.now.step >= self._learning.next_step:
                self._learning.after_pass(backward, is_step=True)
            step = self._finished_step(part)
            step.crossings = crossings
            if (outlet := self.connect()) is not None:
                self._hand_over(outlet, part, step)
        except own_errors() as error:
            self.problems.fail(error)
        self.counter.count_step()
        # A forward pass may run a step before its backward pass.
        self.index.since, self._last_step_ended = self._last_step_ended, TRACER.passes.begun
        self._update_mode()

    def _update_mode(self) -> None:
        if (mode := self._next_mode()) != self._mode:
            self._mode = mode
            self.index.invalidate()

    def _is_step(self, backward: BackwardPass) -> bool:
        if self.index.steps.trained_in(backward):
            return True
        return self.index.steps.is_frozen() and any(
            self in call.recorders and self.sites_of(call.target) for call in backward.reached
        )

    def _finished_step(self, part: _Pass) -> FinishedStep:
        """Reduces a step that is due. Any other keeps its tape."""
        number, schedule = self.counter.now, self._schedule
        circumstances = self._lookout.circumstances(
            part.backward, None if part.gauge is None else part.gauge.scale
        )
        step = FinishedStep(number, circumstances, None, None, None, part.why_not_full, [])
        if not self._mode.is_due:
            failure = self.problems.take_failure()
            if failure is None and not part.backward.raised:
                step.kept = part.kept
            step.why_not_full = failure or step.why_not_full
            self._check_health(part, None)
            return step
        schedule.record_next = False
        result = self._record(part)
        if isinstance(result, Payload):
            step.record = result
            return step
        # Two kinds of pass may alternate, and `every` must not always pick the one without sites.
        schedule.record_next = result is DropReason.EARLY or (
            result is DropReason.UNREACHED and bool(self.sites())
        )
        if schedule.is_chosen(number.step) or not schedule.record_next:
            step.dropped = result
        if result is DropReason.EARLY and self._is_early(part.backward):
            step.kept = part.kept  # it is as good as any step on standby
        else:
            step.why_not_full = result
        return step

    def _is_early(self, backward: BackwardPass) -> bool:
        """Whether a due step's whole forward pass ran on standby, with less kept than is needed."""
        ours = [call for call in backward.reached if self in call.recorders]
        return bool(ours) and all(call.needs.is_standby for call in ours)

    def _record(self, part: _Pass) -> Payload | str:
        """A due step's record, or the reason why it has none."""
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

    def _is_too_large(self, kept: KeptPass[Reducing] | None) -> bool:
        if kept is None or not self._choice.tensors:
            return False
        kept.sink.expect(kept.tape, self.signals)
        if kept.sink.size.is_too_large and not self._has_advised_on_size:
            self._has_advised_on_size = True
            say(kept.sink.size.advice(as_flags=not self.is_explicit))
        return kept.sink.size.is_too_large

    def _check_health(self, part: _Pass, sink: Reducing | None) -> None:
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

    def _hand_over(self, outlet: Outlet, part: _Pass, step: FinishedStep) -> None:
        if self._mode.is_due:
            self._announce_sites()
        if step.circumstances.is_chained and not self._has_announced_chain:
            self._has_announced_chain = True
            self.emit_event(EventKind.CHAINED_PASSES, {})
        numbers: list[Any] = [None, None]
        if part.gauge is not None and not part.backward.raised:
            try:
                numbers = self._lookout.read(part.backward, part.gauge)
            except own_errors() as error:
                self.problems.fail(error)
        if step.kept is not None:
            part.kept = None  # the flight recorder discards it
        self._lookout.flight.add(outlet, step, numbers)
        self._lookout.settle(outlet, is_last_chance=False)
        self._poll()

    def _poll(self) -> None:
        """Goes on with what has left its device, and asks to come back for the rest."""
        try:
            is_waiting = self._lookout.readback.poll()
            if (self.outlet is not None and self.outlet.courier.poll()) or is_waiting:
                TRACER.remind(self)
        except own_errors() as error:
            self.problems.fail(error)


def names_in_use(destination: Destination) -> set[str]:
    """The names of the models that this process is sending to a run."""
    outlets = (each.outlet for each in TRACER.listeners if isinstance(each, Watcher))
    names = (outlet.name for outlet in outlets if outlet and outlet.leads_to(destination))
    return {name.partition(IN_GROUP)[0] for name in names}

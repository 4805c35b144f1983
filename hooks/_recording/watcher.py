"""The listener behind `watch` and `sidecar run`: it counts steps, and sends the chosen ones."""

from dataclasses import replace
from typing import Any, Protocol

from torch import nn

from sidecar.protocol.launch import Choice, Destination
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import DropReason

from .._base.modules import class_name, unwrap
from .._base.options import Options, Scale
from .._graph.backward import BackwardPass
from .._graph.events import Event, OptimizerStepped, Reminder
from .._graph.needs import Needs
from .._graph.protocols import PassListener
from .._graph.targets import Target
from .._intercept.process import TRACER
from .outlet import Outlet
from .payload import Reducing
from .recorder import KeptPass, Recorder
from .schedule import Schedule, StepCounter


class Host(Protocol):
    """Whoever made a watcher: the user's call of `watch`, or `sidecar run`."""

    is_explicit: bool

    def accepts(self, watcher: "Watcher", target: Target) -> bool:
        """Whether a target is this watcher's to record."""

    def outlet_for(self, watcher: "Watcher") -> Outlet | None:
        """The watcher's outlet, or None if it is to stay silent for now."""


class Watcher(Recorder[Reducing]):
    """Records one model into a run."""

    def __init__(self, model: Any, choice: Choice, options: Options, host: Host) -> None:
        needs = Needs(statistics=True)
        super().__init__(model, choice.sites, choice.signals, options, needs, host.is_explicit)
        self.class_name = class_name(unwrap(model)) if isinstance(model, nn.Module) else "model"
        self._choice, self._host = choice, host
        self.counter, self._schedule = StepCounter(choice.start_step), Schedule(choice.every)
        self.outlet: Outlet | None = None
        """None until the host has given one."""
        self._waiting_events: list[tuple[EventKind, dict[str, Any], int]] = []
        self._last_step_ended = self.index.since
        self._announced_sites: list[str] = []

    def connect(self) -> Outlet | None:
        """The outlet, asked of the host if there is none yet."""
        if self.outlet is None:
            self.outlet = self._host.outlet_for(self)
        while self.outlet is not None and self._waiting_events:
            self.outlet.emit_event(*self._waiting_events.pop(0))
        return self.outlet

    def emit_event(self, kind: EventKind, detail: dict[str, Any]) -> None:
        self._waiting_events.append((kind, detail, self.counter.now.step))
        self.connect()

    def accepts(self, target: Target) -> bool:
        return self._host.accepts(self, target)

    def is_active(self) -> bool:
        return self._schedule.is_due(self.counter.now.step)

    def needs(self, target: Target) -> Needs:
        needs = super().needs(target)
        if self.sites_of(target):
            return replace(needs, observers=(self.index.steps,))
        return needs

    def new_sink(self, scale: Scale) -> Reducing:
        return Reducing(self.problems, scale, self._choice.tensors)

    def on_event(self, event: Event) -> None:
        super().on_event(event)
        if isinstance(event, OptimizerStepped):
            self.counter.count_update(event.optimizer, self.index.parameter_ids)
        if isinstance(event, OptimizerStepped | Reminder):
            self._poll()

    def on_backward(self, backward: BackwardPass) -> PassListener:
        self._poll()
        return super().on_backward(backward)

    def on_pass_end(self, backward: BackwardPass, kept: KeptPass[Reducing] | None) -> None:
        if not self._is_step(backward):
            return
        was_due = self.is_active()
        try:
            if was_due:
                self._schedule.record_next = False
                self._deliver(self.reduce(backward, kept))
        except Exception as error:
            self.problems.fail(error)
        self.counter.count_step()
        # A forward pass may run a step before its backward pass.
        self.index.since, self._last_step_ended = self._last_step_ended, TRACER.passes.begun
        if self.is_active() != was_due:
            self.index.invalidate()

    def _is_step(self, backward: BackwardPass) -> bool:
        if self.index.steps.trained_in(backward):
            return True
        return self.index.steps.is_frozen() and any(
            self in call.recorders and self.sites_of(call.target) for call in backward.reached
        )

    def _deliver(self, result: Reducing | str) -> None:
        """Sends a due step's record, or accounts for its loss."""
        number, schedule = self.counter.now, self._schedule
        # Two kinds of pass may alternate, and `every` must not always pick the one without sites.
        schedule.record_next = result is DropReason.EARLY or (
            result is DropReason.UNREACHED and bool(self.sites())
        )
        outlet = self.connect()
        if outlet is None:
            return
        self._announce_sites()
        if isinstance(result, Reducing):
            try:
                payload = result.lay_out()
            except Exception as error:  # out of memory, most likely
                result = self.problems.fail(error)
            else:
                is_fixed_scale = isinstance(self.index.options.loss_scale, float)
                outlet.send(number, payload, result.scale is not None and not is_fixed_scale)
                self._poll()
                return
        if schedule.is_chosen(number.step) or not schedule.record_next:
            outlet.drop(number, result)

    def _announce_sites(self) -> None:
        sites = [*(site.name for site in self.sites()), *self.index.tensors]
        if sites != self._announced_sites:
            self._announced_sites = sites
            self.emit_event(EventKind.SITES, {"sites": sites})

    def _poll(self) -> None:
        """Commits the records that have left their device, and asks to come back for the rest."""
        try:
            if self.outlet is not None and self.outlet.courier.poll():
                TRACER.remind(self)
        except Exception as error:
            self.problems.fail(error)


def names_in_use(destination: Destination) -> set[str]:
    """The names of the models that this process is sending to a run."""
    outlets = (each.outlet for each in TRACER.listeners if isinstance(each, Watcher))
    return {outlet.name for outlet in outlets if outlet and outlet.leads_to(destination)}

"""Catches a forward pass with a non-finite output, as the script may then skip backward.

Such a pass is reported at once. If backward reaches it later, it is an ordinary incident, which
flight.py handles. Otherwise it is stored from here, as an incident without gradients.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from sidecar.terms.events import EventKind
from sidecar.terms.incidents import IncidentKind

from .._recording.recorder import Recorder
from .._recording.schedule import StepCounter, StepNumber
from .._recording.sender import ModelSender
from .boundary import BoundaryCall, is_bad_peak
from .detector import Anomaly
from .flight import FlightRecorder
from .forward_states import ForwardStates
from .writer import Incident

_NAN = Anomaly(IncidentKind.NONFINITE)
_MOST_REPORTED = 20  # a model may return NaN at every step, in places that its loss ignores


@dataclass(frozen=True, slots=True)
class _BadForward:
    """An outermost call with a NaN or +inf in its output."""

    number: StepNumber
    """The number that its step would have had."""
    call: BoundaryCall
    states: ForwardStates | None = None
    graph: "weakref.ref[Any] | None" = None
    """A weak reference that is alive while backward could still reach the call."""

    def may_be_reached(self) -> bool:
        """Whether its graph is still alive."""
        return self.graph is not None and self.graph() is not None

    def incident(self, sender: ModelSender, why_not_full: str | None) -> Incident:
        """The call as an incident that backward did not reach."""
        known = sender, self.number, _NAN, [(self.call, dict[int, Tensor]())], why_not_full
        place = None if self.states is None else self.states.first_bad()
        return Incident(*known, backward_ran=False, place=place)


class ForwardMonitor:
    """Checks each model output: at once on the CPU, and on a GPU only if backward skips it."""

    def __init__(
        self,
        recorder: Recorder[Any],
        counter: StepCounter,
        connect: Callable[[], ModelSender | None],
        flight: FlightRecorder,
    ) -> None:
        self._recorder, self._counter, self._connect = recorder, counter, connect
        self._flight, self._writer = flight, flight.writer
        self.on_device: dict[weakref.ref[Any], tuple[StepNumber, BoundaryCall]] = {}
        """The calls whose outputs have not been read, by a weak reference to their graph."""
        self._freed: list[weakref.ref[Any]] = []
        self._waiting: deque[_BadForward] = flight.bad_forwards
        """Those that backward may still reach. Only the first has its `states`."""
        self._reported = 0

    def check(self, call: BoundaryCall, outputs: list[Tensor], graph: Any) -> None:
        """Takes a call that has just returned. `graph` dies with the call's graph."""
        number, states = self._counter.now, None
        call.source = self._writer.trace.source_of(outputs)
        if not all(peak.is_cpu for peak in call.peaks):
            self.read_outputs(only_freed=True)
            self.on_device[weakref.ref(graph, self._freed.append)] = number, call
        elif any(map(is_bad_peak, call.peaks)):
            if self._is_news(number):
                states = ForwardStates(self._recorder.problems, None, tensors=False, entering=False)
                states.collect(self._recorder.sites(), outputs)
            self._report(_BadForward(number, call, states, weakref.ref(graph)))

    def read_outputs(self, only_freed: bool) -> None:
        """Checks the calls on a device that backward has not reached: all, or those it cannot."""
        if not only_freed:
            self._freed[:] = self.on_device
        while self._freed:
            number, call = self.on_device.pop(self._freed.pop(0), (None, None))
            if number is not None and call is not None and not call.is_reached:
                self._flight.copy_queue.read(call.peaks, partial(self._on_peaks, number, call))

    def _on_peaks(self, number: StepNumber, call: BoundaryCall, peaks: list[Tensor]) -> None:
        if any(map(is_bad_peak, peaks)):
            self._report(_BadForward(number, call))

    def _is_news(self, number: StepNumber) -> bool:
        """Whether a bad forward pass is worth describing. In a run that stays NaN, it is not."""
        if self._waiting or self._reported >= _MOST_REPORTED:
            return False
        return self._writer.budgets[_NAN.kind].may_admit(number.step)

    def _report(self, bad: _BadForward) -> None:
        """Reports a non-finite output at once, in case the script exits before backward."""
        if (sender := self._connect()) is None:
            return
        suspects, waiting = self._flight.suspects, self._waiting
        if suspects and bad.number.update > suspects[0].step.number.update:
            self._flight.check_weights()
        is_news = self._is_news(bad.number)
        waiting.append(bad)
        while len(waiting) > 2 and not waiting[1].may_be_reached():
            if not waiting[1].call.is_reached:
                self._writer.omit(sender, waiting[1].number.step, _NAN.kind)
            del waiting[1]
        if not is_news:
            return
        self._reported += 1
        incident = bad.incident(sender, None)

        def tell(detail: dict[str, object]) -> None:
            when = {"update": bad.number.update, "micro": bad.number.micro}
            sender.emit_event(EventKind.NONFINITE_OUTPUT, {**when, **detail}, bad.number.step)
            self._writer.say(incident, detail)

        self._writer.describe(incident, tell)

    def settle(self, sender: ModelSender, is_last_chance: bool) -> None:
        """Stores as incidents the bad forward passes that backward will never reach."""
        self.read_outputs(only_freed=not is_last_chance)
        while self._waiting:
            bad = self._waiting[0]
            if bad.may_be_reached() and not (is_last_chance or bad.call.is_reached):
                return
            self._waiting.popleft()
            if bad.call.is_reached:
                continue
            if self._writer.admits(sender, bad.number.step, _NAN):
                why_not_full = self._send_states(sender, bad)
                self._writer.write(bad.incident(sender, why_not_full))
                self._flight.has_stored = True
            else:
                self._writer.omit(sender, bad.number.step, _NAN.kind)

    def _send_states(self, sender: ModelSender, bad: _BadForward) -> str | None:
        """Sends a bad forward pass's states as its step's record. Returns why not, if it cannot."""
        unsent = self._flight.unsent
        if bad.states is None:
            return "the forward pass had been let go by the time that its output was looked at"
        if not bad.states.blocks:
            return "no site was traced in that forward pass"
        if bad.number.step <= unsent.last_sent or unsent.steps:
            return "the step's record is that of a later forward pass, which backward did reach"
        record = unsent.rows.add_to(bad.states.lay_out(), [bad.call])
        sender.send(bad.number, record, has_scaler=False)
        unsent.last_sent = bad.number.step
        return None

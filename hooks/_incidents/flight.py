"""Decides what to send of each finished step, and sends the records in step order.

Every step sends its loss and gradient norm. A step that the schedule selected sends its record. Any
other is on standby: it is reduced to a record only if its metrics show an incident.

On the CPU all of that happens before `backward` returns. On a GPU the metrics arrive later, so
steps wait in two queues: `_awaiting_metrics`, and `_unsent`, which keeps the records in order.

A NaN that is over the budget is a suspect: it is held, and stored only if it reaches the weights.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from sidecar.terms.events import EventKind
from sidecar.terms.incidents import IncidentKind
from sidecar.terms.reasons import DropReason

from .._base.private import local_part
from .._recording.copy_queue import CopyQueue, host_float
from .._recording.payload import Payload
from .._recording.problems import Problems
from .._recording.schedule import StepNumber
from .._recording.sender import ModelSender
from .bad_forward import BadForward, first_bad_state
from .boundary import ReachedCall
from .budget import Budget
from .detector import Anomaly, AnomalyDetector, StepContext
from .grad_norm import StepMetrics
from .standby import StandbyPass
from .writer import Incident, IncidentWriter

_HELD_TAPES, _HELD_BOUNDARIES = 2, 8
_TOO_LATE = f"the device was more than {_HELD_TAPES} steps behind"
_TAKEN = "the step's record is that of a later forward pass, which backward did reach"
_NOT_REDUCED = "the forward pass had been let go by the time that its output was looked at"
_MOST_REPORTED = 20  # a model may return NaN at every step, in places that its loss ignores


@dataclass(slots=True)
class FinishedStep:
    """A step whose backward pass is over."""

    number: StepNumber
    context: StepContext
    record: Payload | None
    """The step's record, if the schedule selected it or it has turned out to be an incident."""
    dropped: str | None
    """Why a selected step has no record. The reason is stored in its place."""
    kept: StandbyPass | None
    """The tensors of a step on standby, to be reduced only if it is an incident."""
    why_not_full: str | None
    """Why an incident in this step would have only its boundary, and no sites."""
    model_calls: list[Any]
    """The outermost calls that the pass reached, as `Boundary.end` returns them."""
    is_suspect: bool = False
    """Its NaN is over the budget, and is stored only if it turns out to reach the weights."""

    def drop_tape(self) -> None:
        """Frees the tensors of the sites."""
        if self.kept is not None:
            self.kept.discard()
            self.kept = None


class _Reduced(NamedTuple):
    """An incident that is ready to be stored."""

    step: FinishedStep
    record: Payload | None
    incident: Incident


class FlightRecorder:
    """Sends one model's metrics, records and incidents."""

    def __init__(
        self,
        problems: Problems,
        copy_queue: CopyQueue,
        writer: IncidentWriter,
        judges: bool,
        parameters: Callable[[], Iterable[Tensor]],
    ) -> None:
        self._parameters, self._are_weights_finite = parameters, True
        self._suspects: list[_Reduced] = []
        self._problems, self._copy_queue, self._writer = problems, copy_queue, writer
        self._detector = AnomalyDetector() if judges else None
        self._budgets = {kind: Budget() for kind in IncidentKind}
        self._awaiting_metrics: deque[FinishedStep] = deque()
        self._unsent: deque[FinishedStep] = deque()
        self._awaiting_mismatches: FinishedStep | None = None
        self._last_record = self._last_incident = -1
        self.bad_forwards: deque[BadForward] = deque()
        """Non-finite forward passes that backward may still reach. Only the first may be stored."""
        self._bad_forwards_reported = 0
        self.has_stored = False
        """An incident has just been sent, so the sender must be polled to commit it."""
        self.last_boundary_only: int | None = None
        """The step of the latest incident for which some sites had not been kept."""

    def add(
        self, sender: ModelSender, step: FinishedStep, numbers: StepMetrics | list[Any]
    ) -> None:
        """Takes a finished step, with the metrics from `StepMonitor.read`.

        If they are still on a device, the step waits for them. Only the last few keep their
        tensors.
        """
        if isinstance(numbers, StepMetrics) and not self._awaiting_metrics:
            for earlier in self._unsent:  # if Ctrl-C left one unjudged, it would hold up the rest
                earlier.drop_tape()
            if step.record is not None or step.dropped is not None or self._unsent:
                self._unsent.append(step)
            self._judge(sender, step, numbers)
            return
        if step.kept is not None:
            step.kept.hold()
        self._awaiting_metrics.append(step)
        self._unsent.append(step)
        for old in list(self._awaiting_metrics)[:-_HELD_TAPES]:
            if old.kept is not None:
                old.drop_tape()
                old.why_not_full = _TOO_LATE
        if len(self._awaiting_metrics) > _HELD_BOUNDARIES:
            self._awaiting_metrics[-_HELD_BOUNDARIES - 1].model_calls = []
        is_read = type(numbers) is StepMetrics
        self._copy_queue.read(numbers, partial(self._on_metrics, sender, step, is_read))
        self._send_ready(sender)

    def _on_metrics(
        self, sender: ModelSender, step: FinishedStep, is_read: bool, numbers: list[Any]
    ) -> None:
        while (oldest := self._awaiting_metrics.popleft()) is not step:
            oldest.drop_tape()  # Ctrl-C came before its metrics were asked for
        self._judge(sender, step, StepMetrics(*numbers) if is_read else StepMetrics.of(numbers))

    def _judge(self, sender: ModelSender, step: FinishedStep, metrics: StepMetrics) -> None:
        """Sends a step's metrics, stores it if it is an incident, and frees its tensors."""
        try:
            sender.link.metrics(sender.name, *step.number, metrics.loss, metrics.total_norm)
            anomaly = self._detector.judge(metrics, step.context) if self._detector else None
            is_nan = anomaly is not None and anomaly.kind is IncidentKind.NONFINITE
            # A NaN that is still in `.grad` may yet reach the weights.
            if is_nan or (self._suspects and math.isfinite(metrics.total_norm or 0)):
                self._check_weights(sender)
            if anomaly is None:
                return
            if self._admits(sender, step.number, anomaly):
                self._store(sender, self._reduce(step, anomaly, metrics))
            elif is_nan and self._are_weights_finite:
                self._suspects.append(self._reduce(step, anomaly, metrics))
                step.is_suspect = True
            else:
                self._omit(sender, anomaly.kind, step.number.step)
        finally:
            if step.kept is not None and (step.kept.is_held or step.kept.kept is not None):
                step.kept.discard()
            step.kept = None
            if self._unsent:
                self._send_ready(sender)

    def _admits(self, sender: ModelSender, number: StepNumber, anomaly: Anomaly) -> bool:
        """Whether the budget allows an incident to be stored. The table has one row for a step."""
        budget, thinning = self._budgets[anomaly.kind], sender.link.settings.thinning
        if number.step == self._last_incident or not budget.admits(
            number.step, anomaly.factor, thinning
        ):
            return False
        self._last_incident = number.step
        return True

    def _omit(self, sender: ModelSender, kind: IncidentKind, step: int) -> None:
        self._budgets[kind].omit(step)
        self._report_omitted(sender, is_final=False)

    def _reduce(self, step: FinishedStep, anomaly: Anomaly, metrics: StepMetrics) -> _Reduced:
        """Makes an incident's row and, for a step on standby, its record."""
        record, why_not_full = None, step.why_not_full
        if step.record is None and step.kept is not None:
            if isinstance(result := step.kept.reduce(), Payload):
                record = result
                if not self._unsent:
                    self._unsent.append(step)
            elif why_not_full is None or result is not DropReason.UNREACHED:
                why_not_full = result
        step.drop_tape()
        calls = [ReachedCall(*each) for each in step.model_calls]
        loss_is_finite = metrics.loss is None or math.isfinite(metrics.loss)
        known = step.number, anomaly, calls, why_not_full, loss_is_finite, metrics.scale
        return _Reduced(step, record, Incident(*known, more={"backward_ran": True}))

    def _store(self, sender: ModelSender, reduced: _Reduced) -> None:
        step, record, incident = reduced
        self.has_stored = True
        if record is not None and step.number.step > self._last_record:
            step.record, step.dropped = record, None
        if incident.why_not_full is not None:
            self.last_boundary_only = step.number.step
        self._send_ready(sender)
        self._writer.file(sender, incident)

    def _check_weights(self, sender: ModelSender) -> None:
        """Stores the suspects if the weights have stopped being finite, and else counts them."""
        suspects, self._suspects = self._suspects, []

        def settle(peaks: list[Tensor]) -> None:
            self._are_weights_finite = all(math.isfinite(host_float(peak)) for peak in peaks)
            for suspect in suspects:
                suspect.step.is_suspect = False
                if self._are_weights_finite:
                    self._omit(sender, IncidentKind.NONFINITE, suspect.step.number.step)
                else:
                    self._store(sender, suspect)
            self._send_ready(sender)

        weights = (local_part(each.detach()) for each in self._parameters() if each.requires_grad)
        peaks = [each.abs().amax() for each in weights if each.numel() and not each.is_meta]
        self._copy_queue.read(peaks, settle)

    def _send_ready(self, sender: ModelSender) -> None:
        """Sends records in order, up to the first step that may still turn out to have one."""
        while self._unsent and self._unsent[0].kept is None and not self._unsent[0].is_suspect:
            if not self._knows_if_approximate(sender, self._unsent[0]):
                return
            step = self._unsent.popleft()
            if step.record is not None:
                calls = [call for call, _ in step.model_calls]
                record = self._writer.provenance.with_rows(step.record, calls)
                sender.send(step.number, record, step.context.has_scaler)
            elif step.dropped is not None:
                sender.drop(step.number, step.dropped)
            else:
                continue
            self._last_record, step.record = step.number.step, None

    def _knows_if_approximate(self, sender: ModelSender, step: FinishedStep) -> bool:
        """Whether a record's `approximate` flag is on the host. If not, it starts the copy."""
        record = step.record
        if record is None or not record.mismatches:
            return True

        def mark(mismatches: list[Tensor]) -> None:
            is_approximate = record.approximate or any(map(host_float, mismatches))
            step.record = record._replace(approximate=is_approximate, mismatches=())
            self._awaiting_mismatches = None
            self._send_ready(sender)

        if self._awaiting_mismatches is not step:
            self._awaiting_mismatches = step
            self._copy_queue.read(record.mismatches, mark)
        return False

    def would_store_forward(self, step: int) -> bool:
        """Whether a bad forward pass is worth reducing. In a run that stays NaN, it is not."""
        budget = self._budgets[IncidentKind.NONFINITE]
        if self.bad_forwards or self._bad_forwards_reported >= _MOST_REPORTED:
            return False
        return budget.may_admit(step)

    def note_bad_forward(self, sender: ModelSender, bad: BadForward) -> None:
        """Reports a non-finite output at once, in case the script exits before backward."""
        if self._suspects and bad.number.update > self._suspects[0].step.number.update:
            self._check_weights(sender)
        is_news = self.would_store_forward(bad.number.step)
        self.bad_forwards.append(bad)
        while len(self.bad_forwards) > 2 and not self.bad_forwards[1].may_be_reached():
            self._count_if_unreached(sender, self.bad_forwards[1])
            del self.bad_forwards[1]
        if not is_news:
            return
        self._bad_forwards_reported += 1
        incident = self._unreached_incident(bad, None)

        def tell(detail: dict[str, object]) -> None:
            when = {"update": bad.number.update, "micro": bad.number.micro}
            sender.emit_event(EventKind.NONFINITE_OUTPUT, {**when, **detail}, bad.number.step)
            self._writer.say(sender, incident, detail)

        self._writer.describe(incident, tell)

    def _count_if_unreached(self, sender: ModelSender, bad: BadForward) -> None:
        if not bad.call.is_reached:
            self._omit(sender, IncidentKind.NONFINITE, bad.number.step)

    def settle_bad_forwards(self, sender: ModelSender, is_last_chance: bool) -> None:
        """Stores as incidents the bad forward passes that backward will never reach."""
        waiting, anomaly = self.bad_forwards, Anomaly(IncidentKind.NONFINITE)
        while waiting:
            bad = waiting[0]
            if bad.may_be_reached() and not (is_last_chance or bad.call.is_reached):
                return
            waiting.popleft()
            if bad.call.is_reached or not self._admits(sender, bad.number, anomaly):
                self._count_if_unreached(sender, bad)
            else:
                why_not_full = self._send_states(sender, bad)
                self._writer.file(sender, self._unreached_incident(bad, why_not_full))

    def _send_states(self, sender: ModelSender, bad: BadForward) -> str | None:
        """Sends a bad forward pass's states as its step's record. Returns why not, if it cannot."""
        if bad.states is None:
            return _NOT_REDUCED
        if bad.states.is_empty:
            return "no site was traced in that forward pass"
        if bad.number.step <= self._last_record or self._unsent:
            return _TAKEN
        record = self._writer.provenance.with_rows(bad.states.lay_out(), [bad.call])
        sender.send(bad.number, record, has_scaler=False)
        self._last_record = bad.number.step
        return None

    def _unreached_incident(self, bad: BadForward, why_not_full: str | None) -> Incident:
        more = {"backward_ran": False, "place": bad.states and first_bad_state(bad.states)}
        anomaly, model_calls = Anomaly(IncidentKind.NONFINITE), [ReachedCall(bad.call, {})]
        return Incident(bad.number, anomaly, model_calls, why_not_full, more=more)

    def finish(self, sender: ModelSender) -> None:
        """Waits for the device, and stores all that is left."""
        self._copy_queue.finish()
        if self._suspects:
            self._check_weights(sender)
            self._copy_queue.finish()
        self.settle_bad_forwards(sender, is_last_chance=True)
        self._copy_queue.finish()
        self._report_omitted(sender, is_final=True)

    def _report_omitted(self, sender: ModelSender, is_final: bool) -> None:
        for kind, budget in self._budgets.items():
            if (count := budget.count_to_report(is_final)) is not None:
                detail = {"kind": kind, **count}
                sender.emit_event(EventKind.INCIDENTS_OMITTED, detail, count["last_step"])

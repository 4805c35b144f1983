"""Decides what to send of each finished step.

1. Every step sends its metrics: the loss and the gradient's norm.
2. The `AnomalyDetector` judges them. If it finds a NaN or a spike, the step is an incident. Its row
   is written and, if the schedule had not selected the step, its record is computed after all.
3. The `SendQueue` sends the records, in step order.

On the CPU all of that happens before `backward` returns. On a GPU the metrics arrive a few steps
later, and `FlightRecorder` holds the steps until then.

A budget limits how many incidents are stored. But the NaN that ruins the weights must not be lost
to earlier ones that the script skipped. So a NaN over the budget is held as a *suspect* until the
weights can be checked, and is stored if they are no longer finite.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from sidecar.terms.incidents import IncidentKind
from sidecar.terms.reasons import DropReason

from .._base.private import local_part
from .._recording.copy_queue import CopyQueue, host_float
from .._recording.payload import Payload
from .._recording.schedule import StepNumber
from .._recording.sender import ModelSender
from .boundary import ReachedCall
from .dataset_rows import RowFinder
from .detector import Anomaly, AnomalyDetector, StepContext
from .grad_norm import StepMetrics
from .standby import StandbyPass
from .writer import Incident, IncidentWriter

# How many of the steps that wait for their metrics keep their sites' tensors, and their inputs.
_HELD_TAPES, _HELD_BOUNDARIES = 2, 8
_TOO_LATE = f"the device was more than {_HELD_TAPES} steps behind"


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
    model_calls: list[ReachedCall]
    """The outermost calls that the pass reached in the model."""
    sender: ModelSender = field(init=False)
    is_suspect: bool = False
    """Its NaN is over the budget, and is stored only if it turns out to reach the weights."""

    def drop_tape(self) -> None:
        """Frees the tensors of the sites."""
        if self.kept is not None:
            self.kept.discard()
            self.kept = None


class SendQueue:
    """Sends one model's records in step order. A step that may yet get one holds up the rest."""

    def __init__(self, copy_queue: CopyQueue, rows: RowFinder) -> None:
        self._copy_queue, self.rows = copy_queue, rows
        self.steps: deque[FinishedStep] = deque()
        self.last_sent = -1
        self._awaiting_mismatches: FinishedStep | None = None

    def send_ready(self) -> None:
        """Sends records, up to the first step that is still on standby or a suspect."""
        while self.steps and self.steps[0].kept is None and not self.steps[0].is_suspect:
            step = self.steps[0]
            if step.record is not None and step.record.mismatches:
                self._read_mismatches(step, step.record)
                return
            self.steps.popleft()
            if step.record is not None:
                record = self.rows.add_to(step.record, [call for call, _ in step.model_calls])
                step.sender.send(step.number, record, step.context.has_scaler)
            elif step.dropped is not None:
                step.sender.drop(step.number, step.dropped)
            else:
                continue
            self.last_sent, step.record = step.number.step, None

    def _read_mismatches(self, step: FinishedStep, record: Payload) -> None:
        """Copies from the device whether a record is approximate, and then goes on sending."""

        def mark(mismatches: list[Tensor]) -> None:
            is_approximate = record.approximate or any(map(host_float, mismatches))
            step.record = record._replace(approximate=is_approximate, mismatches=())
            self._awaiting_mismatches = None
            self.send_ready()

        if self._awaiting_mismatches is not step:
            self._awaiting_mismatches = step
            self._copy_queue.read(record.mismatches, mark)


class _BadStep(NamedTuple):
    """A step with a NaN or a spike, ready to be stored."""

    step: FinishedStep
    incident: Incident
    record: Payload | None
    """The record that was computed for it, if the schedule had not selected it."""


class FlightRecorder:
    """Holds one model's finished steps until their metrics are known, and then judges them."""

    def __init__(
        self,
        copy_queue: CopyQueue,
        unsent: SendQueue,
        writer: IncidentWriter,
        detector: AnomalyDetector | None,
        parameters: Callable[[], Iterable[Tensor]],
    ) -> None:
        self.copy_queue, self.unsent, self.writer = copy_queue, unsent, writer
        self._detector, self._parameters = detector, parameters
        self._awaiting_metrics: deque[FinishedStep] = deque()
        self.suspects: list[_BadStep] = []
        self._are_weights_finite = True
        self.bad_forwards: deque[Any] = deque()
        """The non-finite forward passes that backward may still reach. See `ForwardMonitor`."""
        self.has_stored = False
        """An incident has just been sent, so the sender must be polled to commit it."""
        self.last_boundary_only: int | None = None
        """The step of the latest incident for which some sites had not been kept."""

    def add(
        self, sender: ModelSender, step: FinishedStep, numbers: StepMetrics | list[Any]
    ) -> None:
        """Takes a finished step, with the metrics from `StepMonitor.read`."""
        step.sender, unsent = sender, self.unsent.steps
        if isinstance(numbers, StepMetrics) and not self._awaiting_metrics:
            for earlier in unsent:  # if Ctrl-C left one unjudged, it would hold up the rest
                earlier.drop_tape()
            if step.record is not None or step.dropped is not None or unsent:
                unsent.append(step)
            self._judge(step, numbers)
            return
        # The metrics of this step, or of an earlier one, are still on a device.
        if step.kept is not None:
            step.kept.hold()
        self._awaiting_metrics.append(step)
        unsent.append(step)
        for old in list(self._awaiting_metrics)[:-_HELD_TAPES]:
            if old.kept is not None:
                old.drop_tape()
                old.why_not_full = _TOO_LATE
        if len(self._awaiting_metrics) > _HELD_BOUNDARIES:
            self._awaiting_metrics[-_HELD_BOUNDARIES - 1].model_calls = []
        is_on_host = isinstance(numbers, StepMetrics)
        self.copy_queue.read(numbers, partial(self._on_metrics, step, is_on_host))
        self.unsent.send_ready()

    def _on_metrics(self, step: FinishedStep, was_on_host: bool, numbers: list[Any]) -> None:
        while (oldest := self._awaiting_metrics.popleft()) is not step:
            oldest.drop_tape()  # Ctrl-C came before its metrics were asked for
        self._judge(step, StepMetrics(*numbers) if was_on_host else StepMetrics.of(numbers))

    def _judge(self, step: FinishedStep, metrics: StepMetrics) -> None:
        """Sends a step's metrics, stores it if it is an incident, and frees its tensors."""
        sender = step.sender
        try:
            sender.link.metrics(sender.name, *step.number, metrics.loss, metrics.total_norm)
            anomaly = self._detector.judge(metrics, step.context) if self._detector else None
            is_nan = anomaly is not None and anomaly.kind is IncidentKind.NONFINITE
            # A NaN that is still in `.grad` may yet reach the weights.
            if is_nan or (self.suspects and math.isfinite(metrics.total_norm or 0)):
                self.check_weights()
            if anomaly is None:
                return
            if self.writer.admits(sender, step.number.step, anomaly):
                self._store(self._reduce(step, anomaly, metrics))
            elif is_nan and self._are_weights_finite:
                self.suspects.append(self._reduce(step, anomaly, metrics))
                step.is_suspect = True
            else:
                self.writer.omit(sender, step.number.step, anomaly.kind)
        finally:
            # This is `drop_tape`, but with no Python call in the usual step, which holds nothing.
            if step.kept is not None and (step.kept.is_held or step.kept.kept is not None):
                step.kept.discard()
            step.kept = None
            if self.unsent.steps:
                self.unsent.send_ready()

    def _reduce(self, step: FinishedStep, anomaly: Anomaly, metrics: StepMetrics) -> _BadStep:
        """Makes an incident's row and, for a step on standby, its record."""
        record, why_not_full = None, step.why_not_full
        if step.record is None and step.kept is not None:
            if isinstance(result := step.kept.reduce(), Payload):
                record = result
                if not self.unsent.steps:  # otherwise `add` has queued it
                    self.unsent.steps.append(step)
            elif why_not_full is None or result is not DropReason.UNREACHED:
                why_not_full = result
        step.drop_tape()
        loss_is_finite = metrics.loss is None or math.isfinite(metrics.loss)
        known = step.number, anomaly, step.model_calls, why_not_full, loss_is_finite, metrics.scale
        return _BadStep(step, Incident(step.sender, *known), record)

    def _store(self, bad: _BadStep) -> None:
        step, incident, record = bad
        self.has_stored = True
        if record is not None and step.number.step > self.unsent.last_sent:
            step.record, step.dropped = record, None
        if incident.why_not_full is not None:
            self.last_boundary_only = step.number.step
        self.unsent.send_ready()
        self.writer.write(incident)

    def check_weights(self) -> None:
        """Stores the suspects if the weights have stopped being finite, and else counts them."""
        suspects, self.suspects = self.suspects, []

        def settle(peaks: list[Tensor]) -> None:
            self._are_weights_finite = all(math.isfinite(host_float(peak)) for peak in peaks)
            for suspect in suspects:
                step = suspect.step
                step.is_suspect = False
                if self._are_weights_finite:
                    self.writer.omit(step.sender, step.number.step, IncidentKind.NONFINITE)
                else:
                    self._store(suspect)
            self.unsent.send_ready()

        weights = (local_part(each.detach()) for each in self._parameters() if each.requires_grad)
        peaks = [each.abs().amax() for each in weights if each.numel() and not each.is_meta]
        self.copy_queue.read(peaks, settle)

"""Writes an incident's row and saved file, and prints a line about it, as far as limits allow."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from sidecar.terms.causes import Cause, Operation, bad_input
from sidecar.terms.events import EventKind
from sidecar.terms.incidents import Captured, IncidentKind
from sidecar.terms.terminal import say

from .._recording.copy_queue import CopyQueue
from .._recording.schedule import StepNumber
from .._recording.sender import ModelSender
from .boundary import ReachedCall, is_bad_peak
from .budget import Budget
from .dataset_rows import RowFinder
from .detector import Anomaly
from .extremes import Extremes
from .saved_file import CannotSave, Header, to_bytes
from .snapshot import Snapshots, gather_step
from .trace import StepTrace

_MOST_LINES = 3  # on the terminal, for each kind
_MOST_FILES = 3  # for each kind


@dataclass(frozen=True, slots=True)
class Incident:
    """What is known of an incident when it is detected."""

    sender: ModelSender
    number: StepNumber
    anomaly: Anomaly
    model_calls: list[ReachedCall]
    why_not_full: str | None
    """Why the sites' gradients are missing, if only the boundary was kept."""
    loss_is_finite: bool = True
    scale: float | None = None
    backward_ran: bool = True
    place: dict[str, object] | None = None
    """If backward did not run: the site, timestep and sample of the first non-finite state."""


class IncidentWriter:
    """Turns one model's incidents into rows, without waiting for a device."""

    def __init__(
        self, copy_queue: CopyQueue, snapshots: Snapshots | None, rows: RowFinder, trace: StepTrace
    ) -> None:
        self._copy_queue, self._snapshots = copy_queue, snapshots
        self._rows, self.trace = rows, trace
        self.budgets = {kind: Budget() for kind in IncidentKind}
        self._last_admitted = -1
        self._files = dict.fromkeys(IncidentKind, 0)
        self._lines = dict.fromkeys(IncidentKind, 0)
        self._last_step: dict[IncidentKind, int] = {}

    def admits(self, sender: ModelSender, step: int, anomaly: Anomaly) -> bool:
        """Whether an incident may be stored. The table has at most one row for a step."""
        budget, thinning = self.budgets[anomaly.kind], sender.link.settings.thinning
        if step == self._last_admitted or not budget.admits(step, anomaly.factor, thinning):
            return False
        self._last_admitted = step
        return True

    def omit(self, sender: ModelSender, step: int, kind: IncidentKind) -> None:
        """Counts an incident that is not stored."""
        self.budgets[kind].omit(step)
        self.report_omitted(sender, is_final=False)

    def report_omitted(self, sender: ModelSender, is_final: bool) -> None:
        """Sends an event with the count of the incidents that were not stored, if one is due."""
        for kind, budget in self.budgets.items():
            if (count := budget.count_to_report(is_final)) is not None:
                detail = {"kind": kind, **count}
                sender.emit_event(EventKind.INCIDENTS_OMITTED, detail, count["last_step"])

    def write(self, incident: Incident) -> None:
        """Sends the incident's row, once the search of its boundary has reached the host."""
        reasons = [incident.why_not_full]
        try:
            header, tensors = self._to_save(incident)
        except CannotSave as obstacle:
            header, tensors = None, {}
            reasons.append(f"not saved: {obstacle}")
        reason = "; ".join(filter(None, reasons)) or None

        def send(detail: dict[str, Any], on_host: list[Tensor]) -> None:
            sender, number = incident.sender, incident.number
            kind, factor, is_own = incident.anomaly
            file = to_bytes(header, dict(zip(tensors, on_host, strict=True))) if header else None
            captured = Captured.BOUNDARY if incident.why_not_full else Captured.FULL
            sender.link.incident(sender.name, *number, kind, factor, captured, reason, detail, file)
            if is_own:
                self.say(incident, detail)

        saved = list(tensors.values())
        self.describe(incident, lambda detail: self._copy_queue.read(saved, partial(send, detail)))

    def describe(self, incident: Incident, then: Callable[[dict[str, Any]], None]) -> None:
        """Builds the incident's `detail`, and calls `then` with it when it is on the host."""
        extremes = Extremes(incident.model_calls)
        calls = [call for call, _ in incident.model_calls]
        peaks = [(order, peak) for order, call in enumerate(calls) for peak in call.peaks]
        rows = self._rows.find(calls)
        of_outputs = None if incident.backward_ran else calls[0].source
        traced = self.trace.detail(incident.number.step, of_outputs)

        def finish(on_host: list[Tensor]) -> None:
            flags, on_host = on_host[: len(rows.flags)], on_host[len(rows.flags) :]
            detail: dict[str, Any] = extremes.describe(on_host[len(peaks) :], incident.scale)
            pairs = zip(peaks, on_host, strict=False)
            bad = (order for (order, _), peak in pairs if is_bad_peak(peak))
            detail["first_bad_output"] = next(bad, None)
            detail |= {"batch": rows.describe(flags), **traced}
            detail["backward_ran"] = incident.backward_ran
            if not incident.backward_ran:
                detail["place"] = incident.place
            then({"source": _source(incident, detail), **detail})

        self._copy_queue.read(
            [*rows.flags, *(peak for _, peak in peaks), *extremes.results], finish
        )

    def _to_save(self, incident: Incident) -> tuple[Header | None, dict[str, Tensor]]:
        """The contents of the incident's file, if it is to have one. Raises CannotSave."""
        kind = incident.anomaly.kind
        if self._snapshots is None or not incident.anomaly.is_own:
            return None, {}
        if self._files[kind] >= _MOST_FILES:
            raise CannotSave(f"{_MOST_FILES} incidents of this kind have been saved already")
        calls = [(call.snapshot, grads) for call, grads in incident.model_calls]
        contents = gather_step(calls, incident.sender.name, incident.number.step, incident.scale)
        self._files[kind] += 1
        self._snapshots.is_enabled = min(self._files.values()) < _MOST_FILES
        return contents

    def say(self, incident: Incident, detail: dict[str, Any]) -> None:
        """Prints one line for consecutive bad steps, and only for the first few of each kind."""
        sender, number, kind = incident.sender, incident.number, incident.anomaly.kind
        previous, self._last_step[kind] = self._last_step.get(kind), number.step
        if previous in (number.step, number.step - 1) or self._lines[kind] >= _MOST_LINES:
            return
        self._lines[kind] += 1
        when = f"step {number.step}"
        if number.update and number.update != number.step:
            when += f" (update {number.update}, micro-batch {number.micro})"
        line = (
            f"rank {sender.link.rank}: {sender.name}, {when}: {_summary(incident.anomaly, detail)}."
        )
        if incident.anomaly.factor is None and (operation := detail.get("operation")):
            line += f" It began in {Operation(**operation)}."
        if sender.destination.out:
            line += f" See: sidecar inspect {shlex.quote(sender.destination.out)}"
        if self._lines[kind] == _MOST_LINES:
            line += " (later ones are not printed)"
        say(line)


def _source(incident: Incident, detail: dict[str, Any]) -> Cause | None:
    """Where a NaN came from, as far as the boundary shows. The readers refine it with the sites."""
    if not incident.anomaly.is_own:
        return Cause.OTHER_RANK
    if incident.anomaly.kind is IncidentKind.SPIKE:
        return None
    if bad_input(detail) is not None:
        return Cause.INPUT
    if detail["first_bad_output"] is not None:
        return Cause.FORWARD
    if not (incident.loss_is_finite or detail["inputs"] or detail["output_gradients"]):
        return None  # no module was called, so there is no boundary to tell by
    if not incident.loss_is_finite or not all(x["finite"] for x in detail["output_gradients"]):
        return Cause.LOSS
    return Cause.BACKWARD


def _summary(anomaly: Anomaly, detail: dict[str, Any]) -> str:
    if anomaly.factor is not None:
        return f"a spike, with {anomaly.factor:.4g} times the usual gradient norm"
    if (found := bad_input(detail)) is not None:
        return (
            f"NaN or infinity in input {found['number']} of {found['module']}, at {found['index']}"
        )
    if detail["first_bad_output"] is not None:
        return "NaN or infinity in the forward pass"
    return "NaN or infinity in the gradient"

"""Writes an incident's row and saved file, and prints a line about it."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from sidecar.terms.causes import Cause, Operation, bad_input
from sidecar.terms.incidents import Captured, IncidentKind
from sidecar.terms.terminal import say

from .._recording.copy_queue import CopyQueue
from .._recording.schedule import StepNumber
from .._recording.sender import ModelSender
from .arguments import CannotSave
from .boundary import ReachedCall, is_bad_peak
from .detector import Anomaly
from .extremes import Extremes
from .provenance import Provenance
from .saved_file import SavedStep
from .snapshot import Snapshots

_MOST_LINES = 3  # on the terminal, for each kind
_MOST_FILES = 3  # for each kind


@dataclass(frozen=True, slots=True)
class Incident:
    """What is known of an incident when it is detected."""

    number: StepNumber
    anomaly: Anomaly
    model_calls: list[ReachedCall]
    why_not_full: str | None
    """Why the sites' gradients are missing, if only the boundary was kept."""
    loss_is_finite: bool = True
    scale: float | None = None
    more: dict[str, Any] = field(default_factory=dict)
    """Further entries of `detail`."""


class IncidentWriter:
    """Turns one model's incidents into rows, without waiting for a device."""

    def __init__(
        self, copy_queue: CopyQueue, snapshots: Snapshots | None, provenance: Provenance
    ) -> None:
        self.provenance = provenance
        self._copy_queue, self._snapshots = copy_queue, snapshots
        self._files = dict.fromkeys(IncidentKind, 0)
        self._lines = dict.fromkeys(IncidentKind, 0)
        self._last_step: dict[IncidentKind, int] = {}

    def file(self, sender: ModelSender, incident: Incident) -> None:
        """Sends the incident's row, once the search of its boundary has reached the host."""
        saved_step, file_reason = None, None
        try:
            saved_step = self._saved_step(incident)
        except CannotSave as obstacle:
            file_reason = f"not saved: {obstacle}"
        reason = "; ".join(filter(None, (incident.why_not_full, file_reason))) or None

        def store(detail: dict[str, Any], saved: list[Tensor]) -> None:
            number, (kind, factor, is_own) = incident.number, incident.anomaly
            file = None
            if saved_step is not None:
                file = saved_step.to_bytes(saved, sender.name, number.step, incident.scale)
            captured = Captured.BOUNDARY if incident.why_not_full else Captured.FULL
            sender.link.incident(sender.name, *number, kind, factor, captured, reason, detail, file)
            if is_own:
                self.say(sender, incident, detail)

        tensors = list(saved_step.tensors.values()) if saved_step else []
        self.describe(
            incident, lambda detail: self._copy_queue.read(tensors, partial(store, detail))
        )

    def describe(self, incident: Incident, then: Callable[[dict[str, Any]], None]) -> None:
        """Builds the incident's `detail`, and calls `then` with it when it is on the host."""
        extremes = Extremes(incident.model_calls)
        peaks = [
            (k, peak) for k, each in enumerate(incident.model_calls) for peak in each.call.peaks
        ]

        calls = [each.call for each in incident.model_calls]
        rows, trace = self.provenance.rows(calls), self.provenance.trace
        is_forward = not incident.more["backward_ran"]
        traced = trace.detail(incident.number.step, calls[0].source if is_forward else None)

        def finish(on_host: list[Tensor]) -> None:
            flags, on_host = on_host[: len(rows.flags)], on_host[len(rows.flags) :]
            detail: dict[str, Any] = extremes.describe(on_host[len(peaks) :], incident.scale)
            pairs = zip(peaks, on_host, strict=False)
            bad = (order for (order, _), peak in pairs if is_bad_peak(peak))
            detail["first_bad_output"] = next(bad, None)
            detail |= {"batch": rows.describe(flags), **traced}
            then({"source": _source(incident, detail), **detail, **incident.more})

        self._copy_queue.read(
            [*rows.flags, *(peak for _, peak in peaks), *extremes.results], finish
        )

    def _saved_step(self, incident: Incident) -> SavedStep | None:
        kind = incident.anomaly.kind
        if self._snapshots is None or not incident.anomaly.is_own:
            return None
        if self._files[kind] >= _MOST_FILES:
            raise CannotSave(f"{_MOST_FILES} incidents of this kind have been saved already")
        saved_step = SavedStep.of(incident.model_calls)
        self._files[kind] += 1
        self._snapshots.is_enabled = min(self._files.values()) < _MOST_FILES
        return saved_step

    def say(self, sender: ModelSender, incident: Incident, detail: dict[str, Any]) -> None:
        """Prints one line for consecutive bad steps, and only for the first few of each kind."""
        number, kind = incident.number, incident.anomaly.kind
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

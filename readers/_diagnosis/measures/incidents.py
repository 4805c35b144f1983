"""Reads the `incidents` table, and finds the sample and timestep that an incident points to."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sidecar.readers._data.events import events_of_kind, parse_detail
from sidecar.readers._data.select import Where, select
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import Timeline, at_step, pack_step
from sidecar.terms.causes import Cause
from sidecar.terms.events import EventKind
from sidecar.terms.incidents import Captured, IncidentKind

_OUTLIER = 50.0  # an input this many times the others' mean size stands out


@dataclass(frozen=True)
class StoredIncident:
    """One rank's row for one incident."""

    model: str
    attempt: int
    step: int
    rank: int
    update: int | None
    micro: int | None
    kind: str
    factor: float | None
    captured: str
    reason: str | None
    detail: dict[str, Any]
    file: str | None

    @property
    def is_own(self) -> bool:
        """False if the all-reduce brought it from another rank."""
        return self.detail.get("source") != Cause.OTHER_RANK

    @property
    def where(self) -> Where:
        """The filter for its step on its rank."""
        return select(model=self.model, attempt=self.attempt, step=self.step, rank=self.rank)


def read_incidents(source: Source, timeline: Timeline, kind: IncidentKind) -> list[StoredIncident]:
    """A model's incidents of one kind, in order of time."""
    fields = list(StoredIncident.__dataclass_fields__)
    rows = source.read("incidents", timeline.where, fields).to_pylist()
    found = [StoredIncident(**row | {"detail": parse_detail(row["detail"])}) for row in rows]
    found += _cut_short(source, timeline, found)
    chosen = (each for each in found if each.kind == kind)
    return sorted(chosen, key=lambda each: (each.attempt, each.step, each.rank))


def _cut_short(
    source: Source, timeline: Timeline, stored: list[StoredIncident]
) -> list[StoredIncident]:
    """A rank that was killed right after a non-finite forward pass left only an event."""
    known = {(each.attempt, each.step, each.rank) for each in stored}
    found = []
    for event in events_of_kind(source, timeline.where, EventKind.NONFINITE_OUTPUT):
        key: tuple[Any, Any, Any] = event.attempt, event.step, event.rank
        detail = event.detail
        incident = StoredIncident(
            *(timeline.model, *key, detail.get("update"), detail.get("micro")),
            kind=IncidentKind.NONFINITE,
            factor=None,
            captured=Captured.BOUNDARY,
            reason="the process ended before the step did",
            detail=detail,
            file=None,
        )
        if (
            key not in known
            and source.shows(event.step)
            and source.is_empty("metrics", incident.where)
        ):
            found.append(incident)
    return found


class Position(NamedTuple):
    """A sample and a timestep, either of which may be unknown."""

    sample: int | None = None
    t: int | None = None


def position_of(
    source: Source, timeline: Timeline, incident: StoredIncident, entry: Any
) -> Position:
    """Reads an index into a model's input or output, by the shape of the nearest stored step."""
    shape, index = entry["shape"], entry["index"]
    length, samples = site_shape(source, timeline, incident)
    if entry["call"] and shape[:1] == [samples]:  # the module is called once per timestep
        return Position(index[0], entry["call"])
    axes = [axis for axis, size in enumerate(shape[:2]) if size == samples]
    if len(axes) != 1:
        return Position()
    other = 1 - axes[0]
    has_time = len(shape) > 2 or shape[other : other + 1] == [length]
    return Position(index[axes[0]], index[other] if has_time else None)


def site_shape(source: Source, timeline: Timeline, incident: StoredIncident) -> tuple[int, int]:
    """The timesteps and samples of the model's first site, or zeros."""
    at = np.searchsorted(timeline.stored, pack_step(incident.attempt, incident.step), "right")
    for attempt_step in timeline.stored[max(at - 1, 0) :][:1]:
        for batch in source.scan(
            "stats", at_step(timeline.model, attempt_step), ["length", "samples"]
        ):
            return batch["length"][0].as_py(), batch["samples"][0].as_py()
    return 0, 0


def count_omitted(source: Source, where: Where, kind: IncidentKind) -> int:
    """How many incidents were counted and not stored, on the rank that had the most."""
    most: Counter[object] = Counter()
    for event in events_of_kind(source, where, EventKind.INCIDENTS_OMITTED):
        if event.detail.get("kind") == kind and source.shows(event.step):
            key = event.detail["model"], event.attempt
            most[key] = max(int(event.detail.get("count", 0)), most[key])
    return most.total()


def outlier_input(incident: StoredIncident) -> dict[str, Any] | None:
    """The entry of a floating-point input with one element far larger than the others."""
    for entry in incident.detail.get("inputs", ()):
        count = math.prod(entry["shape"])
        if entry["floating"] and entry["finite"] and entry["mean_abs"] and count > 1:
            size = abs(entry["value"])
            others = (count * entry["mean_abs"] - size) / (count - 1)
            if size >= _OUTLIER * max(others, 1.0):  # a one-hot input is no outlier
                found: dict[str, Any] = entry
                return found
    return None

"""The rows of the `incidents` table, and the places that their boundaries point to."""

import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow.compute as pc

from sidecar.readers._data.select import Where, select
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import Timeline, at_moment, attempt_and_step
from sidecar.terms.causes import Cause
from sidecar.terms.events import EventKind
from sidecar.terms.incidents import Captured, IncidentKind

_OUTLIER = 50.0  # an input this many times the others' mean size stands out


@dataclass(frozen=True)
class Incident:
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


def read_incidents(source: Source, timeline: Timeline, kind: IncidentKind) -> list[Incident]:
    """A model's incidents of one kind, in order of time."""
    fields = list(Incident.__dataclass_fields__)
    rows = source.read("incidents", timeline.where, fields).to_pylist()
    found = [Incident(**row | {"detail": _parsed(row["detail"])}) for row in rows]
    found += _cut_short(source, timeline, found)
    chosen = (each for each in found if each.kind == kind)
    return sorted(chosen, key=lambda each: (each.attempt, each.step, each.rank))


def _parsed(detail: str | None) -> dict[str, Any]:
    parsed: dict[str, Any] = json.loads(detail or "{}")
    return parsed


def events_of_model(
    source: Source, where: Where, model: str, kind: EventKind
) -> list[dict[str, Any]]:
    """A model's events of one kind, each with its detail parsed."""
    where = {name: chosen for name, chosen in where.items() if name == "attempt"}
    found = []
    for batch in source.scan("events", where):
        for row in batch.filter(pc.equal(batch["kind"], kind.value)).to_pylist():
            detail = _parsed(row["detail"])
            if detail.get("model") == model:
                found.append(row | {"detail": detail})
    return found


def _cut_short(source: Source, timeline: Timeline, stored: list[Incident]) -> list[Incident]:
    """A rank that was killed right after a non-finite forward pass left only an event."""
    known = {(each.attempt, each.step, each.rank) for each in stored}
    found = []
    for event in events_of_model(
        source, timeline.where, timeline.model, EventKind.NONFINITE_OUTPUT
    ):
        key, detail = (event["attempt"], event["step"], event["rank"]), event["detail"]
        incident = Incident(
            *(timeline.model, *key, detail.get("update"), detail.get("micro")),
            kind=IncidentKind.NONFINITE,
            factor=None,
            captured=Captured.BOUNDARY,
            reason="the process ended before the step did",
            detail=detail,
            file=None,
        )
        if key not in known and source.is_empty("metrics", incident.where):
            found.append(incident)
    return found


class Place(NamedTuple):
    """A sample and a timestep, either of which may be unknown."""

    sample: int | None = None
    t: int | None = None


def place_of(source: Source, timeline: Timeline, incident: Incident, entry: Any) -> Place:
    """What an index into a tensor on the boundary means, going by the nearest stored step."""
    shape, index = entry["shape"], entry["index"]
    length, samples = _site_shape(source, timeline, incident)
    if entry["call"] and shape[:1] == [samples]:  # the module is called once per timestep
        return Place(index[0], entry["call"])
    axes = [axis for axis, size in enumerate(shape[:2]) if size == samples]
    if len(axes) != 1:
        return Place()
    other = 1 - axes[0]
    has_time = len(shape) > 2 or shape[other : other + 1] == [length]
    return Place(index[axes[0]], index[other] if has_time else None)


def _site_shape(source: Source, timeline: Timeline, incident: Incident) -> tuple[int, int]:
    """The timesteps and samples of the model's first site, or zeros."""
    now = (incident.attempt, incident.step)
    earlier = [moment for moment in timeline.stored if attempt_and_step(moment) <= now]
    for moment in earlier[-1:] or timeline.stored[:1]:
        for batch in source.scan("stats", at_moment(timeline.model, moment), ["length", "samples"]):
            return batch["length"][0].as_py(), batch["samples"][0].as_py()
    return 0, 0


def outlier_input(incident: Incident) -> dict[str, Any] | None:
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

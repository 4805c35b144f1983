"""Reads the `incidents` table, and finds the sample, timestep and dataset row of each."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from sidecar.readers._data.events import events_of_kind, parse_detail
from sidecar.readers._data.select import Where, select
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import Timeline, pack_step
from sidecar.terms.causes import Cause
from sidecar.terms.events import EventKind
from sidecar.terms.incidents import Captured, IncidentKind

_OUTLIER = 50.0  # an input this many times the others' mean size stands out


@dataclass(frozen=True)
class StoredIncident:
    """One rank's row for one incident."""

    timeline: Timeline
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
        model = self.timeline.model
        return select(model=model, attempt=self.attempt, step=self.step, rank=self.rank)

    def outlier_input(self) -> dict[str, Any] | None:
        """The entry of a floating-point input with one element far larger than the others."""
        inputs: list[dict[str, Any]] = self.detail.get("inputs", [])
        for entry in inputs:
            count = math.prod(entry["shape"])
            if entry["floating"] and entry["finite"] and entry["mean_abs"] and count > 1:
                size = abs(entry["value"])
                others = (count * entry["mean_abs"] - size) / (count - 1)
                if size >= _OUTLIER * max(others, 1.0):  # a one-hot input is no outlier
                    return entry
        return None

    def position(self, element: dict[str, Any] | None) -> tuple[int | None, int | None]:
        """The sample and the timestep of an element of the model's input or output, if known."""
        if not element:
            return None, None
        shape, index = element["shape"], element["index"]
        length, samples = self._site_shape()
        if element["call"] and shape[:1] == [samples]:  # the module is called once per timestep
            return index[0], element["call"]
        axes = [axis for axis, size in enumerate(shape[:2]) if size == samples]
        if len(axes) != 1:
            return None, None
        other = 1 - axes[0]
        has_time = len(shape) > 2 or shape[other : other + 1] == [length]
        return index[axes[0]], index[other] if has_time else None

    def _site_shape(self) -> tuple[int, int]:
        """The timesteps and samples of the first site at the nearest stored step, or zeros."""
        timeline = self.timeline
        at = np.searchsorted(timeline.stored, pack_step(self.attempt, self.step), "right")
        for step in timeline.stored[max(at - 1, 0) :][:1]:
            for batch in timeline.source.scan("stats", timeline.at(step), ["length", "samples"]):
                return batch["length"][0].as_py(), batch["samples"][0].as_py()
        return 0, 0

    def dataset_rows(self, found: Any) -> dict[str, Any]:
        """The `dataset_index` and `dataset_indices` of its `Nonfinite` or `Spike`.

        A wrong index is worse than none, so it is given only where it is certain.
        """
        batch = self.detail.get("batch")
        if not batch:
            return {}
        indices, axis, element = tuple(batch["indices"]), batch["axis"], found.element
        sample = None
        if axis is not None and found.source == Cause.INPUT and element:
            is_one = not _is_everywhere(element) or len(indices) == 1
            if is_one and element["number"] == 0 and element["module"] == batch["module"]:
                sample = element["index"][axis]
        if sample is None and axis is not None and batch["keeps_order"]:
            # A step has rows in `batches` only if each of its sites has the batch's samples.
            is_batch = not self.timeline.source.is_empty("batches", self.where)
            if found.site is None or not self.detail.get("backward_ran"):
                is_batch = self._site_shape()[1] == len(indices)
            if is_batch and (len(indices) == 1 or self._stands_out(found)):
                sample = found.sample
        index = None if sample is None else dict(enumerate(indices)).get(sample)
        return {"dataset_index": index, "dataset_indices": indices}

    def _stands_out(self, found: Any) -> bool:
        """False if the NaN has spread over the batch, as by a batch norm or NaN weights."""
        if self.factor is not None:  # a spike
            return True
        if found.site is None:
            return found.element is not None and not _is_everywhere(found.element)
        source, is_forward = self.timeline.source, found.phase == "forward"
        signal = select(model=found.model, site=found.site, signal=found.signal, exact=True)
        here = self.where | signal | select(sequence=found.sequence)
        column = "forward_nonfinite" if is_forward else "nonfinite"
        rows = source.read("stats", here, [column, "samples", "t"]).to_pylist()
        for row in (each for each in rows if each["t"] == found.t):
            # A forward pass alone has no `count`, so the size of a sample comes from any step.
            for batch in source.scan("stats", signal, ["count", "samples"]):
                for other in (each for each in batch.to_pylist() if each["count"]):
                    bad_samples = row[column] * other["samples"] / other["count"]
                    return bool(bad_samples <= (1 if is_forward else row["samples"] / 2))
        return False


def read_incidents(timeline: Timeline, kind: IncidentKind) -> list[StoredIncident]:
    """A model's incidents of one kind, in order of time."""
    columns = [name for name in StoredIncident.__dataclass_fields__ if name != "timeline"]
    found = [
        StoredIncident(timeline, **row | {"detail": parse_detail(row["detail"])})
        for row in timeline.source.read("incidents", timeline.where, columns).to_pylist()
    ]
    found += _cut_short(timeline, found)
    chosen = (each for each in found if each.kind == kind)
    return sorted(chosen, key=lambda each: (each.attempt, each.step, each.rank))


def _cut_short(timeline: Timeline, stored: list[StoredIncident]) -> list[StoredIncident]:
    """The incidents of ranks that were killed after a non-finite output, and left only an event."""
    known = {(each.attempt, each.step, each.rank) for each in stored}
    source, found = timeline.source, []
    for event in events_of_kind(source, timeline.where, EventKind.NONFINITE_OUTPUT):
        key: tuple[Any, Any, Any] = event.attempt, event.step, event.rank
        detail = event.detail
        incident = StoredIncident(
            *(timeline, *key, detail.get("update"), detail.get("micro")),
            kind=IncidentKind.NONFINITE,
            factor=None,
            captured=Captured.BOUNDARY,
            reason="the process ended before the step did",
            detail=detail,
            file=None,
        )
        is_new = key not in known and source.shows(event.step)
        if is_new and source.is_empty("metrics", incident.where):
            found.append(incident)
    return found


def count_omitted(source: Source, where: Where, kind: IncidentKind) -> int:
    """How many incidents were counted and not stored, on the rank that had the most."""
    most: Counter[object] = Counter()
    for event in events_of_kind(source, where, EventKind.INCIDENTS_OMITTED):
        if event.detail.get("kind") == kind and source.shows(event.step):
            key = event.detail["model"], event.attempt
            most[key] = max(int(event.detail.get("count", 0)), most[key])
    return most.total()


def _is_everywhere(element: dict[str, Any]) -> bool:
    """Whether more than half of the element's tensor is not finite."""
    return bool(2 * element.get("nonfinite", 0) > math.prod(element["shape"]))

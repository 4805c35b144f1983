"""Finds the dataset index of an incident's sample. A wrong one is worse than none."""

import math
from typing import Any

from sidecar.readers._data.select import select
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import Timeline
from sidecar.readers._diagnosis.measures.incidents import StoredIncident, site_shape
from sidecar.terms.causes import Cause


def dataset_rows(
    source: Source, timeline: Timeline, incident: StoredIncident, found: Any
) -> dict[str, Any]:
    """The `dataset_index` and `dataset_indices` of a `Nonfinite` or a `Spike`."""
    batch = incident.detail.get("batch")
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
        is_batch = not source.is_empty("batches", incident.where)
        if found.site is None or not incident.detail.get("backward_ran"):
            is_batch = site_shape(source, timeline, incident)[1] == len(indices)
        if is_batch and (len(indices) == 1 or _stands_out(source, incident, found)):
            sample = found.sample
    index = None if sample is None else dict(enumerate(indices)).get(sample)
    return {"dataset_index": index, "dataset_indices": indices}


def _is_everywhere(element: dict[str, Any]) -> bool:
    return bool(2 * element.get("nonfinite", 0) > math.prod(element["shape"]))


def _stands_out(source: Source, incident: StoredIncident, found: Any) -> bool:
    """False if the NaN has spread over the batch, as by a batch normalisation or NaN weights."""
    if incident.factor is not None:  # a spike
        return True
    if found.site is None:
        return found.element is not None and not _is_everywhere(found.element)
    signal = select(model=found.model, site=found.site, signal=found.signal, exact=True)
    here = incident.where | signal | select(sequence=found.sequence)
    column = "forward_nonfinite" if found.phase == "forward" else "nonfinite"
    rows = source.read("stats", here, [column, "samples", "t"]).to_pylist()
    for row in (each for each in rows if each["t"] == found.t):
        # A forward pass alone has no `count`, so the size of a sample comes from any step.
        for batch in source.scan("stats", signal, ["count", "samples"]):
            for other in (each for each in batch.to_pylist() if each["count"]):
                bad_samples = row[column] * other["samples"] / other["count"]
                return bool(bad_samples <= (1 if found.phase == "forward" else row["samples"] / 2))
    return False

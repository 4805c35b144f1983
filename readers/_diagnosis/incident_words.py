"""The sentences that the findings of both kinds of incident share."""

import os
from typing import Any

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.incidents import events_of_model
from sidecar.readers._diagnosis.measures.nonfinite import Nonfinite
from sidecar.readers._diagnosis.measures.spikes import Spike
from sidecar.readers._diagnosis.wording import plain
from sidecar.terms.events import EventKind
from sidecar.terms.incidents import IncidentKind


def when(analysis: Analysis, incident: Nonfinite | Spike) -> str:
    """The step, with the update and micro-batch if the user's own log would count otherwise."""
    text = analysis.naming.step(incident.attempt, incident.step)
    if incident.update not in (None, incident.step) and incident.micro != incident.step:
        text += f" (update {incident.update}, micro-batch {incident.micro})"
    return text


def where(analysis: Analysis, incident: Nonfinite | Spike) -> str:
    """As much of rank, site, sample and timestep as is known."""
    naming, parts = analysis.naming, [f"rank {incident.rank}"]
    if incident.site is not None:
        parts.append(naming.site(incident.model, incident.site))
    if isinstance(incident, Nonfinite) and incident.sequence:
        parts.append(f"sequence {incident.sequence}")
    if incident.sample is not None and incident.site is not None:
        parts.append(naming.sample(incident.model, incident.site, incident.sample))
    elif incident.sample is not None:
        parts.append(f"sample {incident.sample}")
    if incident.t is not None:
        parts.append(f"timestep {incident.t}")
    return ", ".join(parts)


def element_text(element: dict[str, Any], side: str) -> str:
    """As in "input 0 of the model is nan at [5, 13, 0]"."""
    module = "the model" if element["module"] in ("model", "(model)") else plain(element["module"])
    value = f"{element['value']:.3g}" if element["finite"] else plain(element["value"])
    call = f", in call {element['call']}" if element["call"] else ""
    return f"{side} {element['number']} of {module} is {value} at {element['index']}{call}"


def storage_sentences(analysis: Analysis, incident: Nonfinite | Spike) -> list[str]:
    """What was not kept of the step, and where it is saved."""
    sentences = []
    if incident.reason:
        sentences.append(f"Not all of the step is stored: {plain(incident.reason, 400)}.")
    if incident.file:
        path = plain(os.path.join(analysis.source.snapshot.path, incident.file), 1000)
        sentences.append(f"To run it again: sidecar.hooks.reproduce({path!r}, model).")
    return sentences


def omitted(analysis: Analysis, model: str, kind: IncidentKind) -> int:
    """How many incidents were only counted, on the rank that had the most."""
    most: dict[int, int] = {}
    for event in events_of_model(
        analysis.source, analysis.where, model, EventKind.INCIDENTS_OMITTED
    ):
        if event["detail"].get("kind") == kind:
            count = int(event["detail"].get("count", 0))
            most[event["attempt"]] = max(count, most.get(event["attempt"], 0))
    return sum(most.values())

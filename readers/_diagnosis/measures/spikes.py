"""Steps whose gradient is far larger than that of the steps before."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sidecar.readers._data.select import select
from sidecar.readers._data.series import Floats
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import Timeline, attempt_and_step
from sidecar.readers._diagnosis.measures.excess import find_excess
from sidecar.readers._diagnosis.measures.incidents import (
    Incident,
    Place,
    events_of_model,
    outlier_input,
    place_of,
    read_incidents,
)
from sidecar.readers._diagnosis.measures.sweep import Sweep, ratio
from sidecar.terms.causes import SPIKE_FACTOR, WARM_UP_STEPS, Cause
from sidecar.terms.events import EventKind
from sidecar.terms.incidents import IncidentKind

_WINDOW = 10
_HIGH_LOSS = 3.0  # times the median of the steps before


@dataclass(frozen=True)
class Spike:
    """A step whose gradient is `factor` times the usual one, and where the excess enters."""

    model: str
    attempt: int
    step: int
    rank: int
    site: str | None
    """None if no site's gradient was stored, or shows the excess."""
    t: int | None
    sample: int | None
    l2: float | None
    factor: float
    source: str | None = None
    """`input`, `loss` or `backward`. None if the run has no incident for the step."""
    update: int | None = None
    micro: int | None = None
    element: dict[str, Any] | None = None
    """The input that stands out, or else the largest element of the outputs' gradients."""
    reason: str | None = None
    """Why the step is not stored in full, or not saved."""
    file: str | None = None


def find_spikes(sweep: Sweep, source: Source) -> list[Spike]:
    """A model's spikes: its incidents, and what the stored steps show where none was looked for."""
    timeline = sweep.timeline
    by_step: dict[tuple[int, int], list[Incident]] = {}
    for incident in read_incidents(source, timeline, IncidentKind.SPIKE):
        by_step.setdefault((incident.attempt, incident.step), []).append(incident)
    spikes = [
        _placed(source, timeline, max(ranks, key=_blame), set(by_step))
        for ranks in by_step.values()
    ]
    # Each chain of passes would seem to start with a spike.
    if not events_of_model(source, timeline.where, timeline.model, EventKind.CHAINED_PASSES):
        spikes += [
            spike
            for spike in _among_stored_steps(sweep)
            if (spike.attempt, spike.step) not in by_step and not _was_judged(source, spike)
        ]
    return sorted(spikes, key=lambda spike: (spike.attempt, spike.step))


def _blame(incident: Incident) -> tuple[bool, float]:
    return incident.is_own, incident.factor or 0.0


def _was_judged(source: Source, spike: Spike) -> bool:
    """Whether the rank tested this step itself, which it does with every step before in view."""
    settings = source.snapshot.manifest.get("settings") or {}
    if settings.get("incidents", "off") == "off" or spike.step < WARM_UP_STEPS:
        return False
    earlier = spike.step - WARM_UP_STEPS
    return not source.is_empty(
        "metrics", select(model=spike.model, attempt=spike.attempt, step=earlier)
    )


def _placed(
    source: Source, timeline: Timeline, incident: Incident, unusual: set[tuple[int, int]]
) -> Spike:
    factor, when = incident.factor or SPIKE_FACTOR, (incident.attempt, incident.step, incident.rank)
    excess, outlier = find_excess(source, timeline, *when, factor, unusual), outlier_input(incident)
    gradients = [each for each in incident.detail.get("output_gradients", ()) if each["finite"]]
    element = outlier or max(gradients, key=lambda each: abs(each["value"]), default=None)
    place = Place()
    if excess is not None:
        place = Place(excess.sample, excess.t)
    elif element is not None:
        place = place_of(source, timeline, incident, element)
    cause = Cause.BACKWARD
    if outlier is not None:
        cause = Cause.INPUT
    elif _loss_is_high(source, incident):
        cause = Cause.LOSS
    return Spike(
        *(incident.model, *when),
        site=excess.site if excess else None,
        t=place.t,
        sample=place.sample,
        l2=excess.l2 if excess else None,
        factor=factor,
        source=cause.value,
        update=incident.update,
        micro=incident.micro,
        element=element,
        reason=incident.reason,
        file=incident.file,
    )


def _loss_is_high(source: Source, incident: Incident) -> bool:
    steps = range(max(0, incident.step - _WINDOW), incident.step + 1)
    where = incident.where | select(step=steps)
    rows = source.read("metrics", where, ["step", "loss"]).to_pandas().dropna()
    sizes, is_now = rows["loss"].abs(), rows["step"] == incident.step
    return bool((sizes[is_now] >= _HIGH_LOSS * sizes[~is_now].median()).any())


def _among_stored_steps(sweep: Sweep) -> list[Spike]:
    """Goes by each site's peak `l2`. A spike spreads through the sites, so a step gives one."""
    found: dict[int, Spike] = {}
    for site in sweep.last:
        if (peaks := sweep.peaks(site)) is None:
            continue
        l2, place = peaks.l2[peaks.l2 > 0], peaks.place[peaks.l2 > 0]
        factors = ratio(l2, _usual(l2, [attempt_and_step(moment)[0] for moment in place[:, 0]]))
        for span in np.flatnonzero(factors >= SPIKE_FACTOR):
            moment, rank, t, sample = place[span].tolist()
            if moment not in found or factors[span] > found[moment].factor:
                found[moment] = Spike(
                    sweep.timeline.model,
                    *attempt_and_step(moment),
                    rank=rank,
                    site=site,
                    t=t,
                    sample=sample if sample >= 0 else None,
                    l2=float(l2[span]),
                    factor=float(factors[span]),
                )
    return list(found.values())


def _usual(l2: Floats, attempts: list[int]) -> Floats:
    """The median of the steps before. A restart may bring other weights, so it begins anew."""
    by_attempt = pd.Series(l2).groupby(np.array(attempts, np.int64))
    usual = by_attempt.transform(lambda own: own.rolling(_WINDOW, min_periods=2).median().shift())
    return np.asarray(usual, np.float64)

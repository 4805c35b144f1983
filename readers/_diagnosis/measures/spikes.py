"""Steps whose gradient is far larger than that of the steps before."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from sidecar.readers._data.events import events_of_kind
from sidecar.readers._data.select import select
from sidecar.readers._data.timeline import Timeline, pack_step, unpack_step
from sidecar.readers._diagnosis.measures.incidents import StoredIncident, read_incidents
from sidecar.readers._diagnosis.measures.stats import StatsSummary
from sidecar.terms.causes import Cause
from sidecar.terms.events import EventKind
from sidecar.terms.incidents import IncidentKind
from sidecar.terms.signals import Group
from sidecar.terms.spikes import MEDIAN_STEPS, PEAK_STEPS, SPIKE_FACTOR, SpikeDetector

_WINDOW, _USUAL_STEPS = 10, 5  # the steps before a spike that give the usual loss, and curve
_LEAST_RATIO = 3.0
_MATERIAL = 0.01  # of the usual peak: far down the tail, ratios are noise
_COMPARABLE = 30.0
_HIGH_LOSS = 3.0  # times the median of the steps before
_STORED_WARM_UP = 2  # each stored step stands for several steps of training


@dataclass(frozen=True)
class Spike:
    """A step whose gradient is `factor` times the usual one, and where the excess enters."""

    model: str
    attempt: int
    step: int
    rank: int
    factor: float
    site: str | None = None
    """None if no site's gradient was stored, or shows the excess."""
    t: int | None = None
    sample: int | None = None
    l2: float | None = None
    source: str | None = None
    """`input`, `loss` or `backward`. None if the run has no incident for the step."""
    update: int | None = None
    micro: int | None = None
    element: dict[str, Any] | None = None
    """The input that stands out, or else the largest element of the outputs' gradients."""
    reason: str | None = None
    """Why the step is not stored in full, or not saved."""
    file: str | None = None
    dataset_index: int | None = None
    """The sample's index in its DataLoader's dataset, if that is certain."""
    dataset_indices: tuple[int, ...] | None = None
    """Those of its whole batch, if they are known."""


def find_spikes(stats: StatsSummary) -> list[Spike]:
    """A model's spikes: its incidents or, where the ranks looked for none, what their rule finds.

    That rule is given `metrics`. An attempt of format 1 has none, so it gets the stored steps.
    """
    timeline, source = stats.timeline, stats.timeline.source
    unplaced: dict[tuple[int, int], Spike] = {}
    placed: dict[tuple[int, int], Spike] = {}
    settings = source.snapshot.manifest.get("settings") or {}
    # Each chain of passes would seem to start with a spike.
    is_chained = events_of_kind(source, timeline.where, EventKind.CHAINED_PASSES)
    for attempt in () if is_chained else timeline.world_sizes:
        if source.is_empty("metrics", timeline.where | select(attempt=attempt)):
            placed |= {_when(spike): spike for spike in _from_stored_steps(stats, attempt)}
        elif settings.get("incidents", "off") == "off":
            unplaced |= {_when(spike): spike for spike in _from_metrics(timeline, attempt)}
    incidents = read_incidents(timeline, IncidentKind.SPIKE)
    # Each step keeps the last of its incidents: that of the rank which caused it.
    incidents.sort(key=lambda each: (each.is_own, each.factor or 0.0, -each.rank))
    causes = {_when(incident): incident for incident in incidents}
    unplaced |= {when: _from_incident(incident) for when, incident in causes.items()}
    placed |= {when: _placed(timeline, spike, unplaced) for when, spike in unplaced.items()}
    for when, incident in causes.items():
        placed[when] = replace(placed[when], **incident.dataset_rows(placed[when]))
    return sorted((each for each in placed.values() if source.shows(each.step)), key=_when)


def _when(spike: Spike | StoredIncident) -> tuple[int, int]:
    return spike.attempt, spike.step


def _placed(timeline: Timeline, spike: Spike, unusual: Container[tuple[int, int]]) -> Spike:
    """Adds where the excess gradient enters, by comparing with the ordinary steps before."""
    at = int(np.searchsorted(timeline.usable, pack_step(*_when(spike))))
    earlier = map(unpack_step, timeline.usable[:at][::-1])
    ordinary = (
        step
        for attempt, step in earlier
        if attempt == spike.attempt and (attempt, step) not in unusual
    )
    steps = [*islice(ordinary, _USUAL_STEPS), spike.step]
    where = select(model=spike.model, attempt=spike.attempt, step=steps, rank=spike.rank)
    columns = ["step", "site", "signal", "sequence", "t", "l2", "worst_sample"]
    rows = timeline.source.read("stats", where | select(signal=Group.STATE), columns).to_pandas()
    now, before = rows[rows["step"] == spike.step], rows[rows["step"] != spike.step]
    threshold = max(_LEAST_RATIO, math.sqrt(spike.factor))
    found = []
    for (site, signal, _), curve in now.groupby(["site", "signal", "sequence"], sort=False):
        usual = before[(before["site"] == site) & (before["signal"] == signal)]
        reverse = timeline.source.structures.of(spike.model, str(site)).reverse
        found += _first_excess(curve.sort_values("t", ascending=reverse), usual, threshold)
    if not found:
        return spike
    # It enters at the site nearest the loss, and reaches the others from there.
    greatest = max(ratio for ratio, _ in found)
    found = [(ratio, row) for ratio, row in found if ratio * _COMPARABLE >= greatest]
    row = next(row for _, row in found if row["site"] == found[-1][1]["site"])
    sample = None if pd.isna(row["worst_sample"]) else int(row["worst_sample"])
    return replace(spike, site=row["site"], t=int(row["t"]), sample=sample, l2=float(row["l2"]))


def _first_excess(
    curve: pd.DataFrame, usual: pd.DataFrame, threshold: float
) -> list[tuple[float, Any]]:
    """The first row that is `threshold` times the usual one, with its ratio. Or an empty list."""
    l2 = curve["l2"].to_numpy()
    if len(usual) and usual["l2"].max() > 0:
        by_t = usual.groupby("t")["l2"].max()
        peak = by_t.max()
        expected = by_t[by_t > 0].reindex(curve["t"], fill_value=peak).to_numpy()
    else:  # with nothing to compare it with, the largest part of the curve is the excess
        peak = expected = l2.max() / threshold**2
    if not peak > 0:
        return []
    with np.errstate(over="ignore"):
        ratios = l2 / expected
    above = np.flatnonzero((ratios >= threshold) & (l2 >= _MATERIAL * peak))
    return [(float(ratios[at]), curve.iloc[at]) for at in above[:1]]


def _from_incident(incident: StoredIncident) -> Spike:
    """A spike as its rank saw it, at the model's inputs and outputs."""
    outlier = incident.outlier_input()
    gradients = [each for each in incident.detail.get("output_gradients", ()) if each["finite"]]
    element = outlier or max(gradients, key=lambda each: abs(each["value"]), default=None)
    sample, t = incident.position(element)
    cause = Cause.BACKWARD
    if outlier is not None:
        cause = Cause.INPUT
    elif _loss_is_high(incident):
        cause = Cause.LOSS
    return Spike(
        *(incident.timeline.model, incident.attempt, incident.step, incident.rank),
        factor=incident.factor or SPIKE_FACTOR,
        t=t,
        sample=sample,
        source=cause.value,
        update=incident.update,
        micro=incident.micro,
        element=element,
        reason=incident.reason,
        file=incident.file,
    )


def _loss_is_high(incident: StoredIncident) -> bool:
    steps = range(max(0, incident.step - _WINDOW), incident.step + 1)
    where = incident.where | select(step=steps)
    rows = incident.timeline.source.read("metrics", where, ["step", "loss"]).to_pandas().dropna()
    sizes, is_now = rows["loss"].abs(), rows["step"] == incident.step
    return bool((sizes[is_now] >= _HIGH_LOSS * sizes[~is_now].median()).any())


def _from_metrics(timeline: Timeline, attempt: int) -> Iterator[Spike]:
    """Finds spikes in `metrics`. DDP gives all ranks one norm, so the highest loss names one."""
    where = timeline.where | select(attempt=attempt)
    columns = ["step", "rank", "update", "micro", "loss", "grad_norm"]
    table = timeline.source.read("metrics", where, columns)
    least, most = pc.min_max(table["grad_norm"]).as_py().values()
    if least is None or most < SPIKE_FACTOR * least:
        return
    rows = table.to_pandas().fillna({"loss": 0.0})
    rows = rows[np.isfinite(rows["grad_norm"]) & (rows["grad_norm"] > 0)]
    rows = rows.sort_values(["step", "grad_norm", "loss"]).drop_duplicates("step", keep="last")
    # The detector is slow, so it sees only the steps that may be spikes, and those before them.
    norms = rows["grad_norm"]
    is_high = norms >= SPIKE_FACTOR * norms.rolling(MEDIAN_STEPS, min_periods=1).median().shift()
    is_needed = is_high[::-1].rolling(MEDIAN_STEPS + PEAK_STEPS + 1, min_periods=1).max()[::-1] > 0
    detector, last_update = SpikeDetector(), 0
    for row in rows.assign(is_high=is_high)[is_needed].itertuples():
        factor = detector.spike_factor(row.grad_norm, row.loss)
        # `.grad` holds a spike until it is cleared, so later micro-batches show it again.
        if factor and row.is_high and not (row.micro and row.update == last_update > 0):
            last_update = row.update
            when = timeline.model, attempt, row.step, row.rank
            yield Spike(*when, factor, update=row.update, micro=row.micro)


def _from_stored_steps(stats: StatsSummary, attempt: int) -> list[Spike]:
    """Finds spikes in each site's peak `l2`. The steepest site of a step comes last."""
    source, found = stats.timeline.source, []
    for site in reversed(stats.last):
        if (peaks := stats.peaks(site)) is None:
            continue
        detector = SpikeDetector(_STORED_WARM_UP)
        for l2, (at, rank) in zip(peaks.l2.tolist(), peaks.place.tolist(), strict=True):
            if unpack_step(at)[0] == attempt and (factor := detector.spike_factor(l2, None)):
                when = stats.timeline.model, *unpack_step(at), rank
                where = stats.timeline.at(at) | select(rank=rank, site=site, exact=True)
                rows = source.read("stats", where, ["l2", "t", "worst_sample"]).to_pylist()
                peak = min(rows, key=lambda row: abs((row["l2"] or 0) - l2))
                found.append(Spike(*when, factor, site, peak["t"], peak["worst_sample"], l2))
    return sorted(found, key=lambda spike: spike.factor)

"""Where, within one step, the first non-finite value arose.

A NaN spreads in the order of computation: forward through time and up through the sites, then in
the gradient back through both. So a forward NaN outranks any in the gradient, and the first
is the bad row that was computed first.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from sidecar.readers._data.select import select
from sidecar.readers._data.series import SignalIndex
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import Timeline, pack_step, unpack_step
from sidecar.readers._diagnosis.measures.incidents import StoredIncident, read_incidents
from sidecar.readers._diagnosis.measures.stats import StatsSummary
from sidecar.terms.causes import Cause, Operation, bad_input
from sidecar.terms.incidents import Captured, IncidentKind
from sidecar.terms.reasons import StepStatus
from sidecar.terms.signals import Group, group_of, reaches_weights

_COLUMNS = [
    *("rank", "site", "signal", "sequence", "t", "length"),
    *("nonfinite", "worst_sample", "forward_nonfinite", "forward_sample"),
]
_EARLIEST_FIRST = ["forward", "state", "site_order", "sequence_order", "elapsed", "rank"]


@dataclass(frozen=True)
class Nonfinite:
    """Where the first NaN or infinity arose."""

    model: str
    attempt: int
    step: int
    rank: int
    site: str | None
    """None if only the model's boundary was kept."""
    signal: str | None
    sequence: int
    t: int | None
    sample: int | None
    phase: Literal["forward", "backward"]
    exact: bool
    """False if nothing is known of the step before, so the first NaN may be in that one."""
    ranks: tuple[int, ...]
    """Every rank that computed a non-finite value at this step, before any all-reduce."""
    source: str | None = None
    """`input`, `forward`, `loss` or `backward`. None if no boundary shows which."""
    update: int | None = None
    micro: int | None = None
    element: dict[str, Any] | None = None
    """The non-finite element of the model's inputs, or else of its outputs' gradients."""
    backward_ran: bool = True
    reason: str | None = None
    """Why the step is not stored in full, or not saved."""
    file: str | None = None
    dataset_index: int | None = None
    """The sample's index in its DataLoader's dataset, if that is certain."""
    dataset_indices: tuple[int, ...] | None = None
    """Those of its whole batch, if they are known."""
    is_traced: bool = False
    operation: Operation | None = None
    """The one that began it, if the step was traced, and it was not in the data already."""


def find_first_nonfinite(source: Source, summaries: list[StatsSummary]) -> Nonfinite | None:
    """The earliest NaN or infinity of any model."""
    found = filter(None, map(_first_of_model, summaries))
    return min(found, key=lambda nan: _attempt_and_time(source, nan), default=None)


def _attempt_and_time(source: Source, nan: Nonfinite) -> tuple[int, float]:
    """Orders the first NaNs of different models, each of which counts its own steps."""
    where = select(model=nan.model, attempt=nan.attempt, step=nan.step)
    tables = (source.read(table, where, ["time"]) for table in ("steps", "incidents"))
    times = [time for table in tables for time in table["time"].drop_null().to_pylist()]
    return nan.attempt, min((time.timestamp() for time in times), default=np.inf)


def _first_of_model(stats: StatsSummary) -> Nonfinite | None:
    """The first NaN in `stats` or in `incidents`. Where both have it, what each shows is joined."""
    timeline = stats.timeline
    located = None if stats.first_nonfinite is None else _locate(timeline, stats.first_nonfinite)
    incidents = read_incidents(timeline, IncidentKind.NONFINITE)
    if not incidents:
        return located
    first = incidents[0].attempt, incidents[0].step
    if located is not None and (located.attempt, located.step) < first:
        return located
    incidents = [each for each in incidents if (each.attempt, each.step) == first]
    if located is None or (located.attempt, located.step) > first:
        # The summary takes any overflow under a scaler for routine, and so may have missed it.
        step = pack_step(*first)
        located = _locate(timeline, step) if step in timeline.stored else None
    # The rank whose NaN came earliest in the step caused it. The all-reduce gave it to the rest.
    causes = [cause.value for cause in Cause]
    incident = min(incidents, key=lambda each: causes.index(each.detail.get("source") or "forward"))
    if located is None or (incident.is_own and incident.rank not in located.ranks):
        located = _at_boundary(incident)
    else:
        incident = next((each for each in incidents if each.rank == located.rank), incident)
        if incident.captured == Captured.BOUNDARY and incident.detail.get("source") == Cause.INPUT:
            # Where a loop was not kept, a module inside it may get a bad input a timestep late.
            boundary = _at_boundary(incident)
            located = located if boundary.t in (None, located.t) else boundary
    ranks = tuple(sorted({*located.ranks, *(each.rank for each in incidents if each.is_own)}))
    located = _with_incident(located, incident)
    return replace(located, ranks=ranks, **incident.dataset_rows(located))


def _element(incident: StoredIncident) -> dict[str, Any] | None:
    """The first non-finite element of the model's inputs, or of its outputs' gradients."""
    gradients = (each for each in incident.detail.get("output_gradients", ()) if not each["finite"])
    if incident.detail.get("source") == Cause.LOSS:
        return next(gradients, None)
    return bad_input(incident.detail)


def _at_boundary(incident: StoredIncident) -> Nonfinite:
    """The place of an incident that no row of `stats` shows."""
    known = incident.detail.get("place") or {}
    sample, t = known.get("sample"), known.get("t")
    if not known:
        sample, t = incident.position(_element(incident))
    is_forward = incident.detail.get("source") in (Cause.INPUT, Cause.FORWARD, None)
    return Nonfinite(
        *(incident.timeline.model, incident.attempt, incident.step, incident.rank),
        site=known.get("site"),
        signal=known.get("signal"),
        sequence=known.get("sequence", 0),
        t=t,
        sample=sample,
        phase="forward" if is_forward else "backward",
        exact=True,
        ranks=(incident.rank,),
    )


def _with_incident(located: Nonfinite, incident: StoredIncident) -> Nonfinite:
    """Adds what the rank saw at the model's boundary to what the sites show."""
    detail, cause = incident.detail, incident.detail.get("source")
    returns_loss = [each["shape"] for each in detail.get("output_gradients", ())] == [[]]
    if located.phase == "forward" and cause not in (Cause.INPUT, None):
        cause = Cause.FORWARD.value
    elif cause == Cause.FORWARD and returns_loss:
        cause = Cause.LOSS.value
    elif cause == Cause.OTHER_RANK:
        cause = Cause.BACKWARD.value
    return replace(
        located,
        exact=True,  # every step before was tested
        source=cause,
        update=incident.update,
        micro=incident.micro,
        element=_element(incident),
        backward_ran=detail.get("backward_ran", True),
        reason=incident.reason,
        file=incident.file,
        is_traced="operation" in detail,
        operation=Operation(**detail["operation"]) if detail.get("operation") else None,
    )


def _locate(timeline: Timeline, attempt_step: int) -> Nonfinite | None:
    """Finds the first NaN within a stored step. None if all its values are finite."""
    signal_index = SignalIndex()
    source, parts = timeline.source, []
    for batch in source.scan("stats", timeline.at(attempt_step), _COLUMNS):
        codes = signal_index.encode(batch)
        names = list(signal_index.numbers)
        reverse = [source.structures.of(timeline.model, site).reverse for site, _ in names]
        rows = batch.to_pandas().assign(reverse=np.array(reverse)[codes])
        parts.append(_onsets(rows, codes, names))
    onsets = _earliest_first(pd.concat(parts, ignore_index=True))
    if onsets.empty:
        return None
    nan = _first_onset(onsets)
    sample = nan["forward_sample" if nan["forward"] else "worst_sample"]
    attempt, step = unpack_step(attempt_step)
    return Nonfinite(
        model=timeline.model,
        attempt=attempt,
        step=step,
        rank=int(nan["rank"]),
        site=nan["site"],
        signal=nan["signal"],
        sequence=int(nan["sequence"]),
        t=int(nan["t"]),
        sample=None if pd.isna(sample) else int(sample),
        phase="forward" if nan["forward"] else "backward",
        exact=_is_exact(timeline, attempt_step),
        ranks=tuple(sorted(onsets["rank"].unique().tolist())),
    )


def _onsets(rows: pd.DataFrame, codes: Any, names: list[tuple[str, str]]) -> pd.DataFrame:
    """The first bad row of each site on each rank, with its place in the order of computation."""
    sites = {site: order for order, site in enumerate(dict.fromkeys(site for site, _ in names))}
    state = np.array([group_of(signal) == Group.STATE for _, signal in names])[codes]
    is_real = np.array([reaches_weights(signal) for _, signal in names])[codes]
    forward = (rows["forward_nonfinite"] > 0).to_numpy()
    direction = np.where(forward, 1, -1)
    rows = rows.assign(
        forward=forward,
        state=state,
        site_order=np.array([sites[site] for site, _ in names])[codes] * direction,
        sequence_order=rows["sequence"] * direction,
        elapsed=np.where(forward != rows["reverse"], rows["t"], rows["length"] - 1 - rows["t"]),
    )
    bad = rows[forward | ((rows["nonfinite"] > 0) & is_real)]
    return _earliest_first(bad).drop_duplicates(["rank", "site"])


def _earliest_first(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values(_EARLIEST_FIRST, ascending=[False, False, True, True, True, True])


def _first_onset(onsets: pd.DataFrame) -> Any:
    """The first onset, unless a loop fed it from another site that went bad a timestep earlier."""
    first = onsets.iloc[0]
    alike = ["forward", "state", "rank", "reverse", "length"]
    fed = (onsets[alike] == first[alike]).all(axis=1) & (onsets["elapsed"] == first["elapsed"] - 1)
    # A site that is bad from its very start may just have been handed the other's final state.
    return onsets[fed].iloc[0] if fed.any() and first["elapsed"] > 1 else first


def _is_exact(timeline: Timeline, attempt_step: int) -> bool:
    """Whether this is the model's first step, or every rank stored the one before."""
    steps = timeline.source.read("steps", timeline.at(attempt_step), ["step", "update", "micro"])
    for row in steps.to_pylist():
        if row["step"] == 0 or (row["update"], row["micro"]) == (0, 0):  # as with `start_step`
            return True
    before = timeline.source.read("steps", timeline.at(attempt_step - 1), ["status"])
    ranks = timeline.world_sizes.get(unpack_step(attempt_step)[0], 1)
    return bool(before["status"].to_pylist().count(StepStatus.STORED) >= ranks)

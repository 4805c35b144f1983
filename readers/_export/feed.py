"""Gives a dashboard each complete update of a run that it does not have yet."""

import importlib
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import pandas as pd
from msgspec.structs import replace

from sidecar.readers._data.following import PATIENCE, snapshots
from sidecar.readers._data.select import Integers, Where, select
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import is_unbroken, up_to_step
from sidecar.readers._data.updates import Axis, first_position, natural_axis, read_updates
from sidecar.readers._diagnosis.analyse import analyse
from sidecar.readers._diagnosis.result import Finding
from sidecar.readers._export.dashboard import Dashboard, Track, Written
from sidecar.readers._export.folder import ExportFolder
from sidecar.readers._export.points import Points
from sidecar.store.snapshot import Snapshot
from sidecar.terms.errors import UsageError
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import StepStatus
from sidecar.terms.words import counted

_INTERVAL = 1.0
_UPDATES_AT_ONCE = 2000
_MOST_PASSES = 1000  # in one update. A live model with more is taken to have no optimizer.
_DIAGNOSIS_REST = 60.0  # a diagnosis reads the whole run, so a followed run gets few
_DIAGNOSIS_REST_FACTOR = 20

_LEAVING = (EventKind.RANK_CLOSED, EventKind.RANK_LOST)
_COMING = (EventKind.RANK_JOINED, EventKind.RANK_RETURNED)


def feed_dashboard(
    source: Source, folder: ExportFolder, where: Where, follow: bool, axis: Axis | None
) -> list[str]:
    """Sends what the folder's dashboard lacks, and returns lines that say what happened."""
    open_dashboard = importlib.import_module(f"{__package__}.{folder.tool}").DASHBOARD
    looks: Iterable[tuple[Snapshot, bool]] = [(source.snapshot, source.snapshot.state != "live")]
    if follow:
        looks = snapshots(source.snapshot, _INTERVAL, PATIENCE)
    latest = source
    with closing(folder), closing(open_dashboard(source, folder)) as dashboard:
        feed = _Feed(dashboard, where, axis)
        try:
            for snapshot, has_ended in looks:
                latest = source.later(snapshot)
                if has_ended or not follow:  # a live run may yet gain the name
                    latest.check_names("steps", where)
                feed.send(latest, has_ended)
        except KeyboardInterrupt:
            if not follow:
                raise
    return feed.describe(latest)


@dataclass
class _Progress:
    """How far this export has come with one attempt of one model."""

    axis: Axis
    first_x: int
    track: Track
    """Where its points go: to those of an earlier attempt, if it resumed that one."""
    next_step: int = 0
    """The steps before this one need not be read again."""
    next_x: int = 0
    """The same on the axis."""
    next_diagnosis: float = 0.0


class _Feed:
    """Sends a run to a dashboard, one snapshot after another."""

    def __init__(self, dashboard: Dashboard, where: Where, axis: Axis | None) -> None:
        self._dashboard, self._axis = dashboard, axis
        self._where = {name: chosen for name, chosen in where.items() if name != "step"}
        steps = where.get("step")
        self._steps = steps.values if isinstance(steps, Integers) else None
        if self._steps is not None and not is_unbroken(self._steps):
            raise UsageError("a dashboard takes one unbroken range of steps, such as 100:200")
        self._progress: dict[Track, _Progress] = {}
        self._written: dict[Track, Written] = {}
        self._sent: Counter[tuple[str, Axis]] = Counter()
        """The number of points, by the place that they went to and by their axis."""

    def send(self, source: Source, has_ended: bool) -> None:
        """Sends what is new in this snapshot."""
        tracks = _tracks(source)
        last_attempt = max((track.attempt for track in tracks), default=0)
        chosen = _tracks(source.narrowed(self._where)) if self._where else tracks
        ended = {each: has_ended or each.attempt < last_attempt for each in chosen}
        for attempt in chosen:
            if attempt not in self._progress:
                self._begin(source, attempt, ended[attempt])
        for attempt in self._progress:
            self._send_attempt(source, attempt, ended[attempt])

    def describe(self, source: Source) -> list[str]:
        """Lines that say what was sent, up to this snapshot."""
        state = source.snapshot.state
        # From this export, or from an earlier one.
        has_points = any(written.spans for written in self._written.values())
        if not has_points and state != "live":
            which = "no step" if self._steps is None else "none of the chosen steps"
            raise UsageError(f"{source.name} has {which}, so nothing was exported")
        lines = [f"Wrote {place} ({counted(n, axis)})" for (place, axis), n in self._sent.items()]
        if not lines:
            lines.append("Nothing new to export.")
        if state == "live":
            advice = "Export again, or --follow, for the rest."
            lines.append(f"{source.name} is still training. {advice}")
        elif state == "crashed":
            lines.append(f"{source.name} crashed, so its last update may be incomplete.")
        if has_points and (command := self._dashboard.next_step()):
            lines.append(f"Next: {command}")
        return lines

    def _begin(self, source: Source, attempt: Track, has_ended: bool) -> None:
        """Chooses an attempt's axis and track, unless a live run has yet to show which it needs."""
        where = select(attempt=attempt.attempt, model=attempt.model)
        axis = self._axis or self._dashboard.written(attempt).axis or natural_axis(source, where)
        may_yet_step = axis is None and not has_ended  # no optimizer has been seen so far
        if may_yet_step and len(read_updates(source, where, "step")) < _MOST_PASSES:
            return
        axis, track = axis or "step", attempt
        first_x = first_position(source, where, axis)
        for earlier, progress in self._progress.items():
            if earlier.model == attempt.model:
                resumes = first_x > self._progress[progress.track].first_x
                track = progress.track if resumes else attempt
        if track not in self._written:
            written = self._dashboard.written(track)
            if written.axis not in (None, axis):
                raise UsageError(
                    f"this run was already exported there by {written.axis}, and not by {axis}. "
                    "Choose a new folder with -o"
                )
            self._written[track] = replace(written, axis=axis)
        self._progress[attempt] = _Progress(axis, first_x, track, next_x=first_x)

    def _send_attempt(self, source: Source, attempt: Track, has_ended: bool) -> None:
        progress = self._progress[attempt]
        track, axis = progress.track, progress.axis
        steps = slice(progress.next_step, None)
        where = select(attempt=attempt.attempt, model=attempt.model, step=steps)
        updates = read_updates(source, where, axis)
        for later, resumed in self._progress.items():
            if resumed.track == track and later > attempt:  # it did these updates again
                updates = updates[updates.index < resumed.first_x]
        if not has_ended:
            settled = _last_settled_step(source, attempt, progress.next_step)
            updates = updates[updates["last_step"] < settled]
        if updates.empty:
            return
        pending = _pending(updates, self._steps, self._written[track])
        findings = None
        # Findings describe the latest state, so a fill of earlier steps brings none.
        is_latest = len(pending) and pending.index[-1] >= self._written[track].end
        is_final = has_ended or (self._steps and updates["last_step"].max() >= self._steps[-1])
        if is_latest and (is_final or time.monotonic() >= progress.next_diagnosis):
            last_step = int(pending["last_step"].iloc[-1])
            is_whole = has_ended and self._steps is None
            so_far = source if is_whole else up_to_step(source, last_step)
            findings = self._diagnose(so_far, attempt)
        for start in range(0, len(pending), _UPDATES_AT_ONCE):
            chunk = pending.iloc[start : start + _UPDATES_AT_ONCE]
            points = Points(attempt, chunk)
            points.add_measures(source)
            written = self._written[track].with_span(
                _start_of_span(updates, chunk, progress), int(chunk.index[-1]) + 1
            )
            if findings is not None:
                is_last = start + len(chunk) == len(pending)
                shown = points.add_findings(findings, written.findings, is_last)
                written = replace(written, findings=shown)
            with _ctrl_c_delayed():
                self._sent[self._dashboard.write(track, points.all, written), axis] += len(chunk)
                self._written[track] = written
        progress.next_step = int(updates["last_step"].iloc[-1]) + 1
        progress.next_x = int(updates.index[-1]) + 1

    def _diagnose(self, source: Source, track: Track) -> tuple[Finding, ...]:
        """The track's findings. Also sets the time of the next diagnosis."""
        started = time.monotonic()
        analysis = analyse(source, select(attempt=track.attempt, model=track.model))
        rest = max(_DIAGNOSIS_REST, _DIAGNOSIS_REST_FACTOR * (time.monotonic() - started))
        self._progress[track].next_diagnosis = time.monotonic() + rest
        return analysis.diagnosis.findings


@contextmanager
def _ctrl_c_delayed() -> Iterator[None]:
    """Delays Ctrl-C until the block ends, so that no points are sent without a record of it.

    A second Ctrl-C is not delayed.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or handler is None:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, handler))
    try:
        yield
    finally:
        was_pressed = signal.signal(signal.SIGINT, handler) is handler
    if was_pressed:
        signal.raise_signal(signal.SIGINT)


def _tracks(source: Source) -> list[Track]:
    """Every attempt of every model."""
    found: set[Track] = set()
    for batch in source.scan("steps", {}, ["attempt", "model"]):
        found.update(map(Track._make, batch.to_pandas().drop_duplicates().itertuples(index=False)))
    return sorted(found)


def _pending(updates: pd.DataFrame, steps: Sequence[int] | None, written: Written) -> pd.DataFrame:
    """The updates that have one of the chosen steps, and were not written before."""
    keep = np.ones(len(updates), bool)
    if steps is not None:
        keep &= (updates["last_step"] >= steps[0]) & (updates["first_step"] <= steps[-1])
    for start, stop in written.spans:
        keep &= (updates.index < start) | (updates.index >= stop)
    return updates[keep]


def _start_of_span(updates: pd.DataFrame, chunk: pd.DataFrame, progress: _Progress) -> int:
    """The place after the update before the chunk, so that gaps on the axis split no span."""
    before = updates.index[updates.index < chunk.index[0]]
    return int(before[-1]) + 1 if len(before) else progress.next_x


def _last_settled_step(source: Source, track: Track, first_step: int) -> int:
    """The last step that every rank has reported, from `first_step` on.

    Its update may have more passes to come. The updates before that one are complete, and only
    those are sent, since a dashboard cannot take a point back.
    """
    where = select(attempt=track.attempt, model=track.model, step=slice(first_step, None))
    # A rank's metrics come last, so they say how far it is. Older runs have none.
    last = _last_steps(source, "steps", where) | _last_steps(source, "metrics", where)
    gone = _ranks_gone(source, track.attempt)
    present = [step for rank, step in last.items() if rank not in gone]
    settled = min(present, default=max(last.values(), default=first_step))
    return min([settled, *_steps_that_wait(source, where)])


def _last_steps(source: Source, table: str, where: Where) -> dict[int, int]:
    """Each rank's last step in a table."""
    last: dict[int, int] = {}
    for batch in source.scan(table, where, ["rank", "step"]):
        for rank, step in batch.to_pandas().groupby("rank")["step"].max().items():
            last[rank] = max(int(step), last.get(rank, 0))
    return last


def _ranks_gone(source: Source, attempt: int) -> set[int]:
    """The ranks that have closed or were lost, and so are not waited for."""
    gone: set[int] = set()
    events = source.read("events", select(attempt=attempt), ["time", "rank", "kind"])
    for event in events.sort_by("time").to_pylist():
        if event["kind"] in _LEAVING:
            gone.add(event["rank"])
        elif event["kind"] in _COMING:
            gone.discard(event["rank"])
    return gone


def _steps_that_wait(source: Source, where: Where) -> list[int]:
    """The stored steps that lack a rank for which the sidecar still waits."""
    rows = source.read("steps", where, ["step", "world_size", "status"]).to_pandas()
    steps = rows.groupby("step").agg(ranks=("step", "size"), world_size=("world_size", "max"))
    partial = [int(step) for step in steps.index[steps["ranks"] < steps["world_size"]]]
    if not partial:
        return []
    sealed = source.distinct("aggregate", "step", where | select(step=slice(partial[0], None)))
    last_sealed = max(map(int, sealed), default=-1)
    stored = set(rows["step"][rows["status"] == StepStatus.STORED])
    return [step for step in partial if step > last_sealed and step in stored]

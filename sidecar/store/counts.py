"""Counts the steps that were stored and dropped, and the ranks that vanished."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from sidecar.store.parquet import read_file
from sidecar.store.snapshot import Snapshot
from sidecar.store.tables import TABLES
from sidecar.terms.events import EventKind
from sidecar.terms.incidents import IncidentKind
from sidecar.terms.reasons import StepStatus
from sidecar.terms.words import LISTED, counted, printable, shortlist, steps_text


@dataclass
class RunCounts:
    """The counts that commands print.

    A step counts once as stored if any rank stored it, and once for each reason to drop it.
    """

    path: Path
    stored: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    ranks: int = 0
    lost: list[int] = field(default_factory=list)
    is_stopped: bool = False
    attempts: int = 0
    rows: int = 0
    """Steps that are stored or dropped, counted once for each rank."""
    incidents: Counter[str] = field(default_factory=Counter)
    """By kind, the steps that were an incident on some rank."""
    first_incident: int | None = None

    def lines(self) -> list[str]:
        """The counts in words, such as "30 steps stored from 2 ranks in runs/a, 0 dropped"."""
        reasons = [f"{count} {printable(reason)}" for reason, count in self.dropped.most_common()]
        dropped = f"{self.dropped.total()} dropped"
        if reasons:
            dropped += f"{' on some rank' if self.ranks > 1 else ''} ({shortlist(reasons, LISTED)})"
        ranks = f" from {counted(self.ranks, 'rank')}" if self.ranks > 1 else ""
        lines = [f"{steps_text(self.stored)} stored{ranks} in {self.path}, {dropped}"]
        if self.incidents:
            kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(self.incidents.items()))
            incidents = counted(self.incidents.total(), "incident")
            lines.append(f"{incidents} ({kinds}), the first at step {self.first_incident}")
        if self.lost:
            noun = "rank" if len(self.lost) == 1 else "ranks"
            lines.append(f"{noun} {shortlist(self.lost, LISTED)} ended without closing")
        if self.is_stopped:
            lines.append("the job was stopped by SIGTERM")
        return lines


def read_columns(snapshot: Snapshot, table: str, columns: list[str]) -> Iterator[pa.Table]:
    """Some columns of a table, a file at a time, and then the tail."""
    empty = TABLES[table].schema.empty_table().select(columns)
    for path in snapshot.files[table]:
        yield pa.concat_tables([empty, *read_file(path, table, columns)])
    yield snapshot.tail[table].select(columns)


def count_run(snapshot: Snapshot, first_attempt: int = 0) -> RunCounts:
    """Counts the steps and ranks of the attempts from `first_attempt` on."""
    found, ranks, outcomes = RunCounts(snapshot.path), set(), []
    keys = ["attempt", "model", "step", "status", "reason"]
    for piece in read_columns(snapshot, "steps", [*keys, "rank"]):
        piece = piece.filter(piece["attempt"].to_numpy() >= first_attempt)
        found.rows += piece.num_rows
        ranks.update(piece["rank"].unique().to_pylist())
        outcomes.append(piece.group_by(keys).aggregate([]))
    steps = pa.concat_tables(outcomes).group_by(keys).aggregate([])
    for row in steps.group_by(["status", "reason"]).aggregate([([], "count_all")]).to_pylist():
        if row["status"] == StepStatus.STORED:
            found.stored = row["count_all"]
        else:
            found.dropped[row["reason"]] = row["count_all"]
    lost: Counter[tuple[int, int]] = Counter()
    for event in events(snapshot):
        if event["attempt"] is not None:
            found.attempts = max(found.attempts, event["attempt"] + 1)
            if event["attempt"] >= first_attempt:
                change = {EventKind.RANK_LOST: 1, EventKind.RANK_RETURNED: -1}.get(event["kind"], 0)
                lost[event["attempt"], event["rank"]] += change
                found.is_stopped |= event["kind"] == EventKind.RANK_STOPPED
    found.ranks, found.lost = len(ranks), sorted({rank for _, rank in +lost})
    _count_incidents(found, snapshot, first_attempt)
    return found


def _count_incidents(found: RunCounts, snapshot: Snapshot, first_attempt: int) -> None:
    kinds: dict[tuple[int, int, str], str] = {}
    for piece in read_columns(snapshot, "incidents", ["attempt", "step", "model", "kind"]):
        for row in piece.to_pylist():
            step = row["attempt"], row["step"], row["model"]
            if row["attempt"] >= first_attempt and kinds.get(step) != IncidentKind.NONFINITE:
                kinds[step] = row["kind"]
    found.incidents = Counter(kinds.values())
    if kinds:
        found.first_incident = min(kinds)[1]


def events(snapshot: Snapshot) -> Iterator[dict[str, Any]]:
    """Each row of `events`, without its time."""
    for piece in read_columns(snapshot, "events", ["attempt", "rank", "step", "kind", "detail"]):
        yield from piece.to_pylist()

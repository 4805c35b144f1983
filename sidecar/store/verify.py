"""Whether a run is whole: every file as it was written, and every step accounted for once."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from sidecar.protocol.folder import JOURNAL
from sidecar.store import saved
from sidecar.store.counts import events, read_columns
from sidecar.store.entries import File
from sidecar.store.parquet import checksum, file_name
from sidecar.store.snapshot import Snapshot
from sidecar.store.tables import TABLES
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import StepStatus

_STEP = ["attempt", "model", "step"]
_RANK_STEP = [*_STEP, "rank"]
_SERIES = ["attempt", "model", "rank"]
_LITTER = ("Thumbs.db", "desktop.ini", "@eaDir", "Icon\r")


def problems(snapshot: Snapshot, progress: Callable[[], None] = lambda: None) -> list[str]:
    """What is wrong, in words. `progress` is called twice for each file at most."""
    found = list(_journal_problems(snapshot))
    for path, file in _listed_files(snapshot):
        found += _file_problems(path, file)
        progress()
    # Accounts drawn from damaged files would only repeat the damage in other words.
    return [*(found or _account_problems(snapshot, progress)), *_strays(snapshot)]


def missing_files(snapshot: Snapshot) -> list[str]:
    """The files that are absent or not of their size, as in a copy that was cut short."""
    found: list[str] = []
    for path, file in _listed_files(snapshot):
        if not path.is_file() or path.stat().st_size != file.size:
            found += _file_problems(path, file)
    return found


def _journal_problems(snapshot: Snapshot) -> Iterator[str]:
    unreadable = snapshot.journal.damaged
    if snapshot.state == "finished":  # otherwise a torn end is a write that was never acknowledged
        unreadable += snapshot.journal.torn
    if unreadable:
        yield f"{snapshot.path / JOURNAL} is damaged: {unreadable} bytes cannot be read"


def _listed_files(snapshot: Snapshot) -> Iterator[tuple[Path, File | saved.SavedFile]]:
    """The tables' files and the incidents', with their paths."""
    for file in snapshot.checkpoint.files:
        yield snapshot.path / file.table / file.name, file
    for each in saved.listed(snapshot.journal.items):
        yield snapshot.path / each.name, each


def _file_problems(path: Path, file: File | saved.SavedFile) -> Iterator[str]:
    try:
        size, crc = checksum(path)
    except FileNotFoundError:
        yield f"{path} is missing" + (
            f", with its {file.rows} rows" if isinstance(file, File) else ""
        )
    except OSError as error:
        is_private = isinstance(error, PermissionError) and isinstance(file, saved.SavedFile)
        if not is_private:  # only the run's owner can read an incident's file
            yield f"{path} cannot be read: {error.strerror}"
    else:
        if size != file.size:
            yield f"{path} is damaged: it has {size} bytes, and was written with {file.size}"
        elif crc != file.crc:
            yield f"{path} is damaged: its checksum is wrong"


def _strays(snapshot: Snapshot) -> Iterator[str]:
    """Files in the table folders that the journal does not list."""
    last = file_name(snapshot.checkpoint.number)
    # Not TABLES: a run from before a table existed may have a user's folder of that name.
    for table in dict.fromkeys(file.table for file in snapshot.checkpoint.files):
        for path in sorted(set((snapshot.path / table).glob("*")) - set(snapshot.files[table])):
            if _is_litter(path.name):
                continue
            # A checkpoint that is under way, or was cut short, is ahead of the journal.
            if snapshot.state == "finished" or not (path.match("part-*") and path.name > last):
                yield f"{path} is not part of the run, and other readers would take it in"


def _is_litter(name: str) -> bool:
    """Whether a file is one that file managers, archivers or network filesystems leave about."""
    is_hidden = name.startswith(".") and not name.endswith(".parquet")
    return is_hidden or name.startswith("._") or name in _LITTER


def _account_problems(snapshot: Snapshot, progress: Callable[[], None]) -> Iterator[str]:
    """Rows that are doubled, and steps on which the tables and the ranks' own counts disagree."""
    steps = pa.concat_tables(read_columns(snapshot, "steps", [*_RANK_STEP, "status"]))
    stored = steps.join(pa.table({"status": [StepStatus.STORED]}), "status", join_type="left semi")

    steps_in = {}
    for name, table in TABLES.items():
        if not (table.key and (table.from_records or table.from_sealed_steps)):
            continue
        step_key = [column for column in _RANK_STEP if column in table.key]
        distinct = []
        for piece in read_columns(snapshot, name, list(table.key)):
            yield from _repeats(name, piece, list(table.key))
            distinct.append(piece.group_by(step_key).aggregate([]))
            progress()
        steps_in[name] = pa.concat_tables(distinct)
        yield from _repeats(name, steps_in[name], step_key)  # one step's rows never span two files
        if not table.from_entries:  # all its rows come from records
            what = f"has rows in {name}, but is not stored"
            yield from _unmatched(steps_in[name], stored, step_key, what)

    event_rows = list(events(snapshot))
    if snapshot.state != "live":
        yield from _unaggregated(steps_in["stats"], steps_in["aggregate"], event_rows)
    for event in event_rows:
        if event["kind"] in (EventKind.RECORDS_LOST, EventKind.JOURNAL_DAMAGED):
            yield f"acknowledged records were lost: {event['kind']} {event['detail']}"
    for rank, claimed, found in _miscounts(snapshot, "steps", "chosen", event_rows):
        yield f"rank {rank} chose {claimed} steps, but {found} are stored or dropped"
    yield from _doubled_metrics(snapshot)
    for name in ("metrics", "incidents"):
        for rank, claimed, found in _miscounts(snapshot, name, name, event_rows):
            yield f"rank {rank} had {claimed} rows of {name}, but {found} are stored or omitted"
    known = {file.name for file in saved.listed(snapshot.journal.items)}
    for piece in read_columns(snapshot, "incidents", ["file"]):
        for name in sorted(set(piece["file"].drop_null().to_pylist()) - known):
            yield f"an incident names the file {name}, which the journal does not list"


def _unaggregated(
    stats: pa.Table, aggregate: pa.Table, event_rows: list[dict[str, Any]]
) -> Iterator[str]:
    """Steps that came in time for their aggregate, and have none."""
    late = [
        {**event, "model": json.loads(event["detail"]).get("model")}
        for event in event_rows
        if event["kind"] == EventKind.LATE
    ]
    on_time = stats.join(
        pa.Table.from_pylist(late, stats.schema), _RANK_STEP, join_type="left anti"
    )
    yield from _unmatched(on_time, aggregate, _STEP, "is in stats but not in aggregate")


def _miscounts(
    snapshot: Snapshot, table: str, field: str, event_rows: list[dict[str, Any]]
) -> Iterator[tuple[int, int, int]]:
    """Yields (rank, its count in `field` of `rank_closed`, its rows) where the two differ."""
    found: Counter[int] = Counter()
    claimed: Counter[int] = Counter()
    unclosed: Counter[int] = Counter()
    for piece in read_columns(snapshot, table, ["rank"]):
        found.update({n["values"]: n["counts"] for n in piece["rank"].value_counts().to_pylist()})
    for event in event_rows:
        kind, rank, detail = event["kind"], event["rank"], json.loads(event["detail"])
        if kind == EventKind.ROWS_OMITTED and detail.get("table") == table:
            found[rank] += detail.get("count", 0)
        elif kind == EventKind.RANK_JOINED:
            unclosed[rank] += 1
        elif kind == EventKind.RANK_CLOSED:
            unclosed[rank] -= 1
            claimed[rank] += detail.get(field, 0)
    for rank, count in sorted(claimed.items()):
        if found[rank] < count or (found[rank] > count and not unclosed[rank]):
            yield rank, count, found[rank]


def _doubled_metrics(snapshot: Snapshot) -> Iterator[str]:
    """Steps that `metrics` has twice. To bound memory, only neighbouring files are compared."""
    before: dict[tuple[Any, ...], Any] = {}
    for piece in read_columns(snapshot, "metrics", _RANK_STEP):
        groups = piece.group_by(_SERIES).aggregate([("step", "list")])
        for key, listed in zip(
            groups.select(_SERIES).to_pylist(), groups["step_list"], strict=True
        ):
            series, steps = tuple(key.values()), listed.values.to_numpy()
            both = np.sort(np.append(before.get(series, steps[:0]), steps))
            before[series] = steps
            if len(doubled := both[1:][np.diff(both) == 0]):
                where = "attempt {attempt}, model {model}, step {step}, rank {rank}"
                yield f"metrics holds {where.format(**key, step=doubled[0])} more than once"


def _repeats(name: str, table: pa.Table, keys: list[str]) -> Iterator[str]:
    """A problem if any rows have the same keys."""
    extra = table.num_rows - table.group_by(keys).aggregate([]).num_rows
    if extra:
        yield f"{name} holds the same ({', '.join(keys)}) more than once, {extra} times"


def _unmatched(rows: pa.Table, others: pa.Table, keys: list[str], what: str) -> Iterator[str]:
    """A problem if any of `rows` has no match in `others`. It names the first."""
    missing = rows.select(keys).join(others.select(keys), keys, join_type="left anti")
    if missing.num_rows:
        first = ", ".join(f"{key} {missing[key][0].as_py()}" for key in keys)
        more = f" (and {missing.num_rows - 1} more)" if missing.num_rows > 1 else ""
        yield f"{first} {what}{more}"

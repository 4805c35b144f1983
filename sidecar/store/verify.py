"""Whether a run is whole: every file as it was written, and every step accounted for once."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from sidecar.protocol.folder import JOURNAL
from sidecar.store import saved
from sidecar.store.entries import File
from sidecar.store.parquet import checksum, file_name
from sidecar.store.snapshot import Snapshot
from sidecar.store.tables import TABLES
from sidecar.store.tally import events, pieces
from sidecar.store.verify_rows import miscounts, row_problems
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import StepStatus

_STEP = ["attempt", "model", "step"]
_RANK_STEP = [*_STEP, "rank"]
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
    steps = pa.concat_tables(pieces(snapshot, "steps", [*_RANK_STEP, "status"]))
    stored = steps.join(pa.table({"status": [StepStatus.STORED]}), "status", join_type="left semi")

    steps_in = {}
    for name, table in TABLES.items():
        if not (table.key and (table.from_records or table.from_sealed_steps)):
            continue
        step_key = [column for column in _RANK_STEP if column in table.key]
        distinct = []
        for piece in pieces(snapshot, name, list(table.key)):
            yield from _repeats(name, piece, list(table.key))
            distinct.append(piece.group_by(step_key).aggregate([]))
            progress()
        steps_in[name] = pa.concat_tables(distinct)
        yield from _repeats(name, steps_in[name], step_key)  # one step's rows never span two files
        if not table.from_entries:  # all its rows come from records
            what = f"has rows in {name}, but is not stored"
            yield from _unmatched(steps_in[name], stored, step_key, what)

    happened = list(events(snapshot))
    if snapshot.state != "live":
        yield from _unaggregated(steps_in["stats"], steps_in["aggregate"], happened)
    yield from _count_problems(steps, happened)
    yield from row_problems(snapshot, happened, saved.listed(snapshot.journal.items))


def _unaggregated(
    stats: pa.Table, aggregate: pa.Table, happened: list[dict[str, Any]]
) -> Iterator[str]:
    """Steps that came in time for their aggregate, and have none."""
    late = [
        {**event, "model": json.loads(event["detail"]).get("model")}
        for event in happened
        if event["kind"] == EventKind.LATE
    ]
    on_time = stats.join(
        pa.Table.from_pylist(late, stats.schema), _RANK_STEP, join_type="left anti"
    )
    yield from _unmatched(on_time, aggregate, _STEP, "is in stats but not in aggregate")


def _count_problems(steps: pa.Table, happened: list[dict[str, Any]]) -> Iterator[str]:
    """Reported losses, and ranks whose own count of chosen steps differs from their rows."""
    rows = steps.group_by("rank").aggregate([([], "count_all")]).to_pydict()
    counts = Counter(dict(zip(rows["rank"], rows["count_all"], strict=True)))
    for event in happened:
        if event["kind"] in (EventKind.RECORDS_LOST, EventKind.JOURNAL_DAMAGED):
            yield f"acknowledged records were lost: {event['kind']} {event['detail']}"
    for rank, count in miscounts(counts, happened, "chosen"):
        yield f"rank {rank} chose {count} steps, but {counts[rank]} are stored or dropped"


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

"""Whether a run is whole: every file as it was written, and every step accounted for once."""

import json
from collections import Counter
from collections.abc import Callable, Iterator

import pyarrow as pa

from sidecar.protocol.folder import JOURNAL
from sidecar.store.entries import File
from sidecar.store.parquet import checksum
from sidecar.store.schemas import SCHEMAS
from sidecar.store.snapshot import Snapshot
from sidecar.store.tally import events, pieces
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import StepStatus

_STEP = ["attempt", "model", "step"]
_RANK_STEP = [*_STEP, "rank"]
_PLACE = ["site", "signal", "sequence", "t"]


def problems(snapshot: Snapshot, progress: Callable[[], None] = lambda: None) -> list[str]:
    """What is wrong, in words. `progress` is called twice for each file at most."""
    found = list(_journal_problems(snapshot))
    for file in snapshot.checkpoint.files:
        found += _file_problems(snapshot, file)
        progress()
    # Accounts drawn from damaged files would only repeat the damage in other words.
    return [*(found or _account_problems(snapshot, progress)), *_strays(snapshot)]


def _journal_problems(snapshot: Snapshot) -> Iterator[str]:
    unreadable = snapshot.journal.damaged
    if snapshot.state == "finished":  # otherwise a torn end is a write that was never acknowledged
        unreadable += snapshot.journal.torn
    if unreadable:
        yield f"{snapshot.path / JOURNAL} is damaged: {unreadable} bytes cannot be read"


def _file_problems(snapshot: Snapshot, file: File) -> Iterator[str]:
    path = snapshot.path / file.table / file.name
    try:
        size, crc = checksum(path)
    except FileNotFoundError:
        yield f"{path} is missing, with its {file.rows} rows"
    except OSError as error:
        yield f"{path} cannot be read: {error.strerror}"
    else:
        if size != file.size:
            yield f"{path} is damaged: it has {size} bytes, and was written with {file.size}"
        elif crc != file.crc:
            yield f"{path} is damaged: its checksum is wrong"


def _strays(snapshot: Snapshot) -> Iterator[str]:
    last = f"part-{snapshot.checkpoint.number:06d}.parquet"
    for table in SCHEMAS:
        for path in sorted(set((snapshot.path / table).glob("*")) - set(snapshot.files[table])):
            # A checkpoint that is under way, or was cut short, is ahead of the journal.
            if snapshot.state == "finished" or not (path.match("part-*") and path.name > last):
                yield f"{path} is not part of the run, and other readers would take it in"


def _account_problems(snapshot: Snapshot, progress: Callable[[], None]) -> Iterator[str]:
    steps = pa.concat_tables(pieces(snapshot, "steps", [*_RANK_STEP, "status"]))
    yield from _repeats("steps", steps, _RANK_STEP)
    stored = steps.join(pa.table({"status": [StepStatus.STORED]}), "status", join_type="left semi")

    held = {}
    for table, keys in (("stats", _RANK_STEP), ("tensors", _RANK_STEP), ("aggregate", _STEP)):
        distinct = []
        for piece in pieces(snapshot, table, [*keys, *_PLACE]):
            yield from _repeats(table, piece, [*keys, *_PLACE])
            distinct.append(piece.group_by(keys).aggregate([]))
            progress()
        held[table] = pa.concat_tables(distinct)
        yield from _repeats(table, held[table], keys)  # one step's rows never span two files
        yield from _unmatched(held[table], stored, keys, f"has rows in {table}, but is not stored")

    happened = list(events(snapshot))
    if snapshot.state != "live":
        late = [
            {**event, "model": json.loads(event["detail"]).get("model")}
            for event in happened
            if event["kind"] == EventKind.LATE
        ]
        excused = pa.Table.from_pylist(late, held["stats"].schema)
        on_time = held["stats"].join(excused, _RANK_STEP, join_type="left anti")
        yield from _unmatched(on_time, held["aggregate"], _STEP, "is in stats but not in aggregate")

    rows = steps.group_by("rank").aggregate([([], "count_all")]).to_pydict()
    counts = Counter(dict(zip(rows["rank"], rows["count_all"], strict=True)))
    chosen: Counter[int] = Counter()
    unclosed: Counter[int] = Counter()
    for event in happened:
        unclosed[event["rank"]] += {EventKind.RANK_JOINED: 1, EventKind.RANK_CLOSED: -1}.get(
            event["kind"], 0
        )
        if event["kind"] == EventKind.RANK_CLOSED:
            chosen[event["rank"]] += json.loads(event["detail"]).get("chosen", 0)
        elif event["kind"] in (EventKind.RECORDS_LOST, EventKind.JOURNAL_DAMAGED):
            yield f"acknowledged records were lost: {event['kind']} {event['detail']}"
    for rank, count in sorted(chosen.items()):
        if counts[rank] < count or (counts[rank] > count and not unclosed[rank]):
            yield f"rank {rank} chose {count} steps, but {counts[rank]} are stored or dropped"


def _repeats(name: str, table: pa.Table, keys: list[str]) -> Iterator[str]:
    extra = table.num_rows - table.group_by(keys).aggregate([]).num_rows
    if extra:
        yield f"{name} holds the same ({', '.join(keys)}) more than once, {extra} times"


def _unmatched(rows: pa.Table, others: pa.Table, keys: list[str], what: str) -> Iterator[str]:
    missing = rows.select(keys).join(others.select(keys), keys, join_type="left anti")
    if missing.num_rows:
        first = ", ".join(f"{key} {missing[key][0].as_py()}" for key in keys)
        more = f" (and {missing.num_rows - 1} more)" if missing.num_rows > 1 else ""
        yield f"{first} {what}{more}"

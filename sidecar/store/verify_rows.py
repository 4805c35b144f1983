"""What `sidecar verify` checks of the tables whose rows need no record: metrics and incidents."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from sidecar.store.saved import SavedFile
from sidecar.store.snapshot import Snapshot
from sidecar.store.tally import pieces
from sidecar.terms.events import EventKind

_SERIES = ["attempt", "model", "rank"]


def row_problems(
    snapshot: Snapshot, happened: list[dict[str, Any]], saved: list[SavedFile]
) -> Iterator[str]:
    """Rows that are doubled, that their rank counted in vain, or whose file is unknown."""
    yield from _doubled_metrics(snapshot)
    for table in ("metrics", "incidents"):
        yield from _miscounted(snapshot, table, happened)
    known = {file.name for file in saved}
    for piece in pieces(snapshot, "incidents", ["file"]):
        for name in sorted(set(piece["file"].drop_null().to_pylist()) - known):
            yield f"an incident names the file {name}, which the journal does not list"


def _doubled_metrics(snapshot: Snapshot) -> Iterator[str]:
    """There is a row for every step of a long run, so only ranges of steps are kept in memory."""
    ranges: dict[tuple[Any, ...], list[tuple[int, int]]] = defaultdict(list)
    for piece in pieces(snapshot, "metrics", [*_SERIES, "step"]):
        groups = piece.group_by(_SERIES).aggregate([("step", "list")])
        for key, steps in zip(groups.select(_SERIES).to_pylist(), groups["step_list"], strict=True):
            ranges[tuple(key.values())] += _ranges(steps.values)
    for (attempt, model, rank), found in ranges.items():
        for (_, last), (first, _) in pairwise(sorted(found)):
            if first <= last:
                key_text = f"attempt {attempt}, model {model}, step {first}, rank {rank}"
                yield f"metrics holds {key_text} more than once"
                break


def _ranges(steps: pa.Array) -> Iterator[tuple[int, int]]:
    """The first and last step of each stretch of consecutive ones."""
    ordered = np.sort(steps.to_numpy())
    breaks = np.flatnonzero(np.diff(ordered) != 1)
    firsts, lasts = ordered[np.append(0, breaks + 1)], ordered[np.append(breaks, -1)]
    return zip(firsts.tolist(), lasts.tolist(), strict=True)


def _miscounted(snapshot: Snapshot, table: str, happened: list[dict[str, Any]]) -> Iterator[str]:
    """Ranks whose own count differs from the rows that are stored or reported as omitted."""
    counts: Counter[int] = Counter()
    for piece in pieces(snapshot, table, ["rank"]):
        for each in piece["rank"].value_counts().to_pylist():
            counts[each["values"]] += each["counts"]
    for event in happened:
        if event["kind"] == EventKind.ROWS_OMITTED:
            detail = json.loads(event["detail"])
            if detail.get("table") == table:
                counts[event["rank"]] += detail.get("count", 0)
    for rank, claimed in miscounts(counts, happened, table):
        yield f"rank {rank} had {claimed} rows of {table}, but {counts[rank]} are stored or omitted"


def miscounts(
    counts: Counter[int], happened: list[dict[str, Any]], what: str
) -> Iterator[tuple[int, int]]:
    """Each rank whose count of `what`, as it closed, does not fit `counts`; and that count."""
    claimed: Counter[int] = Counter()
    unclosed: Counter[int] = Counter()
    for event in happened:
        if event["kind"] == EventKind.RANK_JOINED:
            unclosed[event["rank"]] += 1
        elif event["kind"] == EventKind.RANK_CLOSED:
            unclosed[event["rank"]] -= 1
            claimed[event["rank"]] += json.loads(event["detail"]).get(what, 0)
    for rank, count in sorted(claimed.items()):
        if counts[rank] < count or (counts[rank] > count and not unclosed[rank]):
            yield rank, count

"""Reading the `events` table, whose `detail` column is JSON."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import pyarrow as pa

from sidecar.readers._data.select import Patterns, Where
from sidecar.readers._data.source import Source
from sidecar.terms.events import EventKind

_KEPT_PER_KIND = 20


@dataclass(frozen=True)
class StoredEvent:
    """A row of `events`, with its detail parsed."""

    time: datetime | None
    attempt: int | None
    rank: int | None
    step: int | None
    kind: str
    detail: dict[str, Any]


@dataclass(frozen=True)
class EventLog:
    """The number of events of each kind, and the first few in full."""

    counts: Counter[str] = field(default_factory=Counter)
    kept: list[StoredEvent] = field(default_factory=list)
    """The first few of each kind, so that a flood of one kind cannot hide another."""


def read_events(source: Source, where: Where) -> EventLog:
    """Reads the events of the chosen attempts and models."""
    log = EventLog()
    for batch in _scan(source, where):
        batch = batch.filter(pa.array(map(source.shows, batch["step"].to_pylist()), pa.bool_()))
        for row, kind in enumerate(batch["kind"].to_pylist()):
            if kind == EventKind.LEARNING:  # these hold measurements, and are not shown as events
                continue
            log.counts[kind] += 1
            if log.counts[kind] <= _KEPT_PER_KIND:
                (fields,) = batch.slice(row, 1).to_pylist()
                log.kept.append(_parsed(fields))
    return log


def events_of_kind(source: Source, where: Where, kind: str) -> list[StoredEvent]:
    """Every event of one kind that names one of the chosen models, in stored order."""
    batches = _scan(source, where | {"kind": Patterns("kind", (kind,), exact=True)})
    events = (_parsed(fields) for batch in batches for fields in batch.to_pylist())
    return [event for event in events if "model" in event.detail]


def _scan(source: Source, where: Where) -> Iterator[pa.RecordBatch]:
    columns = {name: chosen for name, chosen in where.items() if name in ("attempt", "kind")}
    return (about_models(batch, where) for batch in source.scan("events", columns))


def _parsed(fields: dict[str, Any]) -> StoredEvent:
    fields["detail"] = parse_detail(fields["detail"])
    return StoredEvent(**fields)


def about_models(events: Any, where: Where) -> Any:
    """Filters a table or batch of events: drops those that name a model which was not chosen."""
    chosen = where.get("model")
    if not isinstance(chosen, Patterns):
        return events
    named = [parse_detail(text).get("model") for text in events["detail"].to_pylist()]
    keep = [name is None or name in chosen.patterns for name in named]
    return events.filter(pa.array(keep, pa.bool_()))


def parse_detail(text: str | None) -> dict[str, Any]:
    """Parses an event's detail. Anything but a JSON object is put under the key `detail`."""
    try:
        detail = json.loads(text or "{}")
    except ValueError:
        detail = text
    return detail if isinstance(detail, dict) else {"detail": detail}

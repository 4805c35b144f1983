"""Reading the `events` table, whose `detail` column is JSON."""

import json
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import pyarrow as pa

from sidecar.readers._data.select import Patterns, Where
from sidecar.readers._data.source import Source

_KEPT_PER_KIND = 20


@dataclass(frozen=True)
class Event:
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
    kept: list[Event] = field(default_factory=list)
    """The first few of each kind, so that a flood of one kind cannot hide another."""


def read_events(source: Source, where: Where) -> EventLog:
    """Reads the events of the chosen attempts and models."""
    log = EventLog()
    attempts = {column: chosen for column, chosen in where.items() if column == "attempt"}
    for batch in source.scan("events", attempts):
        batch = about_models(batch, where)
        for row, kind in enumerate(batch["kind"].to_pylist()):
            log.counts[kind] += 1
            if log.counts[kind] <= _KEPT_PER_KIND:
                (fields,) = batch.slice(row, 1).to_pylist()
                log.kept.append(Event(**{**fields, "detail": _detail(fields["detail"])}))
    return log


def about_models(events: Any, where: Where) -> Any:
    """Filters a table or batch of events: drops those that name a model which was not chosen."""
    chosen = where.get("model")
    if not isinstance(chosen, Patterns):
        return events
    named = [_detail(text).get("model") for text in events["detail"].to_pylist()]
    keep = [name is None or name in chosen.patterns for name in named]
    return events.filter(pa.array(keep, pa.bool_()))


def _detail(text: str | None) -> dict[str, Any]:
    """Parses an event's detail. Anything but a JSON object is put under the key `detail`."""
    try:
        detail = json.loads(text or "{}")
    except ValueError:
        detail = text
    return detail if isinstance(detail, dict) else {"detail": detail}

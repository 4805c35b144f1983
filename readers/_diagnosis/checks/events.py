"""Warns of the events which mean that something was not recorded."""

from collections.abc import Iterator

from sidecar.readers._data.events import Event
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.wording import detail_text, ranks_text
from sidecar.terms.events import EventKind
from sidecar.terms.words import counted

_DETAILS = 3
_WARNINGS: dict[str, str] = {
    EventKind.NOT_CAPTURED: "A site could not be captured",
    EventKind.CAPTURE_ERROR: "Capturing failed",
    EventKind.NO_MATCH: "An option matched nothing",
    EventKind.RANK_LOST: "A rank vanished, and its last steps may be missing",
    EventKind.RECORDS_LOST: "Records were lost",
    EventKind.SIDECAR_STOPPED: "The sidecar was stopped before training ended",
    EventKind.DISK_FULL: "The disk was full",
    EventKind.WRITE_FAILED: "The sidecar could not write",
    EventKind.EVENTS_OMITTED: "There were too many events to keep",
    EventKind.ROWS_OMITTED: "A full ring left out rows",
    EventKind.JOURNAL_DAMAGED: "The journal was damaged",
    EventKind.REFUSED: "The sidecar refused a message",
    EventKind.RANKS_UNPAIRED: "`aggregate` may join the wrong ranks or steps",
    EventKind.LATE: "A record came too late for `aggregate`, and is only in `stats`",
}


def check(analysis: Analysis) -> Iterator[Finding]:
    log = analysis.events
    for kind, text in _WARNINGS.items():
        kept = [event for event in log.kept if event.kind == kind]
        if not kept:
            continue
        context = []
        if log.counts[kind] > 1:
            context.append(counted(log.counts[kind], "time"))
        if ranks := sorted({event.rank for event in kept if event.rank is not None}):
            context.append(ranks_text(ranks))
        if context:
            text += f" ({', '.join(context)})"
        # Every rank reports the same site or option, and once is enough.
        details = list(dict.fromkeys(detail_text(event.detail) for event in kept))
        if shown := [detail for detail in details[:_DETAILS] if detail]:
            text += f": {' | '.join(shown)}"
        model, site = (_shared(kept, key) for key in ("model", "site"))
        evidence = {"count": log.counts[kind], "ranks": ranks}
        yield Finding("warning", f"{text}.", str(kind), None, model, site, kept[0].step, evidence)


def _shared(events: list[Event], key: str) -> str | None:
    """The name under a key of the events' details, if all have the same."""
    first = events[0].detail.get(key)
    if isinstance(first, str) and all(event.detail.get(key) == first for event in events):
        return first
    return None

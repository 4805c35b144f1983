"""The run's events, as a figure and a table."""

from collections.abc import Iterator
from html import escape

from sidecar.readers._data.events import StoredEvent
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.wording import (
    detail_text,
)
from sidecar.readers._rendering.figures.registry import RUN_FIGURES
from sidecar.readers._rendering.report import markup

_HEADER = ["Time (UTC)", "Attempt", "Rank", "Step", "Kind", "Detail"]


def render(analysis: Analysis) -> Iterator[str]:
    events = sorted(analysis.events.kept, key=lambda event: str(event.time))[: markup.MAX_ROWS]
    if not events:
        return
    yield markup.heading("Events", len(events), analysis.events.counts.total(), "event")
    yield markup.figure(RUN_FIGURES["events"](analysis))
    yield markup.table(_HEADER, map(_row, events), wide=_HEADER.index("Detail"))


def _row(event: StoredEvent) -> list[str]:
    time = event.time and f"{event.time:%Y-%m-%d %H:%M:%S}"
    values = (time, event.attempt, event.rank, event.step, event.kind)
    return [*map(markup.cell, values), escape(detail_text(event.detail))]

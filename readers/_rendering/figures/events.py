"""The run's events in time, a row for each kind."""

import plotly.graph_objects as go

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._rendering.figures.layout import (
    literal,
    new_figure,
)


def draw(analysis: Analysis) -> go.Figure:
    log = analysis.events
    subtitle = "The first few of each kind" if log.counts.total() > len(log.kept) else ""
    figure = new_figure("Events", subtitle, "time (UTC)", "", "category")
    figure.add_scatter(
        x=[event.time for event in log.kept],
        y=[literal(event.kind) for event in log.kept],
        text=["" if event.rank is None else f"rank {event.rank}" for event in log.kept],
        mode="markers",
        marker={"size": 9},
        hoverinfo="x+y+text",
    )
    return figure.update_layout(height=140 + 24 * len(log.counts))

"""The figures of the report and of `Run.plot`.

To add one, write a module with its drawing function, and list it in `SITE_FIGURES` or
`RUN_FIGURES` under the name that `Run.plot` takes. The report draws every site figure that applies.
A run figure appears there only if a section draws it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import plotly.graph_objects as go

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._rendering.figures import (
    decay,
    dependence,
    events,
    heatmaps,
    losses,
    ranks,
    signals,
    units,
)


@dataclass(frozen=True)
class SiteFigure:
    """A kind of figure that shows one site."""

    draw: Callable[[Analysis, SiteAnalysis], go.Figure | None]
    """Returns None if the figure's data was not recorded."""
    needs: str | None = None
    """How to record that data. None if the figure needs only a verdict."""


SITE_FIGURES = {
    "heatmap": SiteFigure(heatmaps.draw_state, "Record with --signals state"),
    "horizon": SiteFigure(heatmaps.draw_horizon),
    "decay": SiteFigure(decay.draw),
    "dependence": SiteFigure(dependence.draw, "It needs a verdict, and health checks that test it"),
    "units": SiteFigure(units.draw, "Health checks measure them in built-in cells"),
    "gates": SiteFigure(signals.draw_gates, "Built-in cells give them with --signals state,gates"),
    "params": SiteFigure(signals.draw_params, "Record with --signals state,params"),
    "ranks": SiteFigure(ranks.draw, "Record with --signals state"),
}

RUN_FIGURES: dict[str, Callable[[Analysis], go.Figure]] = {
    "events": events.draw,
    "loss": losses.draw_loss,
    "grad_norm": losses.draw_norm,
}

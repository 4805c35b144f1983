"""The share of a site's gates that are saturated, and of its units that are dead, over training."""

import numpy as np
import plotly.graph_objects as go

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.sites import SiteTrace
from sidecar.readers._rendering.figures.layout import legend_below, new_figure, step_axis

MEASURES = ("saturated", "dead")
_MOST_CHECKS = 60


def draw(analysis: Analysis, trace: SiteTrace) -> go.Figure | None:
    health, model, site = analysis.health, trace.site.model, trace.site.site
    measures = [name for name in MEASURES if health.checks(model, site, name)]
    if not measures:
        return None
    every = health.moments(model, site)
    moments = np.unique(every[np.linspace(0, len(every) - 1, _MOST_CHECKS).round().astype(int)])
    subtitle = "A saturated gate or a dead unit lets no gradient through"
    figure = new_figure("Stuck units", subtitle, "training step", "share", "linear")
    steps = step_axis(figure, moments.tolist())
    for name in measures:
        read = health.read(model, moments, name, site)
        values = {check.moment: check.values[0] for _, _, check in read}
        shares = [values.get(moment) for moment in moments]
        figure.add_scatter(x=steps, y=shares, name=name, mode="lines+markers", marker={"size": 4})
    return legend_below(figure.update_yaxes(range=[-0.03, 1.03], tickformat=".0%"))

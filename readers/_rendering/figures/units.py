"""The share of a site's gates that are saturated, and of its units that are dead, over training."""

import plotly.graph_objects as go

from sidecar.readers._data.timeline import spread
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.health import read_measurements
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._rendering.figures.layout import legend_below, new_figure, step_axis

MEASURES = ("saturated", "dead")
_MOST_CHECKS = 60


def draw(analysis: Analysis, trace: SiteAnalysis) -> go.Figure | None:
    measures = [name for name in MEASURES if trace.health.recent(name)]
    if not measures:
        return None
    attempt_steps = spread(trace.health.checked, _MOST_CHECKS)
    subtitle = "A saturated gate or a dead unit lets no gradient through"
    figure = new_figure("Stuck units", subtitle, "training step", "share", "linear")
    steps = step_axis(figure, attempt_steps.tolist())
    for name in measures:
        read = read_measurements(analysis.source, trace.model, attempt_steps, [name], trace.name)
        values = {check.attempt_step: check.values[0] for check in read}
        shares = [values.get(attempt_step) for attempt_step in attempt_steps]
        figure.add_scatter(x=steps, y=shares, name=name, mode="lines+markers", marker={"size": 4})
    return legend_below(figure.update_yaxes(range=[-0.03, 1.03], tickformat=".0%"))

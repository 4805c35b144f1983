"""The share of the gradient that is left at each timestep back, at four steps of training."""

import numpy as np
import plotly.graph_objects as go

from sidecar.readers._data.timeline import unpack_step
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.decay import LEFT
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._rendering.figures.layout import (
    GREY,
    add_curve,
    drawable,
    literal,
    log_ticks,
    new_figure,
)

_SHADES = ["#b6d7ff", "#6cb0fb", "#217fe8", "#0a3069"]  # the latest step is the darkest


def draw(analysis: Analysis, trace: SiteAnalysis) -> go.Figure | None:
    fitted = [step for step in trace.history if step.fit.decay is not None]
    if not fitted:
        return None
    figure = new_figure(
        "How far back the gradient reaches",
        f"Norm of {literal(', '.join(fitted[-1].fit.signals))} per sample, against its origin",
        "timesteps back",
        "share left",
    )
    indices = np.unique(np.linspace(0, len(fitted) - 1, len(_SHADES)).round().astype(int))
    picked = [fitted[index] for index in indices]
    for step, shade in zip(picked, _SHADES[-len(picked) :], strict=True):
        label = analysis.naming.step(*unpack_step(step.attempt_step))
        add_curve(figure, step.back, label, color=shade)
    figure.add_scatter(
        x=[0, max(step.back.t[-1] for step in picked)],
        y=[LEFT, LEFT],
        name="1% left",
        mode="lines",
        line={"color": GREY, "dash": "dot", "width": 1},
        hoverinfo="skip",
    )
    shown = np.concatenate([drawable(step.back.values) for step in picked])
    if np.nanmin(shown) < 1e-12:  # or the 1% line is lost at the top
        figure.update_yaxes(range=[-12, np.log10(np.nanmax(shown)) + 0.5])
    return log_ticks(figure)

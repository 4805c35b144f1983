"""How far the gradient reaches, beside how far the remaining error depends on the inputs."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.curves import POINTS
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._rendering.figures.layout import (
    BLUE,
    ORANGE,
    RED,
    add_curve,
    drawable,
    legend_below,
    new_figure,
)
from sidecar.terms.health import Measured

_FLOOR = -12  # the lowest power of ten that is shown


def draw(analysis: Analysis, trace: SiteAnalysis) -> go.Figure | None:
    mean = _mean_by_lag(analysis, trace)
    if mean.empty or not len(trace.latest.back.values):
        return None
    figure = new_figure(
        "Reach and dependence",
        "The gradient should reach the inputs on which the error still depends",
        "timesteps back",
        "share of the gradient left",
    )
    add_curve(figure, trace.latest.back, "reach", color=BLUE)
    figure.add_scatter(
        x=mean.index,
        y=mean.to_numpy(),
        name="dependence on that input",
        yaxis="y2",
        mode="lines+markers",
        line={"color": ORANGE, "width": 1.5},
        marker={"size": 3},
    )
    logs = np.log10(drawable(trace.latest.back.values))
    low, high = max(min(np.nanmin(logs), -2), _FLOOR), np.nanmax(logs)
    reach_axis = {
        "range": [low - 0.2, high + 0.2],
        "dtick": int((high - low) / 7 + 1),
        "tickformat": ".0e",
        "color": BLUE,
    }
    dependence_axis = {
        "title": {"text": "dependence", "standoff": 8},
        "range": [-0.05, 1.05],
        "color": ORANGE,
        "overlaying": "y",
        "side": "right",
        "tickvals": [0, 0.25, 0.5, 0.75, 1],
        "showgrid": False,
        "zeroline": False,
        "automargin": True,
    }
    return legend_below(figure.update_layout(yaxis=reach_axis, yaxis2=dependence_axis))


def mark(figure: go.Figure, evidence: dict[str, Any]) -> None:
    """Rings the dependence that a finding names, which may be on a whole tail of the inputs."""
    lag, strength = evidence["lag"], evidence["dependence"]
    name = "on the input" if evidence["measure"] != Measured.TAIL else "on all inputs from"
    figure.add_scatter(
        x=[lag],
        y=[strength],
        name=f"{strength:.2f} {name} {lag:,} back",
        yaxis="y2",
        mode="markers",
        marker={"color": RED, "symbol": "circle-open-dot", "size": 14, "line": {"width": 2}},
        cliponaxis=False,
    )


def _mean_by_lag(analysis: Analysis, trace: SiteAnalysis) -> "pd.Series[float]":
    """Over the recent checks. A mean below 0 is chance, and is shown as 0."""
    checks = trace.health.recent(Measured.DEPENDENCE)
    if not checks:
        return pd.Series(dtype=float)
    each = pd.concat([pd.Series(check.values, check.lags) for check in checks])
    mean = each.replace(np.inf, np.nan).groupby(level=0).mean().dropna().clip(lower=0)
    if len(mean) > POINTS:  # keep the strongest lag of each bin
        mean = mean[mean.groupby(np.arange(len(mean)) * POINTS // len(mean)).idxmax()]
    return mean

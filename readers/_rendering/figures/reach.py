"""How far back the gradient reaches, alone and beside what the remaining error depends on."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from sidecar.readers._data.timeline import unpack_step
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.curves import POINTS, Curve
from sidecar.readers._diagnosis.measures.decay import GROWTH, LEFT
from sidecar.readers._diagnosis.measures.dependence import OUT_OF_REACH
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._rendering.figures.layout import (
    BLUE,
    ORANGE,
    RED,
    add_line,
    add_threshold,
    drawable,
    literal,
    log_ticks,
    new_figure,
)
from sidecar.terms.health import Measured

_SHADES = ["#b6d7ff", "#6cb0fb", "#217fe8", "#0a3069"]  # the latest step is the darkest
_FLOOR = -12  # the lowest power of ten that is shown, or the thresholds are lost at the top


def draw_decay(analysis: Analysis, site: SiteAnalysis) -> go.Figure | None:
    """A site's curve at four steps of training."""
    fitted = [step for step in site.history if step.fit.decay is not None]
    if not fitted:
        return None
    indices = np.unique(np.linspace(0, len(fitted) - 1, len(_SHADES)).round().astype(int))
    curves = [
        (analysis.naming.step(*unpack_step(fitted[index].attempt_step)), fitted[index].back, shade)
        for index, shade in zip(indices, _SHADES[-len(indices) :], strict=True)
    ]
    signals = literal(", ".join(fitted[-1].fit.signals))
    return draw_curves(curves, f"Norm of {signals} per sample, against that at lag 0")


def draw_curves(curves: list[tuple[str, Curve, str]], subtitle: str) -> go.Figure:
    """The share of the gradient that is left at each lag. Each curve has a name and a colour."""
    title = "How far back the gradient reaches"
    figure = new_figure(title, subtitle, "timesteps back", "share left")
    for name, curve, colour in curves:
        add_line(figure, curve.t, drawable(curve.values), name, colour)
    logs = np.log10(np.concatenate([line.y for line in figure.data]))
    add_threshold(figure, LEFT, "1% left")
    if np.nanmax(logs) > 1:
        add_threshold(figure, GROWTH, "exploding: 100 times", RED)
    if np.nanmin(logs) < _FLOOR:
        figure.update_yaxes(range=[_FLOOR, np.nanmax(logs) + 0.5])
    return log_ticks(figure)


def draw_dependence(analysis: Analysis, site: SiteAnalysis) -> go.Figure | None:
    """The reach and the error's dependence on the input, against the lag."""
    mean, curve = _mean_by_lag(site), site.latest.back
    if mean.empty or not len(curve.values):
        return None
    subtitle = "The gradient should reach the inputs that the error depends on"
    figure = new_figure(
        "Reach and dependence", subtitle, "timesteps back", "share of gradient left"
    )
    add_line(figure, curve.t, drawable(curve.values), "reach", BLUE)
    add_line(figure, mean.index, mean.to_numpy(), "dependence on that input", ORANGE, width=1.5)
    figure.data[-1].yaxis = "y2"
    add_threshold(figure, OUT_OF_REACH, "out of reach", BLUE)
    logs = np.log10(drawable(np.append(curve.values, OUT_OF_REACH)))
    low, high = max(np.nanmin(logs), _FLOOR), np.nanmax(logs)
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
    return figure.update_layout(yaxis=reach_axis, yaxis2=dependence_axis)


def mark_dependence(figure: go.Figure, evidence: dict[str, Any]) -> None:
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


def _mean_by_lag(site: SiteAnalysis) -> "pd.Series[float]":
    """Over the recent checks. A mean below 0 is chance, and is shown as 0."""
    checks = site.health.recent(Measured.DEPENDENCE)
    if not checks:
        return pd.Series(dtype=float)
    each = pd.concat([pd.Series(check.values, check.lags) for check in checks])
    mean = each.replace(np.inf, np.nan).groupby(level=0).mean().dropna().clip(lower=0)
    if len(mean) > POINTS:  # keep the strongest lag of each bin
        mean = mean[mean.groupby(np.arange(len(mean)) * POINTS // len(mean)).idxmax()]
    return mean

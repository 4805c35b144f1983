"""Figures that overlay the runs. A run has the same colour in each."""

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

from sidecar.readers._diagnosis.comparison import Compared, MatchedSite
from sidecar.readers._diagnosis.measures.decay import LEFT
from sidecar.readers._rendering.comparison.wording import letter
from sidecar.readers._rendering.figures.layout import (
    GREY,
    add_curve,
    drawable,
    literal,
    log_ticks,
    new_figure,
)

_NAME_LENGTH = 24
_LEAST_SHARE = 1e-12


def draw_loss(compared: Compared, model: str) -> go.Figure:
    """Each run's loss of one model."""
    losses = {index: loss for index, loss in enumerate(compared.losses[model]) if loss}
    values = np.concatenate([loss.values for loss in losses.values()])
    finite = values[np.isfinite(values)]
    wide = len(finite) > 0 and finite.min() > 0 and finite.max() > 30 * finite.min()
    figure = new_figure(
        f"Loss {literal(compared.label(model, None))}",
        "What backward was called on. A line stops where it is not finite.",
        " or ".join(dict.fromkeys(loss.axis for loss in losses.values())),
        "loss",
        "log" if wide else "linear",
    )
    for index, loss in losses.items():
        shown = np.where(np.isfinite(loss.values), loss.values, np.nan)
        _add_line(figure, compared, index, loss.x, shown)
    return log_ticks(figure) if wide else figure


def draw_decay(compared: Compared, site: MatchedSite) -> go.Figure | None:
    """The share of the gradient left at each timestep back, at each run's latest step."""
    curves = {
        index: trace.latest.back
        for index, trace in enumerate(site.by_run)
        if trace and len(trace.latest.back.values)
    }
    if not curves:
        return None
    figure = new_figure(
        "How far back the gradient reaches",
        "Against its norm at the origin, at the step in the table",
        "timesteps back",
        "share left",
    )
    for index, curve in curves.items():
        add_curve(figure, curve, _name(compared, index), color=_colour(index))
    figure.add_scatter(
        x=[0, max(curve.t[-1] for curve in curves.values())],
        y=[LEFT, LEFT],
        name="1% left",
        mode="lines",
        line={"color": GREY, "dash": "dot", "width": 1},
        hoverinfo="skip",
    )
    shown = np.concatenate([drawable(curve.values) for curve in curves.values()])
    if np.nanmin(shown) < _LEAST_SHARE:  # or the 1% line is lost at the top
        figure.update_yaxes(range=[np.log10(_LEAST_SHARE), np.log10(np.nanmax(shown)) + 0.5])
    return log_ticks(figure)


def draw_horizon(compared: Compared, site: MatchedSite) -> go.Figure | None:
    """The horizon over training, in the attempt that the table describes."""
    figure = new_figure(
        "Horizon over training",
        "Timesteps back until 1% of the gradient is left, or the sequence ends",
        "training step",
        "timesteps",
        "linear",
    )
    for index, trace in enumerate(site.by_run):
        if trace is None:
            continue
        steps, horizons = [], []
        for point in trace.result.history:
            if point.attempt == trace.result.attempt and point.horizon is not None:
                steps.append(point.step)
                horizons.append(point.horizon)
        if steps:
            _add_line(figure, compared, index, np.array(steps), np.array(horizons))
    return figure.update_yaxes(rangemode="tozero") if figure.data else None


def _add_line(
    figure: go.Figure, compared: Compared, index: int, x: np.ndarray, y: np.ndarray
) -> None:
    mode = "lines" if np.isfinite(y).sum() > 8 else "lines+markers"
    line = {"color": _colour(index)}
    figure.add_scatter(x=x, y=y, name=_name(compared, index), mode=mode, line=line, showlegend=True)


def _colour(index: int) -> str:
    return str(qualitative.D3[index % len(qualitative.D3)])


def _name(compared: Compared, index: int) -> str:
    """A run's letter and the end of its name, for a legend."""
    name = compared.analyses[index].source.name.rpartition("/")[2]
    return f"{letter(index)} {literal(name[-_NAME_LENGTH:])}"

"""The loss and the gradient's norm through training, with the incidents marked."""

from bisect import bisect_right
from itertools import compress

import numpy as np
import plotly.graph_objects as go

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.losses import LossCurve
from sidecar.readers._rendering.figures.layout import (
    BLUE,
    GREY,
    ORANGE,
    RED,
    add_line,
    add_threshold,
    literal,
    log_ticks,
    new_figure,
)
from sidecar.terms.spikes import MEDIAN_STEPS, SPIKE_FACTOR

_MARKS = {"nonfinite": ("not finite", RED, "x"), "spike": ("spike", ORANGE, "triangle-down")}
_PALE_BLUE = "#b6d7ff"


def draw_loss(analysis: Analysis, model: str) -> go.Figure | None:
    """Plots a model's raw and smoothed loss, and the loss of the best constant prediction."""
    curve = analysis.losses[model]
    subtitle = f"Summed over the {curve.passes:.3g} passes of an update" * (curve.passes != 1)
    figure = _draw(analysis, model, "loss", "Loss", subtitle or "What backward was called on")
    if figure is None:
        return None
    figure.update_traces(line_color=_PALE_BLUE, selector=0)
    add_line(figure, curve.kept["x"], curve.smoothed, "smoothed", BLUE)
    return finish(figure, curve.baseline)


def draw_norm(analysis: Analysis, model: str) -> go.Figure | None:
    """Plots a model's gradient norm and, if it had a spike, the threshold for spikes."""
    subtitle = "What clip_grad_norm_ would return, at its greatest"
    figure = _draw(analysis, model, "grad_norm", "Gradient norm", subtitle)
    if figure is not None and any(spike.model == model for spike in analysis.diagnosis.spikes):
        kept = analysis.losses[model].kept
        usual = kept["grad_norm"].rolling(MEDIAN_STEPS, min_periods=1).median().shift()
        add_line(figure, kept["x"], SPIKE_FACTOR * usual, "10 times the median", GREY, dash="dot")
    return figure and finish(figure, None)


def finish(figure: go.Figure, baseline: float | None) -> go.Figure:
    """Adds the baseline, and switches to a log scale if the values span a wide range."""
    if baseline is not None:
        add_threshold(figure, baseline, "a constant prediction")
    values = np.concatenate([np.asarray(line.y, float) for line in figure.data])
    values = values[np.isfinite(values)]
    if len(values) and values.max() > 30 * values.min() > 0:
        log_ticks(figure).update_yaxes(type="log", tickformat=".3~g")
    return figure.update_layout(height=300)


def _draw(
    analysis: Analysis, model: str, column: str, title: str, subtitle: str
) -> go.Figure | None:
    """Plots a column across restarts, with repeated steps in grey. None if no value is finite."""
    curve = analysis.losses[model]
    if curve.points[column].isna().all():
        return None
    if len(analysis.losses) > 1:
        title += f" of {literal(model)}"
    axis = "training step" if curve.axis == "step" else "update"
    figure, kept = new_figure(title, subtitle, axis, "", "linear"), curve.kept
    add_line(figure, kept["x"], kept[column], column, BLUE, width=1.5)
    for attempt, lost in curve.points.drop(kept.index).groupby("attempt"):
        add_line(figure, lost["x"], lost[column], f"attempt {attempt}, done again", GREY, width=1)
    for x in kept.groupby("attempt")["x"].min()[1:][:50]:
        figure.add_vline(x, line={"color": GREY, "width": 1, "dash": "dash"})
    _mark_incidents(figure, curve, column)
    return figure


def _mark_incidents(figure: go.Figure, curve: LossCurve, column: str) -> None:
    """Marks each NaN and spike on the curve. A missing value is marked at the curve's maximum."""
    points = curve.points
    places = list(zip(points["attempt"], points["x"], strict=True))
    heights = points[column].fillna(points[column].max()).to_numpy()
    for kind, (name, colour, symbol) in _MARKS.items():
        found = {(attempt, x) for attempt, x, each in curve.incidents if each == kind}
        if kind == "nonfinite":  # whether or not those incidents were stored
            found |= set(compress(places, points["nonfinite"]))
        if marks := sorted(found):
            figure.add_scatter(
                x=[x for _, x in marks],
                y=heights[[max(bisect_right(places, mark) - 1, 0) for mark in marks]],
                name=name,
                mode="markers",
                marker={"color": colour, "symbol": symbol, "size": 9},
                hovertemplate=f"{name} at %{{x}}<extra></extra>",
            )

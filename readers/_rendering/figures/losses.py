"""The loss and the gradient's norm at every step, with the incidents marked."""

import numpy as np
import plotly.graph_objects as go

from sidecar.readers._data.select import select
from sidecar.readers._data.series import Floats
from sidecar.readers._data.timeline import unpack_step
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.losses import Losses, read_losses
from sidecar.readers._rendering.figures.layout import (
    BLUE,
    ORANGE,
    RED,
    legend_below,
    literal,
    log_ticks,
    new_figure,
)
from sidecar.terms.errors import UsageError

_MOST_MODELS = 4
_MARKS = {"nonfinite": ("not finite", RED, "x"), "spike": ("spike", ORANGE, "triangle-down")}


def losses_by_model(analysis: Analysis) -> dict[str, Losses]:
    """The curves of the first few models that have any."""
    source, where = analysis.source, analysis.where
    models = source.distinct("metrics", "model", where)[:_MOST_MODELS]
    found = {model: read_losses(source, where | select(model=model)) for model in models}
    return {model: losses for model, losses in found.items() if losses is not None}


def draw_loss(analysis: Analysis) -> go.Figure:
    """The loss of the first model."""
    return _first(analysis, "loss")


def draw_norm(analysis: Analysis) -> go.Figure:
    """The gradient norm of the first model."""
    return _first(analysis, "grad_norm")


def _first(analysis: Analysis, column: str) -> go.Figure:
    for model in analysis.once(losses_by_model):
        if (figure := draw(analysis, model, column)) is not None:
            return figure
    raise UsageError(f"this run has no {column} in its metrics. Record without --incidents off")


def draw(analysis: Analysis, model: str, column: str) -> go.Figure | None:
    """A model's "loss" or "grad_norm", or None if it has no finite value."""
    models = analysis.once(losses_by_model)
    losses = models[model]
    values: Floats = getattr(losses, column)
    finite = values[np.isfinite(values)]
    if not len(finite):
        return None
    title, pooled = ("Loss", "mean") if column == "loss" else ("Gradient norm", "greatest")
    subtitle = "At every step"
    if losses.stride > 1:
        subtitle = f"The {pooled} of each {losses.stride} steps"
    if len(models) > 1:
        title += f" of {literal(model)}"
    is_wide = finite.min() > 0 and finite.max() > 30 * finite.min()
    figure = new_figure(title, subtitle, "training step", "", "log" if is_wide else "linear")
    attempts, steps = np.array(
        [unpack_step(attempt_step) for attempt_step in losses.attempt_steps]
    ).T
    for attempt in np.unique(attempts):
        figure.add_scatter(
            x=steps[attempts == attempt],
            y=values[attempts == attempt],
            name=f"attempt {attempt}",
            mode="lines" if len(finite) > 8 else "lines+markers",
            line={"width": 1.5, "color": None if attempts.any() else BLUE},
            showlegend=bool(attempts.any()),
        )
    _mark_incidents(figure, losses, values)
    if is_wide:
        log_ticks(figure).update_yaxes(tickformat=".3~g")
    return legend_below(figure).update_layout(height=300)


def _mark_incidents(figure: go.Figure, losses: Losses, values: Floats) -> None:
    """Puts a mark on the curve at each incident, or at its top where it has no value."""
    for kind, (name, colour, symbol) in _MARKS.items():
        attempt_steps = [
            attempt_step for attempt_step, each in losses.incidents.items() if each == kind
        ]
        if kind == "nonfinite":
            attempt_steps = sorted(
                {*attempt_steps, *losses.attempt_steps[losses.is_spoilt].tolist()}
            )
        if attempt_steps:
            points = (np.searchsorted(losses.attempt_steps, attempt_steps, "right") - 1).clip(0)
            figure.add_scatter(
                x=[unpack_step(attempt_step)[1] for attempt_step in attempt_steps],
                y=np.nan_to_num(values[points], nan=np.nanmax(values)),
                name=name,
                mode="markers",
                marker={"color": colour, "symbol": symbol, "size": 9},
                hovertemplate=f"{name} at step %{{x}}<extra></extra>",
            )

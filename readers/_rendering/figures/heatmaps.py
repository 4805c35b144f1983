"""The figures that show a whole curve for each step of training, as a column of colours."""

from typing import Any

import numpy as np
import plotly.graph_objects as go

from sidecar.readers._data.series import Floats
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.curves import Curve
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._rendering.figures.layout import RED, drawable, new_figure, step_axis


def draw_state(analysis: Analysis, site: SiteAnalysis) -> go.Figure | None:
    """The norm of the state's gradient, by timestep and training step."""
    curves = {step.attempt_step: step.state for step in site.steps if step.state}
    if not curves:
        return None
    norms, stride = _grid(list(curves.values()))
    subtitle = "Norm of the whole state's gradient"
    if stride > 1:
        subtitle += f", the greatest of each {stride} timesteps"
    if np.isinf(norms).any():
        subtitle += "; red is not finite"
    title = "Gradient at each timestep"
    figure = new_figure(title, subtitle, "training step", "timestep", "linear")
    with_nan = [step for step, curve in curves.items() if np.isinf(curve.values).any()]
    shown, steps = step_axis(figure, analysis, site.model, list(curves), needed=with_nan)
    norms = norms[:, shown]
    axes = {"x": steps, "y": np.arange(len(norms)) * stride}
    paint(figure, axes, norms, decades=10, hover="step %{x}, timestep %{y}<br>log10 of the norm")
    if np.isinf(norms).any():
        figure.add_heatmap(
            **axes,
            z=np.where(np.isinf(norms), 1, np.nan).astype(np.float32),
            colorscale=[[0, RED], [1, RED]],
            showscale=False,
            hovertemplate="step %{x}, timestep %{y}<br>not finite<extra></extra>",
            hoverongaps=False,
        )
    return figure


def draw_horizon(analysis: Analysis, site: SiteAnalysis) -> go.Figure | None:
    """The share of the gradient left, by timesteps back and training step."""
    fits = [step.fit for step in site.history]
    if all(fit.decay is None for fit in fits):
        return None
    shares, stride = _grid([step.back for step in site.history])
    subtitle = "Share of the gradient left"
    if any(fit.reached for fit in fits):
        subtitle += "; the line is the horizon, at 1%"
    else:
        subtitle += ", which stays over 1% for the whole sequence"
    title = "Horizon over training"
    figure = new_figure(title, subtitle, "training step", "timesteps back", "linear")
    shown, steps = step_axis(
        figure, analysis, site.model, [step.attempt_step for step in site.history]
    )
    shares, fits = shares[:, shown], [fits[index] for index in shown]
    axes = {"x": steps, "y": np.arange(len(shares)) * stride}
    paint(
        figure,
        axes,
        shares,
        decades=8,
        hover="step %{x}, %{y} timesteps back<br>log10 of the share",
    )
    return figure.add_scatter(
        x=steps,
        y=[fit.horizon if fit.reached else None for fit in fits],
        customdata=[fit.decay for fit in fits],
        mode="lines+markers",
        line={"color": "white", "width": 2},
        marker={"size": 4},
        showlegend=False,
        hovertemplate="step %{x}<br>horizon %{y}, decay %{customdata:.3f}<extra></extra>",
    )


def _grid(curves: list[Curve]) -> tuple[Floats, int]:
    """The curves as the columns of one array, and the timesteps in each of its rows."""
    stride = max(curve.stride for curve in curves)
    columns = [curve.coarsened(stride).values for curve in curves]
    grid = np.full((max(map(len, columns)), len(columns)), np.nan)
    for index, column in enumerate(columns):
        grid[: len(column), index] = column
    return grid, stride


def paint(figure: go.Figure, axes: dict[str, Any], grid: Floats, decades: int, hover: str) -> None:
    """Adds a heatmap of the grid's log10, with zeros in the lowest colour."""
    logs = np.log10(drawable(grid))
    low, high = _colour_range(logs, decades)
    logs[grid == 0] = np.nanmin(logs, initial=low) - 1
    figure.add_heatmap(
        **axes,
        z=logs.astype(np.float32),
        zmin=low,
        zmax=high,
        colorscale="Viridis",
        colorbar={"thickness": 12, "outlinewidth": 0, **_ticks(low, high)},
        hovertemplate=f"{hover}: %{{z:.2f}}<extra></extra>",
        hoverongaps=False,
    )
    figure.update_xaxes(showgrid=False).update_yaxes(showgrid=False)


def _colour_range(logs: Floats, decades: int) -> tuple[float, float]:
    """All of the values, but no further than `decades` below a usual step's peak, or below 1."""
    peaks = np.fmax.reduce(logs, axis=0)
    if np.isnan(peaks).all():
        return -1, 0
    low = max(np.nanmin(logs), min(np.nanmedian(peaks), 0) - decades)
    high = np.nanmax(peaks)
    return float(min(low, high - 1)), float(high)  # a decade at least: noise must not look big


def _ticks(low: float, high: float) -> dict[str, object]:
    """Labels for a colour bar that spans these powers of ten."""
    if high - low < 2.5:
        powers = range(int(low) - 1, int(high) + 1)
        ticks = [(digit, power) for power in powers for digit in (1, 2, 5)]
    else:
        ticks = [(1, power) for power in range(int(high), int(low) - 1, -int((high - low) / 7 + 1))]
    return {
        "tickvals": [power + np.log10(digit) for digit, power in ticks],
        "ticktext": [f"{digit}e{power:+}" for digit, power in ticks],
    }

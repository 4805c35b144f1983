"""The figures of a site's gradient through training, and of its forward values by unit."""

from typing import Any

import numpy as np
import plotly.graph_objects as go

from sidecar.readers._data import tensors
from sidecar.readers._data.select import select
from sidecar.readers._data.series import Floats
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.curves import Curve, padded
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._rendering.figures.layout import (
    RED,
    add_line,
    add_threshold,
    drawable,
    literal,
    log_ticks,
    new_figure,
    step_axis,
)
from sidecar.terms.signals import VALUE

_MOST_TIMESTEPS, _MOST_UNITS = 256, 128
_RETAINING_GATES = {"value.gate.f": "forget", "value.gate.z": "update"}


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
    hover = "step %{x}, timestep %{y}<br>log10 of the norm"
    _paint(figure, axes, norms, decades=10, hover=hover)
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
    hover = "step %{x}, %{y} timesteps back<br>log10 of the share"
    _paint(figure, axes, shares, decades=8, hover=hover)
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
    return padded(columns, max(map(len, columns))).T, stride


def _paint(figure: go.Figure, axes: dict[str, Any], grid: Floats, decades: int, hover: str) -> None:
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


class _StoredTensors:
    """A site's tensors at the step that the diagnosis describes: its first rank and sequence."""

    def __init__(self, analysis: Analysis, site: SiteAnalysis) -> None:
        self._source, self._site, result = analysis.source, site, site.result
        where = select(step=result.step, model=site.model, attempt=result.attempt)
        where |= select(site=site.name, exact=True)
        keys = self._source.read("tensors", where, ["rank", "sequence", "signal"]).to_pandas()
        self._place = min(zip(keys["rank"], keys["sequence"], strict=True), default=(0, 0))
        here = (keys["rank"] == self._place[0]) & (keys["sequence"] == self._place[1])
        self.signals: list[str] = list(keys["signal"][here].unique())
        self.step = analysis.naming.step(result.attempt, result.step)

    def read(self, signal: str) -> Floats:
        """`[timesteps, samples, units]`, with NaN where a sample is absent."""
        site, (rank, sequence) = self._site, map(int, self._place)
        result = site.result
        query = tensors.TensorQuery(
            site.name, signal, result.step, rank, sequence, site.model, result.attempt
        )
        values = tensors.tensor(self._source, query).astype(np.float64)
        values[~tensors.mask(self._source, query)] = np.nan
        return values.reshape(*values.shape[:2], -1)


def draw_values(
    analysis: Analysis, site: SiteAnalysis, signal: str | None = None
) -> go.Figure | None:
    """One sample's state or gate as units against timesteps, beside its gradient."""
    stored = _StoredTensors(analysis, site)
    signal = signal or next((each for each in stored.signals if each.startswith(VALUE)), None)
    if signal is None or signal not in stored.signals:
        return None
    values, name = stored.read(signal)[:, 0], signal.removeprefix(VALUE)
    limits = zip(values.shape, (_MOST_TIMESTEPS, _MOST_UNITS), strict=True)
    t, units = (np.arange(0, size, max(1, -(-size // most))) for size, most in limits)
    has_gradient = name in stored.signals
    subtitle = f"The first sample at {stored.step}"
    if has_gradient:
        subtitle += "; on the right, the size of its gradient"
    if (len(t), len(units)) != values.shape:
        subtitle += f"; {len(t)} timesteps and {len(units)} units, evenly spaced"
    figure = new_figure(f"Value of {literal(name)}", subtitle, "timestep", "unit", "linear")
    shown = values[np.ix_(t, units)].T
    is_signed = bool((shown < 0).any())
    figure.add_heatmap(
        x=t,
        y=units,
        z=np.where(np.isfinite(shown), shown, np.nan).astype(np.float32),
        colorscale="RdBu_r" if is_signed else "Blues",
        zmid=0 if is_signed else None,
        colorbar={"thickness": 12, "outlinewidth": 0, "x": 0.43 if has_gradient else 1.02},
        hovertemplate="timestep %{x}, unit %{y}: %{z:.3g}<extra></extra>",
        hoverongaps=False,
    )
    if has_gradient:
        sizes = np.abs(stored.read(name)[:, 0])[np.ix_(t, units)].T
        hover = "timestep %{x}, unit %{y}<br>log10 of the gradient's size"
        _paint(figure, {"x": t, "y": units, "xaxis": "x2"}, sizes, decades=10, hover=hover)
        right = {**figure.layout.xaxis.to_plotly_json(), "domain": [0.56, 1], "anchor": "y"}
        figure.update_layout(xaxis_domain=[0, 0.43], xaxis2=right)
    return figure


def draw_time_constants(analysis: Analysis, site: SiteAnalysis) -> go.Figure | None:
    """For each unit, the timesteps in which its forget gate alone shrinks a memory to 1/e."""
    stored = _StoredTensors(analysis, site)
    signal = next(filter(_RETAINING_GATES.__contains__, stored.signals), None)
    if signal is None:
        return None
    gate = stored.read(signal)
    known = np.isfinite(gate)
    logs = np.log(np.where(known, gate, 1).clip(1e-30, 1 - 1e-7))  # float32 rounds a gate to 1
    with np.errstate(invalid="ignore", divide="ignore"):
        constants = np.sort(known.sum((0, 1)) / -(logs * known).sum((0, 1)))[::-1]
    subtitle = f"-1 / mean log of the {_RETAINING_GATES[signal]} gate, at {stored.step}"
    figure = new_figure("Time constants", subtitle, "unit, the slowest first", "timesteps")
    add_line(figure, np.arange(len(constants)), drawable(constants), "time constant")
    add_threshold(figure, len(gate), "the sequence's length")
    return log_ticks(figure)

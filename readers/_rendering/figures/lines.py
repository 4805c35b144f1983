"""The figures with a line for each curve, gate, parameter or rank, and that of the events."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from sidecar.readers._data.select import select
from sidecar.readers._data.series import read_series
from sidecar.readers._data.timeline import spread, unpack_step
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.checks.health import DEAD, SATURATED
from sidecar.readers._diagnosis.measures.curves import POINTS, Curve, norm_by_timestep
from sidecar.readers._diagnosis.measures.decay import GROWTH, LEFT
from sidecar.readers._diagnosis.measures.dependence import OUT_OF_REACH
from sidecar.readers._diagnosis.measures.health import read_measurements
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._rendering.figures.layout import (
    BLUE,
    MAX_LINES,
    ORANGE,
    RED,
    add_line,
    add_threshold,
    drawable,
    literal,
    log_ticks,
    new_figure,
    step_axis,
)
from sidecar.terms.health import Measured
from sidecar.terms.signals import Group

STUCK = {"saturated": SATURATED, "dead": DEAD}
"""The measures of stuck units, and the share at which each is a finding."""
_MOST_CHECKS = 100

_SHADES = ["#b6d7ff", "#6cb0fb", "#217fe8", "#0a3069"]  # the latest step is the darkest
_FLOOR = -12  # the lowest power of ten that is shown, or the thresholds are lost at the top


def draw_gates(analysis: Analysis, site: SiteAnalysis) -> go.Figure | None:
    subtitle = "Gradient before each activation"
    return _draw_signals(analysis, site, Group.GATES, "Gates", subtitle, _world_size(site))


def draw_params(analysis: Analysis, site: SiteAnalysis) -> go.Figure | None:
    # The job's own share would need the tensors, since the ranks' shares partly cancel.
    ranks = _world_size(site)
    subtitle = "What each timestep adds to the gradient" + ", RMS over ranks," * (ranks > 1)
    return _draw_signals(analysis, site, Group.PARAMS, "Parameter shares", subtitle, ranks**0.5)


def _world_size(site: SiteAnalysis) -> int:
    return site.timeline.world_sizes.get(site.result.attempt, 1)


def _draw_signals(
    analysis: Analysis, site: SiteAnalysis, group: Group, title: str, subtitle: str, divisor: float
) -> go.Figure | None:
    """The norm by timestep of each signal in a group, pooled over ranks and then divided."""
    where = select(model=site.model, signal=group) | select(site=site.name, exact=True)
    step = np.array([site.latest.attempt_step])
    curves = {
        name: Curve.of(norm_by_timestep(rows) / divisor)
        for _, _, signals in read_series(analysis.source, where, step, rows_per_step=1)
        for name, rows in signals.items()
    }
    if not curves:
        return None
    subtitle += f" at {analysis.naming.step(site.result.attempt, site.result.step)}"
    largest = sorted(curves, key=lambda name: -np.nanmax(curves[name].values))[:MAX_LINES]
    if len(curves) > MAX_LINES:
        subtitle += f"; the largest {MAX_LINES} of {len(curves)}"
    figure = new_figure(title, subtitle, "timestep", "norm")
    for name, curve in curves.items():
        if name in largest:
            # The two biases of a cell often have one gradient, and one line would hide the other.
            dash = "dot" if name.endswith("bias_hh") else "solid"
            label = literal(name.removeprefix("param."))
            add_line(figure, curve.t, drawable(curve.values), label, dash=dash)
    return log_ticks(figure)


def draw_ranks(analysis: Analysis, site: SiteAnalysis) -> go.Figure | None:
    """Each rank's peak gradient at a site, through training."""
    if (peaks := site.stats.peaks(site.name)) is None:
        return None
    subtitle = "Each rank's greatest norm at any timestep"
    ranks = [int(rank) for rank in np.flatnonzero((peaks.by_rank > 0).any(axis=1))]
    if len(ranks) > MAX_LINES:
        subtitle += f"; the highest and lowest of {len(ranks)} ranks"
        order = sorted(ranks, key=lambda rank: np.nanmean(np.log(drawable(peaks.by_rank[rank]))))
        ranks = sorted(order[: MAX_LINES // 2] + order[-MAX_LINES // 2 :])
    figure = new_figure("Ranks", subtitle, "training step", "norm")
    shown, steps = step_axis(figure, analysis, site.model, site.stats.rank_steps().tolist())
    for rank in ranks:
        add_line(figure, steps, drawable(peaks.by_rank[rank, shown]), f"rank {rank}")
    return log_ticks(figure)


def draw_units(analysis: Analysis, site: SiteAnalysis) -> go.Figure | None:
    """The share of a site's gates that are saturated, or units that are dead, through training."""
    measures = [name for name in STUCK if site.health.recent(name)]
    if not measures:
        return None
    subtitle = "A saturated gate or a dead unit lets no gradient through"
    figure = new_figure("Stuck units", subtitle, "training step", "share", "linear")
    checks = spread(site.health.checked, _MOST_CHECKS)
    shown, steps = step_axis(figure, analysis, site.model, checks.tolist())
    for name in measures:
        read = read_measurements(site.timeline, checks, [name], site.name)
        values = {check.attempt_step: check.values[0] for check in read}
        add_line(figure, steps, [values.get(check, np.nan) for check in checks[shown]], name)
        add_threshold(figure, STUCK[name], f"{name}: a warning from {STUCK[name]:.0%}")
    return figure.update_yaxes(range=[-0.03, 1.03], tickformat=".0%")


def draw_events(analysis: Analysis) -> go.Figure:
    """The run's events in time, a row for each kind."""
    log = analysis.events
    subtitle = "The first few of each kind" if log.counts.total() > len(log.kept) else ""
    figure = new_figure("Events", subtitle, "time (UTC)", "", "category")
    figure.add_scatter(
        x=[event.time for event in log.kept],
        y=[literal(event.kind) for event in log.kept],
        text=["" if event.rank is None else f"rank {event.rank}" for event in log.kept],
        mode="markers",
        marker={"size": 9},
        hoverinfo="x+y+text",
    )
    return figure.update_layout(height=140 + 24 * len(log.counts))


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

"""The figures with a line for each gate, parameter or rank, and that of the events."""

import numpy as np
import plotly.graph_objects as go

from sidecar.readers._data.select import select
from sidecar.readers._data.series import read_series
from sidecar.readers._data.timeline import spread
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.checks.health import DEAD, SATURATED
from sidecar.readers._diagnosis.measures.curves import Curve, norm_by_timestep
from sidecar.readers._diagnosis.measures.health import read_measurements
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._rendering.figures.layout import (
    MAX_LINES,
    add_line,
    add_threshold,
    drawable,
    literal,
    log_ticks,
    new_figure,
    step_axis,
)
from sidecar.terms.signals import Group

STUCK = {"saturated": SATURATED, "dead": DEAD}
"""The measures of stuck units, and the share at which each is a finding."""
_MOST_CHECKS = 100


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

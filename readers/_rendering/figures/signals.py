"""A line for each gate, or each parameter, by timestep at a site's latest sound step."""

import numpy as np
import plotly.graph_objects as go

from sidecar.readers._data.select import select
from sidecar.readers._data.series import read_series
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.curves import Curve, norm_by_timestep
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._rendering.figures.layout import (
    MAX_LINES,
    add_curve,
    literal,
    log_ticks,
    new_figure,
)
from sidecar.terms.signals import Group


def draw_gates(analysis: Analysis, trace: SiteAnalysis) -> go.Figure | None:
    curves = _read_curves(analysis, trace, Group.GATES, _world_size(trace))
    when = analysis.naming.step(trace.result.attempt, trace.result.step)
    return _draw(curves, "Gates", f"Gradient before each activation at {when}")


def draw_params(analysis: Analysis, trace: SiteAnalysis) -> go.Figure | None:
    # The job's own share would need the tensors, since the ranks' shares partly cancel.
    curves = _read_curves(analysis, trace, Group.PARAMS, np.sqrt(_world_size(trace)))
    when = analysis.naming.step(trace.result.attempt, trace.result.step)
    subtitle = f"What each timestep adds to the gradient at {when}"
    if _world_size(trace) > 1:
        subtitle += ", RMS over ranks"
    return _draw(curves, "Parameter shares", subtitle)


def _world_size(trace: SiteAnalysis) -> int:
    return trace.stats.timeline.world_sizes.get(trace.result.attempt, 1)


def _read_curves(
    analysis: Analysis, trace: SiteAnalysis, group: Group, divisor: float
) -> dict[str, Curve]:
    """The norm by timestep of each signal in a group, pooled over ranks and then divided."""
    where = select(model=trace.model, signal=group) | select(site=trace.name, exact=True)
    attempt_steps = np.array([trace.latest.attempt_step])
    return {
        name: Curve.of(norm_by_timestep(rows) / divisor)
        for _, _, signals in read_series(analysis.source, where, attempt_steps, rows_per_step=1)
        for name, rows in signals.items()
    }


def _draw(curves: dict[str, Curve], title: str, subtitle: str) -> go.Figure | None:
    if not curves:
        return None
    largest = sorted(curves, key=lambda name: -np.nanmax(curves[name].values))[:MAX_LINES]
    if len(curves) > MAX_LINES:
        subtitle += f"; the largest {MAX_LINES} of {len(curves)}"
    figure = new_figure(title, subtitle, "timestep", "norm")
    for name, curve in curves.items():
        if name in largest:
            # The two biases of a cell often have one gradient, and one line would hide the other.
            dash = "dot" if name.endswith("bias_hh") else "solid"
            add_curve(figure, curve, literal(name.removeprefix("param.")), dash=dash)
    return log_ticks(figure).update_layout(showlegend=True)

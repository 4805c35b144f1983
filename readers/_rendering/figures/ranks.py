"""Each rank's peak gradient at a site, through training."""

import numpy as np
import plotly.graph_objects as go

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._rendering.figures.layout import (
    MAX_LINES,
    drawable,
    log_ticks,
    new_figure,
    step_axis,
)


def draw(analysis: Analysis, trace: SiteAnalysis) -> go.Figure | None:
    if (peaks := trace.stats.peaks(trace.name)) is None:
        return None
    subtitle = "Each rank's greatest norm at any timestep"
    ranks = [int(rank) for rank in np.flatnonzero((peaks.by_rank > 0).any(axis=1))]
    if len(ranks) > MAX_LINES:
        subtitle += f"; the highest and lowest of {len(ranks)} ranks"
        order = sorted(ranks, key=lambda rank: np.nanmean(np.log(drawable(peaks.by_rank[rank]))))
        ranks = sorted(order[: MAX_LINES // 2] + order[-MAX_LINES // 2 :])
    figure = new_figure("Ranks", subtitle, "training step", "norm")
    steps = step_axis(figure, trace.stats.rank_steps().tolist())
    for rank in ranks:
        values = drawable(peaks.by_rank[rank])
        figure.add_scatter(
            x=steps, y=values, name=f"rank {rank}", mode="lines+markers", marker={"size": 3}
        )
    return log_ticks(figure).update_layout(showlegend=True)

"""The figures of the report and of `Run.plot`. Each is None where its data was not recorded."""

import numpy as np
import plotly.graph_objects as go

from sidecar.readers._analysis import Analysis, SiteTrace
from sidecar.readers._decay import LEFT
from sidecar.readers._heatmap import heatmap, horizon
from sidecar.readers._layout import GREY, drawable, literal, log_ticks, new_figure, step_axis
from sidecar.readers._select import select
from sidecar.readers._series import read_series
from sidecar.readers._text import Naming, listing
from sidecar.readers._timeline import attempt_and_step
from sidecar.readers._trace import Curve, norm_by_timestep
from sidecar.terms.errors import UsageError

SITE_KINDS = ("heatmap", "horizon", "decay", "gates", "params", "ranks")
_LINES = 8
_NEEDS = {
    "heatmap": "Record with --signals state",
    "gates": "Built-in cells give them with --signals state,gates",
    "params": "Record with --signals state,params",
    "ranks": "Record with --signals state",
}


def plot(analysis: Analysis, kind: str, site: str | None) -> go.Figure:
    if kind == "events":
        return events(analysis)
    if kind not in SITE_KINDS:
        raise UsageError(f"there is no figure {kind!r}. Choose from {listing(SITE_KINDS)}, events")
    if not analysis.traces:
        raise UsageError("this run has no stored step, so there is nothing to plot")
    named = [found for found in analysis.traces if site in (None, found.site.site)]
    if not named:
        known = listing(dict.fromkeys(found.site.site for found in analysis.traces))
        raise UsageError(f"this run has no site {site!r}. It has {known}")
    if site is not None and len(named) > 1:
        models = listing(found.site.model for found in named)
        raise UsageError(f"{models} each have a site {site!r}. Choose one with model=")
    chosen = named[0].site
    figure = site_figure(analysis, named[0], kind)
    if figure is None:
        why = _NEEDS.get(kind) or f"It has no verdict: {chosen.reason}"
        raise UsageError(f"there is no {kind} figure for {chosen.site!r}. {why}")
    label = literal(Naming(analysis.diagnosis).site(chosen.model, chosen.site))
    return figure.update_layout(title_text=f"{label}: {figure.layout.title.text.lower()}")


def site_figure(analysis: Analysis, found: SiteTrace, kind: str) -> go.Figure | None:
    if kind in ("gates", "params"):
        return _signals(analysis, found, kind)
    if kind == "decay":
        return _decay(analysis, found)
    return {"heatmap": heatmap, "horizon": horizon, "ranks": _ranks}[kind](found)


def _decay(analysis: Analysis, found: SiteTrace) -> go.Figure | None:
    fitted = [sample for sample in found.samples if sample.fit.decay is not None]
    if not fitted:
        return None
    figure = new_figure(
        "How far back the gradient reaches",
        f"Norm of {literal(', '.join(fitted[-1].fit.signals))} per sample, against its origin",
        "timesteps back",
        "share left",
    )
    picked = np.unique(np.linspace(0, len(fitted) - 1, 4).round().astype(int))
    shades = ["#b6d7ff", "#6cb0fb", "#217fe8", "#0a3069"][-len(picked) :]
    name = Naming(analysis.diagnosis)
    for index, shade in zip(picked, shades, strict=True):
        sample = fitted[index]
        label = name.step(*attempt_and_step(sample.moment))
        _line(figure, sample.back, label, color=shade)
    longest = max(fitted[index].back.t[-1] for index in picked)
    _line_at(figure, [0, longest], LEFT, "1% left")
    shown = np.concatenate([drawable(fitted[index].back.values) for index in picked])
    if np.nanmin(shown) < 1e-12:  # or the 1% line is lost at the top
        figure.update_yaxes(range=[-12, np.log10(np.nanmax(shown)) + 0.5])
    return log_ticks(figure)


def _signals(analysis: Analysis, found: SiteTrace, group: str) -> go.Figure | None:
    site, timeline = found.site, found.sweep.timeline
    where = select(model=site.model, signal=group) | select(site=site.site, exact=True)
    read = list(read_series(analysis.source, where, np.array([found.latest.moment]), 1))
    if not read:
        return None
    world_size = timeline.world_sizes.get(site.attempt, 1)
    when = Naming(analysis.diagnosis).step(site.attempt, site.step)
    if group == "gates":
        title, subtitle, scale = "Gates", f"Gradient before each activation at {when}", world_size
    else:
        # The job's own share would need the tensors, since the ranks' shares partly cancel.
        title, scale = "Parameter shares", np.sqrt(world_size)
        subtitle = f"What each timestep adds to the gradient at {when}"
        subtitle += ", RMS over ranks" if world_size > 1 else ""
    curves = {name: Curve.of(norm_by_timestep(rows) / scale) for name, rows in read[0][2].items()}
    largest = sorted(curves, key=lambda name: -np.nanmax(curves[name].values))[:_LINES]
    if len(curves) > _LINES:
        subtitle += f"; the largest {_LINES} of {len(curves)}"
    figure = new_figure(title, subtitle, "timestep", "norm")
    for name, curve in curves.items():
        if name in largest:
            # The two biases of a cell often have one gradient, and one line would hide the other.
            dash = "dot" if name.endswith("bias_hh") else "solid"
            _line(figure, curve, literal(name.removeprefix("param.")), dash=dash)
    return log_ticks(figure).update_layout(showlegend=True)


def _ranks(found: SiteTrace) -> go.Figure | None:
    if (peaks := found.sweep.peaks(found.site.site)) is None:
        return None
    subtitle = "Each rank's greatest norm at any timestep"
    ranks = [int(rank) for rank in np.flatnonzero((peaks.by_rank > 0).any(axis=1))]
    if len(ranks) > _LINES:
        subtitle += f"; the highest and lowest of {len(ranks)} ranks"
        order = sorted(ranks, key=lambda rank: np.nanmean(np.log(drawable(peaks.by_rank[rank]))))
        ranks = sorted(order[: _LINES // 2] + order[-_LINES // 2 :])
    figure = new_figure("Ranks", subtitle, "training step", "norm")
    steps = step_axis(figure, found.sweep.rank_moments().tolist())
    for rank in ranks:
        values = drawable(peaks.by_rank[rank])
        figure.add_scatter(
            x=steps, y=values, name=f"rank {rank}", mode="lines+markers", marker={"size": 3}
        )
    return log_ticks(figure).update_layout(showlegend=True)


def events(analysis: Analysis) -> go.Figure:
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


def _line(figure: go.Figure, curve: Curve, name: str, **line: str) -> None:
    values = drawable(curve.values)
    mode = "lines" if np.isfinite(values).sum() > 8 else "lines+markers"
    figure.add_scatter(x=curve.t, y=values, name=name, mode=mode, line=line)


def _line_at(figure: go.Figure, x: list[float], y: float, name: str) -> None:
    line = {"color": GREY, "dash": "dot", "width": 1}
    figure.add_scatter(x=x, y=[y, y], name=name, mode="lines", line=line, hoverinfo="skip")

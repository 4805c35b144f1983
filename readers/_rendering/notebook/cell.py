"""The loss, findings, sites and curves of a run, as one cell's output."""

from collections.abc import Iterator

import numpy as np

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.decay import LEFT
from sidecar.readers._diagnosis.wording import MAX_LISTED
from sidecar.readers._rendering import content, markup
from sidecar.readers._rendering.notebook.chart import Line, chart

_COLOURS = {"fault": "#d1242f", "warning": "#bf8700", "note": "#8c959f"}
_MAX_ROWS = 50


def render(analysis: Analysis) -> str:
    """HTML that suits a light or a dark theme. The classes keep MathJax away from a name's $."""
    title = markup.text(f"{analysis.source.name}: {content.headline(analysis)[0]}", 400)
    parts = [f"<p><b>{title}</b> ({content.overview(analysis)})</p>"]
    parts += [f"<p>{markup.text(line)}</p>" for line, _ in content.loss_lines(analysis)]
    parts += _loss_charts(analysis)
    for finding in analysis.diagnosis.findings:
        colour = _COLOURS[finding.level]
        style = f"margin:4px 0;padding:1px 10px;border-left:4px solid {colour}"
        parts.append(f'<div style="{style};background:{colour}18">{markup.finding(finding)}</div>')
    if sites := analysis.sites:
        parts.append(markup.table(content.site_table(analysis, sites[:_MAX_ROWS])))
        parts += [f"<div>{''.join(_site_charts(analysis))}</div>", markup.quiet(content.LEGEND)]
    if len(sites) > MAX_LISTED:
        listed = f"{min(len(sites), _MAX_ROWS)} are listed and {MAX_LISTED} drawn"
        parts.append(markup.quiet(f"Of {len(sites):,} sites, {listed}. plot(site=...) draws any."))
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _loss_charts(analysis: Analysis) -> Iterator[str]:
    for model, curve in analysis.losses.items():
        x = curve.kept["x"].to_numpy(np.float64)
        lines = {model: (x, curve.smoothed)}
        if curve.baseline is not None:
            lines["a constant prediction"] = x[[0, -1]], np.full(2, curve.baseline)
        if len(x) > 1:
            yield chart("Loss, smoothed", curve.axis, lines, log=False)


def _site_charts(analysis: Analysis) -> Iterator[str]:
    back: dict[str, Line] = {}
    state: dict[str, Line] = {}
    for site in content.worst_first(analysis)[:MAX_LISTED]:
        back[analysis.label(site)] = site.latest.back.t, site.latest.back.values
        if site.steps and (curve := site.steps[-1].state) is not None:
            state[analysis.label(site)] = curve.t, curve.values
    if longest := max(lags.max(initial=0) for lags, _ in back.values()):
        back["1% left"] = np.array([0, longest]), np.full(2, LEFT)
    yield chart("Share of the gradient that is left", "timesteps back", back, log=True)
    yield chart("Norm of the state's gradient, at the last step", "timestep", state, log=True)

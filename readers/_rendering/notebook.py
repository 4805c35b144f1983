"""A run as a notebook's output: plain HTML and SVG, which need no script and no extension.

The charts are drawn here, because a plotly figure would add 5 MB of script to every output.
"""

import math
from collections.abc import Iterator, Mapping
from html import escape
from itertools import cycle

import numpy as np

from sidecar.readers._data.series import Floats
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.decay import LEFT
from sidecar.readers._diagnosis.wording import MAX_LISTED, plain
from sidecar.readers._rendering import content, markup

_LEVEL_COLOURS = {"fault": "#d1242f", "warning": "#bf8700", "note": "#8c959f"}
_MAX_ROWS = 50

_Line = tuple[Floats, Floats]

_COLOURS = ("#217fe8", "#e16f24", "#2da44e", "#a371f7", "#db61a2", "#1b9aa3", "#bf8700", "#8c959f")
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 400, 52, 384, 30, 190
_LEGEND_TOP, _LEGEND_ROW = 242, 16
_MOST_DECADES = 12


def render(analysis: Analysis) -> str:
    """HTML that suits a light or a dark theme. The classes keep MathJax away from a name's $."""
    title = markup.text(f"{analysis.source.name}: {content.headline(analysis)[0]}", 400)
    parts = [f"<p><b>{title}</b> ({content.overview(analysis)})</p>"]
    parts += [f"<p>{markup.text(line)}</p>" for line, _ in content.loss_lines(analysis)]
    parts += _loss_charts(analysis)
    for finding in analysis.diagnosis.findings:
        colour = _LEVEL_COLOURS[finding.level]
        style = f"margin:4px 0;padding:1px 10px;border-left:4px solid {colour}"
        parts.append(f'<div style="{style};background:{colour}18">{markup.finding(finding)}</div>')
    if sites := analysis.sites:
        parts.append(markup.table(content.site_table(analysis, sites[:_MAX_ROWS])))
        parts += [
            f"<div>{''.join(_site_charts(analysis))}</div>",
            markup.small_print(content.LEGEND),
        ]
    if len(sites) > MAX_LISTED:
        listed = f"{min(len(sites), _MAX_ROWS)} are listed and {MAX_LISTED} drawn"
        parts.append(
            markup.small_print(f"Of {len(sites):,} sites, {listed}. plot(site=...) draws any.")
        )
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _loss_charts(analysis: Analysis) -> Iterator[str]:
    for model, curve in analysis.losses.items():
        x = curve.kept["x"].to_numpy(np.float64)
        lines = {model: (x, curve.smoothed)}
        if curve.baseline is not None:
            lines["a constant prediction"] = x[[0, -1]], np.full(2, curve.baseline)
        if len(x) > 1:
            yield _chart("Loss, smoothed", curve.axis, lines, log=False)


def _site_charts(analysis: Analysis) -> Iterator[str]:
    back: dict[str, _Line] = {}
    state: dict[str, _Line] = {}
    for site in content.worst_first(analysis)[:MAX_LISTED]:
        back[analysis.label(site)] = site.latest.back.t, site.latest.back.values
        if site.steps and (curve := site.steps[-1].state) is not None:
            state[analysis.label(site)] = curve.t, curve.values
    if longest := max(lags.max(initial=0) for lags, _ in back.values()):
        back["1% left"] = np.array([0, longest]), np.full(2, LEFT)
    yield _chart("Share of the gradient that is left", "timesteps back", back, log=True)
    yield _chart("Norm of the state's gradient, at the last step", "timestep", state, log=True)


def _chart(title: str, x_title: str, lines: Mapping[str, _Line], log: bool) -> str:
    """Draws named lines, with gaps where they cannot be shown. Empty if nothing can."""
    heights = {name: _heights(y, log) for name, (_, y) in lines.items()}
    drawn = {name: (lines[name][0], y) for name, y in heights.items() if np.isfinite(y).any()}
    if not drawn:
        return ""
    xs, ys = (np.concatenate(axis) for axis in zip(*drawn.values(), strict=True))
    low, high = float(np.nanmin(ys)), float(np.nanmax(ys))
    if log:
        low = max(low, min(high, 0) - _MOST_DECADES) if high >= 0 else low
    x_ticks, y_ticks = _ticks(xs.min(), xs.max(), whole=True), _ticks(low, high, whole=log)
    x_range = float(xs.min()), max(float(xs.max()), float(xs.min()) + 1)

    def across(x: Floats) -> Floats:
        return np.asarray(np.interp(x, x_range, (_LEFT, _RIGHT)))

    def up(y: Floats) -> Floats:
        return np.asarray(np.interp(y, y_ticks[[0, -1]], (_BOTTOM, _TOP)))

    parts = [_text(0, 14, title, 'font-weight="bold" font-size="13"')]
    for tick, y in zip(y_ticks, up(y_ticks), strict=True):
        parts.append(f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#8884"/>')
        parts.append(_text(_LEFT - 6, y + 4, _label(tick, log), 'text-anchor="end"'))
    x_ticks = x_ticks[(x_ticks >= x_range[0]) & (x_ticks <= x_range[1])]
    for tick, x in zip(x_ticks, across(x_ticks), strict=True):
        parts.append(_text(x, _BOTTOM + 16, f"{tick:.0f}", 'text-anchor="middle"'))
    parts.append(_text((_LEFT + _RIGHT) / 2, _BOTTOM + 33, x_title, 'text-anchor="middle"'))
    for row, ((name, (x, y)), colour) in enumerate(zip(drawn.items(), cycle(_COLOURS))):
        path = " ".join(_segments(across(x), up(np.where(y < y_ticks[0], np.nan, y))))
        stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-linecap="round"'
        top = _LEGEND_TOP + row * _LEGEND_ROW
        parts.append(f'<path d="{path} M{_LEFT} {top - 4}h14" {stroke}/>')
        parts.append(_text(_LEFT + 20, top, name))
    height = _LEGEND_TOP + len(drawn) * _LEGEND_ROW
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{_WIDTH}" height="{height}" '
        f'fill="currentColor" font-size="11">{"".join(parts)}</svg>'
    )


def _heights(values: Floats, log: bool) -> Floats:
    """The values or their logarithms, with NaN for any that the axis cannot show."""
    if log:
        values = np.log10(np.where(values > 0, values, np.nan))
    return np.where(np.isfinite(values), values, np.nan)


def _ticks(low: float, high: float, whole: bool) -> Floats:
    """A few round numbers from at most `low` to at least `high`."""
    rough = max((high - low) / 5, abs(high) * 1e-3) or 1.0
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    if whole:
        gap = max(gap, 1.0)
    first = math.floor(low / gap)
    return np.arange(first, max(math.ceil(high / gap), first + 1) + 1, dtype=np.float64) * gap


def _label(tick: float, log: bool) -> str:
    if not log:
        return f"{tick:.4g}"
    return f"{10.0**tick:g}" if abs(tick) <= 3 else f"1e{tick:.0f}"


def _segments(xs: Floats, ys: Floats) -> Iterator[str]:
    """The commands of a path. A point with a gap on each side shows as a dot."""
    is_joined = False
    for x, y in zip(xs, ys, strict=True):
        if not np.isnan(y):
            yield f"L{x:.1f} {y:.1f}" if is_joined else f"M{x:.1f} {y:.1f}h0"
        is_joined = not np.isnan(y)


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(plain(words, 60))}</text>'

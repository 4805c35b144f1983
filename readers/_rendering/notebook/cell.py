"""The findings, sites and curves of a run, as one cell's output."""

import re
from collections.abc import Iterator
from html import escape

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.comparison import read_loss
from sidecar.readers._diagnosis.wording import (
    LEGEND,
    MAX_LISTED,
    decay_text,
    horizon_text,
    judgement,
    overview,
    plain,
)
from sidecar.readers._rendering.notebook.chart import Line, chart
from sidecar.terms.words import counted

_COLOURS = {"fault": "#d1242f", "warning": "#bf8700", "note": "#8c959f"}
_MAX_ROWS = 50


def render(analysis: Analysis) -> str:
    """HTML that suits a light or a dark theme. The classes keep MathJax away from a name's $."""
    diagnosis = analysis.diagnosis
    title = f"{analysis.source.name}: {judgement(diagnosis, analysis.is_checked)}"
    parts = [f"<p><b>{_text(title)}</b> ({_text(overview(diagnosis))})</p>", *_findings(analysis)]
    if analysis.sites:
        parts += [_table(analysis), f"<div>{''.join(_charts(analysis))}</div>", _quiet(LEGEND)]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _findings(analysis: Analysis) -> Iterator[str]:
    for finding in analysis.diagnosis.findings:
        colour = _COLOURS[finding.level]
        words = _prose(finding.text)
        if finding.level != "note":
            words = f"<b>{_text(finding.code or finding.level)}.</b> {words}"
        if finding.fix:
            words += f"<br><b>Fix:</b> {_prose(finding.fix)}"
        style = f"margin:4px 0;padding:4px 10px;border-left:4px solid {colour}"
        yield f'<div style="{style};background:{colour}18">{words}</div>'


def _table(analysis: Analysis) -> str:
    sites = analysis.diagnosis.sites
    titles = ["site", "verdict", "decay", "horizon", "timesteps", "samples", "sequences", "step"]
    rows = [_row("th", titles)]
    for site in sites[:_MAX_ROWS]:
        name = analysis.naming.site(site.model, site.site)
        cells = [name, site.verdict, decay_text(site), horizon_text(site)]
        cells += map(str, (site.timesteps, site.samples, site.sequences, site.step))
        rows.append(_row("td", cells))
    table = f'<table style="margin:12px 0">{"".join(rows)}</table>'
    if len(sites) > MAX_LISTED:
        table += _quiet(
            f"Of {counted(len(sites), 'site')}, {min(len(sites), _MAX_ROWS)} are listed and "
            f"{MAX_LISTED} drawn. The result's plot(site=...) draws any."
        )
    return table


def _charts(analysis: Analysis) -> Iterator[str]:
    """The curves of the sites with a finding before any others, and the loss."""
    findings = analysis.diagnosis.findings
    troubled = {finding.site for finding in findings if finding.level != "note"}
    traces = sorted(analysis.sites, key=lambda trace: trace.name not in troubled)
    back: dict[str, Line] = {}
    state: dict[str, Line] = {}
    for trace in traces[:MAX_LISTED]:
        name = analysis.naming.site(trace.model, trace.name)
        back[name] = trace.latest.back.t, trace.latest.back.values
        if trace.steps and (curve := trace.steps[-1].state) is not None:
            state[name] = curve.t, curve.values
    yield chart("Share of the gradient that is left", "timesteps back", back, log=True)
    yield chart("Norm of the state's gradient, at the last step", "timestep", state, log=True)
    for model in dict.fromkeys(trace.model for trace in traces):
        loss = read_loss(analysis, model)
        if loss is not None and len(loss.x) > 1:
            yield chart("Loss", loss.axis, {model: (loss.x, loss.values)}, log=False)


def _row(tag: str, cells: list[str]) -> str:
    style = "text-align:left;padding:2px 16px 2px 0"
    return f"<tr>{''.join(f'<{tag} style={style!r}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"


def _quiet(words: str) -> str:
    return f'<p style="opacity:.7;font-size:90%">{_text(words)}</p>'


def _prose(words: str) -> str:
    """Text in which `this` is shown as code."""
    return re.sub("`([^`]+)`", r"<code>\1</code>", _text(words))


def _text(words: str) -> str:
    return escape(plain(words, 2000))

"""The findings, sites and curves of a run, as one cell's output."""

from collections.abc import Iterator
from html import escape

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.comparison import read_loss
from sidecar.readers._diagnosis.wording import (
    LEGEND,
    MAX_LISTED,
    counted,
    decay_text,
    horizon_text,
    overview,
    plain,
)
from sidecar.readers._rendering.notebook.chart import Line, chart

_COLOURS = {"fault": "#d1242f", "warning": "#bf8700", "note": "#8c959f"}
_MAX_ROWS = 50

# The number of steps that a finding needs at the least, when every step is recorded.
_STEPS_NEEDED = {
    "state_not_detached": 10,
    "spike": 20,
    "learning_rate": 100,
    "vanishing": 100,
    "truncated": 100,
}


def more_steps(analysis: Analysis) -> str | None:
    """A sentence that names the findings for which the run is too short, if there are any."""
    steps = max((site.step + 1 for site in analysis.diagnosis.sites), default=0)
    found = {finding.code for finding in analysis.diagnosis.findings}
    by_need: dict[int, list[str]] = {}
    for code, needed in _STEPS_NEEDED.items():
        if 0 < steps < needed and code not in found:
            by_need.setdefault(needed, []).append(code)
    if not by_need:
        return None
    listed = "; ".join(f"{', '.join(codes)} (about {needed})" for needed, codes in by_need.items())
    return f"These findings need more steps than {steps}: {listed}."


def render(analysis: Analysis) -> str:
    """HTML that suits a light or a dark theme. The classes keep MathJax away from a name's $."""
    title = f"<b>{_text(analysis.source.name)}</b>: {_text(overview(analysis.diagnosis))}"
    parts = [f"<p>{title}</p>", *_findings(analysis)]
    if analysis.traces:
        parts += [_table(analysis), f"<div>{''.join(_charts(analysis))}</div>", _quiet(LEGEND)]
    if advice := more_steps(analysis):
        parts.append(_quiet(advice))
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _findings(analysis: Analysis) -> Iterator[str]:
    for finding in analysis.diagnosis.findings:
        colour = _COLOURS[finding.level]
        words = _text(finding.text)
        if finding.level != "note":
            words = f"<b>{_text(finding.code or finding.level)}.</b> {words}"
        if finding.fix:
            words += f"<br><b>Fix:</b> {_text(finding.fix)}"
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
    traces = sorted(analysis.traces, key=lambda trace: trace.site.site not in troubled)
    back: dict[str, Line] = {}
    state: dict[str, Line] = {}
    for trace in traces[:MAX_LISTED]:
        name = analysis.naming.site(trace.site.model, trace.site.site)
        back[name] = trace.latest.back.t, trace.latest.back.values
        if trace.steps and (curve := trace.steps[-1].state) is not None:
            state[name] = curve.t, curve.values
    yield chart("Share of the gradient that is left", "timesteps back", back, log=True)
    yield chart("Norm of the state's gradient, at the last step", "timestep", state, log=True)
    for model in dict.fromkeys(trace.site.model for trace in traces):
        loss = read_loss(analysis, model)
        if loss is not None and len(loss.x) > 1:
            yield chart("Loss", loss.axis, {model: (loss.x, loss.values)}, log=False)


def _row(tag: str, cells: list[str]) -> str:
    style = "text-align:left;padding:2px 16px 2px 0"
    return f"<tr>{''.join(f'<{tag} style={style!r}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"


def _quiet(words: str) -> str:
    return f'<p style="opacity:.7;font-size:90%">{_text(words)}</p>'


def _text(words: str) -> str:
    return escape(plain(words, 2000))

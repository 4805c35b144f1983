"""The figures by the names that `Run.plot` takes, and which of them shows which finding.

To add a figure of a site, write its drawing function and list it in `SITE_FIGURES`. The report
draws every one that applies.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import plotly.graph_objects as go

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._diagnosis.result import Finding
from sidecar.readers._rendering.figures import heatmaps, lines, losses
from sidecar.readers._rendering.figures.layout import literal
from sidecar.terms.errors import UsageError
from sidecar.terms.signals import VALUE, Group
from sidecar.terms.words import shortlist


class SiteFigure(NamedTuple):
    """A kind of figure that shows one site."""

    draw: Callable[[Analysis, SiteAnalysis], go.Figure | None]
    """Returns None if the figure's data was not recorded."""
    needs: Group | str | None = None
    """The signals that it needs, or a sentence on what else. None if it needs only a verdict."""


_WITH_VALUES = "It needs a run with --signals state,values --tensors"
SITE_FIGURES = {
    "heatmap": SiteFigure(heatmaps.draw_state, Group.STATE),
    "horizon": SiteFigure(heatmaps.draw_horizon),
    "decay": SiteFigure(lines.draw_decay),
    "dependence": SiteFigure(lines.draw_dependence, "It needs a verdict, and health checks"),
    "units": SiteFigure(lines.draw_units, "Health checks measure them in built-in cells"),
    "gates": SiteFigure(lines.draw_gates, Group.GATES),
    "params": SiteFigure(lines.draw_params, Group.PARAMS),
    "ranks": SiteFigure(lines.draw_ranks, Group.STATE),
    "values": SiteFigure(heatmaps.draw_values, _WITH_VALUES),
    "time_constants": SiteFigure(
        heatmaps.draw_time_constants, f"{_WITH_VALUES}, of an LSTM or GRU"
    ),
}
_MODEL_FIGURES = {"loss": losses.draw_loss, "grad_norm": losses.draw_norm}

# By a finding's code: the kinds of site figure to try, in order.
_EVIDENCE: dict[str | None, tuple[str, ...]] = {
    **dict.fromkeys(["vanishing", "underflow", "truncated"], ("dependence", "decay")),
    **dict.fromkeys(["exploding", "padding"], ("decay", "heatmap")),
    **dict.fromkeys(["saturated", "learning_rate", "dead"], ("units",)),
    **dict.fromkeys(["nonfinite", "spike", "state_not_detached"], ("heatmap",)),
    **dict.fromkeys(["axes_swapped", "reverse_unused"], ("heatmap",)),
    "odd_rank": ("ranks",),
}


def plot(analysis: Analysis, kind: str, name: str | None) -> go.Figure:
    """One figure, for the site of this name or else the first. An error says why there is none."""
    if kind == "events":
        return lines.draw_events(analysis)
    if kind in _MODEL_FIGURES:
        for model in analysis.losses:
            if (figure := _MODEL_FIGURES[kind](analysis, model)) is not None:
                return figure
        raise UsageError(f"this run has no finite {kind} in its metrics")
    figures = SITE_FIGURES
    if kind.startswith(VALUE):
        needs_it = f"It needs a run with --tensors, and a site that has the signal {kind!r}"
        figures = {kind: SiteFigure(partial(heatmaps.draw_values, signal=kind), needs_it)}
    if kind not in figures:
        kinds = shortlist([*SITE_FIGURES, *_MODEL_FIGURES, "events"])
        raise UsageError(f"there is no figure {kind!r}. Choose from {kinds}")
    site, (draw, needs) = _find_site(analysis, name), figures[kind]
    if (figure := draw(analysis, site)) is not None:
        title = f"{literal(analysis.label(site))}: {figure.layout.title.text.lower()}"
        return figure.update_layout(title_text=title)
    why = needs or f"It has no verdict: {site.result.reason}"
    if isinstance(needs, Group):
        why = f"Record with --signals {','.join(dict.fromkeys([Group.STATE, needs]))}"
        if analysis.asked_for(needs):
            why = f"A site of its kind gives no {needs}"
    raise UsageError(f"there is no {kind} figure for {site.name!r}. {why}")


def _find_site(analysis: Analysis, name: str | None) -> SiteAnalysis:
    if not analysis.sites:
        raise UsageError("this run has no stored step, so there is nothing to plot")
    named = analysis.sites[:1] if name is None else [s for s in analysis.sites if s.name == name]
    if not named:
        known = shortlist(site.name for site in analysis.sites)
        raise UsageError(f"this run has no site {name!r}. It has {known}")
    if len(named) > 1:
        models = shortlist(site.model for site in named)
        raise UsageError(f"{models} each have a site {name!r}. Choose one with model=")
    return named[0]


def figure_of(analysis: Analysis, finding: Finding) -> go.Figure | None:
    """The figure that shows a finding, with the place that it names marked."""
    for site in analysis.sites_by_model.get(finding.model or "", []):
        for kind in _EVIDENCE.get(finding.code, ()) if site.name == finding.site else ():
            if (figure := SITE_FIGURES[kind].draw(analysis, site)) is not None:
                _mark(kind, figure, finding)
                return figure
    return None


def _mark(kind: str, figure: go.Figure, finding: Finding) -> None:
    evidence = finding.evidence
    if finding.code == "padding" and kind == "decay" and "lag" in evidence:
        _shade(figure, evidence["lag"], "padding")
    if finding.code == "truncated" and "window" in evidence:
        _shade(figure, evidence["window"] - 1, "the window")
    if kind == "dependence" and "dependence" in evidence:
        lines.mark_dependence(figure, evidence)
    x = {"training step": finding.step, "update": evidence.get("update")}.get(
        figure.layout.xaxis.title.text
    )
    if finding.code == "nonfinite" and evidence["t"] is not None and x is not None:
        arrow = {"arrowcolor": "black", "arrowhead": 2, "ax": -50, "ay": -25, "bgcolor": "white"}
        figure.add_annotation(x=x, y=evidence["t"], text="the first", **arrow)


def _shade(figure: go.Figure, last_lag: int, label: str) -> None:
    words = {"text": label, "textposition": "top center", "font": {"size": 12}}
    box = {"x0": 0, "x1": last_lag, "y0": 0, "y1": 1, "yref": "paper"}
    figure.add_shape(**box, fillcolor="rgba(140,149,159,0.15)", line_width=0, label=words)

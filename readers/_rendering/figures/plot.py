"""`Run.plot`: one figure by name, or an error that says why it cannot be drawn."""

import plotly.graph_objects as go

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._rendering.figures.layout import literal
from sidecar.readers._rendering.figures.registry import RUN_FIGURES, SITE_FIGURES
from sidecar.terms.errors import UsageError
from sidecar.terms.words import shortlist


def plot(analysis: Analysis, kind: str, site: str | None) -> go.Figure:
    """Draws a figure of the run, or of a site with the site's name in its title."""
    if kind in RUN_FIGURES:
        return RUN_FIGURES[kind](analysis)
    if kind not in SITE_FIGURES:
        kinds = shortlist([*SITE_FIGURES, *RUN_FIGURES])
        raise UsageError(f"there is no figure {kind!r}. Choose from {kinds}")
    trace = _find_site(analysis, site)
    figure = SITE_FIGURES[kind].draw(analysis, trace)
    if figure is None:
        why = SITE_FIGURES[kind].needs or f"It has no verdict: {trace.result.reason}"
        raise UsageError(f"there is no {kind} figure for {trace.name!r}. {why}")
    label = literal(analysis.naming.site(trace.model, trace.name))
    return figure.update_layout(title_text=f"{label}: {figure.layout.title.text.lower()}")


def _find_site(analysis: Analysis, site: str | None) -> SiteAnalysis:
    """The site of this name, or the first site for None."""
    if not analysis.sites:
        raise UsageError("this run has no stored step, so there is nothing to plot")
    if site is None:
        return analysis.sites[0]
    named = [trace for trace in analysis.sites if trace.name == site]
    if not named:
        known = shortlist(trace.name for trace in analysis.sites)
        raise UsageError(f"this run has no site {site!r}. It has {known}")
    if len(named) > 1:
        models = shortlist(trace.model for trace in named)
        raise UsageError(f"{models} each have a site {site!r}. Choose one with model=")
    return named[0]

"""Which figure shows which finding."""

import plotly.graph_objects as go

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._rendering.figures.registry import SITE_FIGURES

# By code: the kinds of site figure to try, in order.
_KINDS: dict[str | None, tuple[str, ...]] = {
    "vanishing": ("dependence", "decay"),
    "truncated": ("dependence", "decay"),
    "exploding": ("decay", "heatmap"),
    "padding": ("decay",),
    "saturated": ("units",),
    "learning_rate": ("units",),
    "dead": ("units",),
    "nonfinite": ("heatmap",),
    "spike": ("heatmap",),
    "reverse_unused": ("heatmap",),
    "state_not_detached": ("heatmap",),
    "odd_rank": ("ranks",),
}
_BY_LAG = ("dependence", "decay")


def figure_of(analysis: Analysis, finding: Finding) -> tuple[str, go.Figure] | None:
    """The figure that shows a finding, and its kind. None if there is none."""
    for trace in analysis.traces:
        if (trace.site.model, trace.site.site) != (finding.model, finding.site):
            continue
        for kind in _KINDS.get(finding.code, ()):
            if (figure := SITE_FIGURES[kind].draw(analysis, trace)) is not None:
                if kind in _BY_LAG:
                    _mark_lags(figure, finding)
                return kind, figure
    return None


def _mark_lags(figure: go.Figure, finding: Finding) -> None:
    """Marks the lags that the finding names."""
    evidence = finding.evidence
    if finding.code == "padding" and "lag" in evidence:
        _shade(figure, 0, evidence["lag"], "padding")
    elif isinstance(evidence.get("window"), int):
        _shade(figure, 0, evidence["window"] - 1, "the window")


def _shade(figure: go.Figure, first: int, last: int, label: str) -> None:
    words = {"text": label, "textposition": "bottom center", "font": {"size": 12}}
    box = {"x0": first, "x1": last, "y0": 0, "y1": 1, "yref": "paper"}
    figure.add_shape(**box, fillcolor="rgba(140,149,159,0.15)", line_width=0, label=words)

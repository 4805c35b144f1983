"""Which figure shows which finding."""

import plotly.graph_objects as go

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.result import Finding
from sidecar.readers._rendering.figures import dependence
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
    "axes_swapped": ("heatmap",),
    "reverse_unused": ("heatmap",),
    "state_not_detached": ("heatmap",),
    "odd_rank": ("ranks",),
}


def figure_of(analysis: Analysis, finding: Finding) -> tuple[str, go.Figure] | None:
    """The figure that shows a finding, and its kind. None if there is none."""
    for trace in analysis.sites:
        if (trace.model, trace.name) != (finding.model, finding.site):
            continue
        for kind in _KINDS.get(finding.code, ()):
            if (figure := SITE_FIGURES[kind].draw(analysis, trace)) is not None:
                _mark(analysis, kind, figure, finding)
                return kind, figure
    return None


def _mark(analysis: Analysis, kind: str, figure: go.Figure, finding: Finding) -> None:
    """Marks the place that the finding names."""
    evidence, origin = finding.evidence, analysis.diagnosis.first_nonfinite
    if finding.code == "padding" and "lag" in evidence:
        _shade(figure, 0, evidence["lag"], "padding")
    if finding.code == "truncated" and "window" in evidence:
        _shade(figure, 0, evidence["window"] - 1, "the window")
    if kind == "dependence" and "dependence" in evidence:
        dependence.mark(figure, evidence)
    is_by_step = figure.layout.xaxis.type != "category"
    if finding.code == "nonfinite" and origin and origin.t is not None and is_by_step:
        arrow = {"arrowcolor": "black", "arrowhead": 2, "ax": -50, "ay": -25}
        figure.add_annotation(x=origin.step, y=origin.t, text="the first", bgcolor="white", **arrow)


def _shade(figure: go.Figure, first: int, last: int, label: str) -> None:
    words = {"text": label, "textposition": "top center", "font": {"size": 12}}
    box = {"x0": first, "x1": last, "y0": 0, "y1": 1, "yref": "paper"}
    figure.add_shape(**box, fillcolor="rgba(140,149,159,0.15)", line_width=0, label=words)

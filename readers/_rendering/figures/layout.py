"""What all figures share: their look, their text, and the axis of training steps."""

import html
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from sidecar.readers._data.series import Floats
from sidecar.readers._data.timeline import unpack_step, updates_at
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.wording import plain

MAX_LINES = 8
RED = "#d1242f"
BLUE = "#0969da"
ORANGE = "#e16f24"
GREY = "#8c959f"
COLOURS = [BLUE, ORANGE, "#1a7f37", "#8250df", "#bf3989", "#1b7c83", "#9a6700", "#57606a"]
_AXIS = {"gridcolor": "#eaeef2", "zeroline": False, "automargin": True}


def literal(text: object) -> str:
    """Escapes a name, so that plotly does not render its HTML tags, nor MathJax its `$` signs."""
    return html.escape(plain(text, 60), quote=False).replace("$", "&#36;")


def new_figure(title: str, subtitle: str, x: str, y: str, y_scale: str = "log") -> go.Figure:
    """An empty figure in the common style. `x` and `y` are the titles of the axes."""
    return go.Figure(
        layout={
            "template": "none",
            "title": {
                "text": title,
                "subtitle": {"text": subtitle, "font": {"size": 12, "color": "#57606a"}},
                "font": {"size": 15},
                "x": 0.01,
                "xanchor": "left",
            },
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1f2328"},
            "colorway": COLOURS,
            "height": 340,
            "margin": {"l": 60, "r": 20, "t": 64, "b": 44},
            "legend": {
                "orientation": "h",
                "yref": "container",
                "y": 0,
                "yanchor": "bottom",
                "x": 0,
            },
            "hoverlabel": {"namelength": -1},
            "xaxis": {**_AXIS, "title": {"text": x, "standoff": 8}, "exponentformat": "none"},
            "yaxis": {**_AXIS, "title": {"text": y, "standoff": 8}, "type": y_scale},
        }
    )


def log_ticks(figure: go.Figure) -> go.Figure:
    """Gives a log y axis a few full tick labels. By default plotly labels both 0.02 and 20 "2"."""
    values = np.concatenate([[np.nan], *(line.y for line in figure.data)])
    decades = np.log10(np.fmax.reduce(values)) - np.log10(np.fmin.reduce(values))
    figure.update_yaxes(tickformat=".2~e", nticks=7)
    if 0.5 < decades < 2.5:
        figure.update_yaxes(dtick="D2")
    elif 2.5 <= decades < 6:
        figure.update_yaxes(dtick=1)
    return figure


def step_axis(
    figure: go.Figure,
    analysis: Analysis,
    model: str,
    attempt_steps: Sequence[int],
    needed: Container[int] = (),
) -> tuple[list[int], list[Any]]:
    """Sets up the x axis. Returns the indices of the `attempt_steps` to draw, and the x of each.

    A job that resumed from a checkpoint is drawn as one run, by step or else by optimizer update,
    leaving out the steps that a later attempt repeated. If the job restarted from scratch, or a
    `needed` step would be left out, every step is drawn, labelled "attempt:step".
    """
    attempts, steps = zip(*map(unpack_step, attempt_steps), strict=True)
    for title in ("training step", "update"):
        xs = updates_at(analysis.source, model, attempt_steps) if title == "update" else steps
        shown: list[int] = []
        for index, x in enumerate(xs):
            while shown and xs[shown[-1]] >= x:
                shown.pop()
            shown.append(index)
        left_out = (attempt_steps[index] for index in set(range(len(xs))) - set(shown))
        if attempts[shown[0]] == attempts[0] and not any(each in needed for each in left_out):
            ticks = [xs[index] for index in shown]
            figure.update_xaxes(title_text=title, tickvals=ticks if len(ticks) <= 8 else None)
            return shown, ticks
    figure.update_xaxes(type="category", nticks=8, title_text="attempt:training step")
    return list(range(len(steps))), [f"{a}:{step}" for a, step in zip(attempts, steps, strict=True)]


def drawable(values: Floats) -> Floats:
    """Replaces values that a log axis cannot show with NaN, which plotly draws as a gap."""
    return np.where(np.isfinite(values) & (values > 0), values, np.nan)


def add_line(
    figure: go.Figure, x: Any, y: Any, name: str, colour: str | None = None, **style: Any
) -> None:
    """Adds a line, with markers if it has few points. `style` is plotly's line style."""
    mode = "lines" if np.isfinite(y).sum() > 8 else "lines+markers"
    figure.add_scatter(x=x, y=y, name=name, mode=mode, line={"color": colour, **style})
    figure.update_layout(showlegend=True)


def add_threshold(figure: go.Figure, y: float, name: str, colour: str = GREY) -> None:
    """Adds a dotted horizontal line at `y`, spanning the x range of the existing lines."""
    xs = [x for line in figure.data for x in (line.x[0], line.x[-1]) if len(line.x)]
    ends = [xs[0], xs[-1]] if isinstance(xs[0], str) else [min(xs), max(xs)]
    line = {"color": colour, "dash": "dot", "width": 1}
    figure.add_scatter(x=ends, y=[y, y], name=name, mode="lines", line=line, hoverinfo="skip")

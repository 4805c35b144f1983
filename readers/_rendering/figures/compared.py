"""Figures that overlay several runs. A run has the same colour in each."""

import numpy as np
import plotly.graph_objects as go

from sidecar.readers._diagnosis.comparison import Compared, MatchedSite
from sidecar.readers._rendering.content import letter
from sidecar.readers._rendering.figures import lines, losses
from sidecar.readers._rendering.figures.layout import COLOURS, add_line, literal, new_figure
from sidecar.terms.errors import UsageError
from sidecar.terms.words import shortlist

_NAME_LENGTH = 24


def plot(compared: Compared, kind: str, name: str | None) -> go.Figure:
    """One figure, for the site of this name or else the first that most runs have."""
    if kind == "loss":
        if not compared.losses:
            raise UsageError("none of these runs has a finite loss in its metrics")
        return draw_loss(compared, next(iter(compared.losses)))
    draw = {"decay": draw_decay, "horizon": draw_horizon}.get(kind)
    if draw is None:
        raise UsageError(f"there is no figure {kind!r}. Choose from decay, horizon, loss")
    named = [site for site in compared.sites if name in (None, site.site)]
    if not named:
        known = shortlist(site.site for site in compared.sites)
        raise UsageError(f"these runs have no site {name!r}. They have {known or 'none'}")
    site = min(named, key=lambda each: sum(own is None for own in each.by_run))
    if (figure := draw(compared, site)) is None:
        raise UsageError(f"there is no {kind} figure for {site.site!r}: no run has a verdict")
    return figure


def draw_loss(compared: Compared, model: str) -> go.Figure:
    """Each run's smoothed loss of one model."""
    found = {index: loss for index, loss in enumerate(compared.losses[model]) if loss}
    axis = " or ".join(dict.fromkeys(loss.axis for loss in found.values()))
    title = f"Loss {literal(compared.label(model, None))}"
    figure = new_figure(title, "Smoothed. A line stops where it is not finite.", axis, "", "linear")
    for index, curve in found.items():
        add_line(figure, curve.kept["x"], curve.smoothed, _name(compared, index), _colour(index))
    return losses.finish(figure, [*found.values()][-1].baseline)


def draw_decay(compared: Compared, site: MatchedSite) -> go.Figure | None:
    """The share of the gradient left at each timestep back, at each run's latest step."""
    curves = [
        (_name(compared, index), own.latest.back, _colour(index))
        for index, own in enumerate(site.by_run)
        if own and len(own.latest.back.values)
    ]
    return lines.draw_curves(curves, "At each run's last recorded step") if curves else None


def draw_horizon(compared: Compared, site: MatchedSite) -> go.Figure | None:
    """The horizon over training, in the attempt that the table describes."""
    subtitle = "Timesteps back until 1% is left, or the sequence ends"
    figure = new_figure("Horizon over training", subtitle, "training step", "timesteps", "linear")
    for index, own in enumerate(site.by_run):
        history = own.result.history if own else ()
        known = [p for p in history if p.attempt == history[-1].attempt and p.horizon is not None]
        if known:
            steps, horizons = np.array([(point.step, point.horizon) for point in known]).T
            add_line(figure, steps, horizons, _name(compared, index), _colour(index))
    return figure.update_yaxes(rangemode="tozero") if figure.data else None


def _colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _name(compared: Compared, index: int) -> str:
    """A run's letter and the end of its name, for a legend."""
    name = compared.analyses[index].source.name.rpartition("/")[2]
    return f"{letter(index)} {literal(name[-_NAME_LENGTH:])}"

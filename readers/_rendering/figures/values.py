"""The figures of forward values, unit by unit. They need the tensors."""

import numpy as np
import plotly.graph_objects as go

from sidecar.readers._data import tensors
from sidecar.readers._data.select import select
from sidecar.readers._data.series import Floats
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._rendering.figures import heatmaps
from sidecar.readers._rendering.figures.layout import (
    add_line,
    add_threshold,
    drawable,
    literal,
    log_ticks,
    new_figure,
)
from sidecar.terms.signals import VALUE

_MOST_TIMESTEPS, _MOST_UNITS = 256, 128
_RETAINING_GATES = {"value.gate.f": "forget", "value.gate.z": "update"}


class _StoredTensors:
    """A site's tensors at the step that the diagnosis describes: its first rank and sequence."""

    def __init__(self, analysis: Analysis, site: SiteAnalysis) -> None:
        self._source, self._site, result = analysis.source, site, site.result
        where = select(step=result.step, model=site.model, attempt=result.attempt)
        where |= select(site=site.name, exact=True)
        keys = self._source.read("tensors", where, ["rank", "sequence", "signal"]).to_pandas()
        self._place = min(zip(keys["rank"], keys["sequence"], strict=True), default=(0, 0))
        here = (keys["rank"] == self._place[0]) & (keys["sequence"] == self._place[1])
        self.signals: list[str] = list(keys["signal"][here].unique())
        self.step = analysis.naming.step(result.attempt, result.step)

    def read(self, signal: str) -> Floats:
        """`[timesteps, samples, units]`, with NaN where a sample is absent."""
        site, (rank, sequence) = self._site, map(int, self._place)
        result = site.result
        query = tensors.TensorQuery(
            site.name, signal, result.step, rank, sequence, site.model, result.attempt
        )
        values = tensors.tensor(self._source, query).astype(np.float64)
        values[~tensors.mask(self._source, query)] = np.nan
        return values.reshape(*values.shape[:2], -1)


def draw_values(
    analysis: Analysis, site: SiteAnalysis, signal: str | None = None
) -> go.Figure | None:
    """One sample's state or gate as units against timesteps, beside its gradient."""
    stored = _StoredTensors(analysis, site)
    signal = signal or next((each for each in stored.signals if each.startswith(VALUE)), None)
    if signal is None or signal not in stored.signals:
        return None
    values, name = stored.read(signal)[:, 0], signal.removeprefix(VALUE)
    limits = zip(values.shape, (_MOST_TIMESTEPS, _MOST_UNITS), strict=True)
    t, units = (np.arange(0, size, max(1, -(-size // most))) for size, most in limits)
    has_gradient = name in stored.signals
    subtitle = f"The first sample at {stored.step}"
    if has_gradient:
        subtitle += "; on the right, the size of its gradient"
    if (len(t), len(units)) != values.shape:
        subtitle += f"; {len(t)} timesteps and {len(units)} units, evenly spaced"
    figure = new_figure(f"Value of {literal(name)}", subtitle, "timestep", "unit", "linear")
    shown = values[np.ix_(t, units)].T
    is_signed = bool((shown < 0).any())
    figure.add_heatmap(
        x=t,
        y=units,
        z=np.where(np.isfinite(shown), shown, np.nan).astype(np.float32),
        colorscale="RdBu_r" if is_signed else "Blues",
        zmid=0 if is_signed else None,
        colorbar={"thickness": 12, "outlinewidth": 0, "x": 0.43 if has_gradient else 1.02},
        hovertemplate="timestep %{x}, unit %{y}: %{z:.3g}<extra></extra>",
        hoverongaps=False,
    )
    if has_gradient:
        sizes = np.abs(stored.read(name)[:, 0])[np.ix_(t, units)].T
        hover = "timestep %{x}, unit %{y}<br>log10 of the gradient's size"
        heatmaps.paint(figure, {"x": t, "y": units, "xaxis": "x2"}, sizes, decades=10, hover=hover)
        right = {**figure.layout.xaxis.to_plotly_json(), "domain": [0.56, 1], "anchor": "y"}
        figure.update_layout(xaxis_domain=[0, 0.43], xaxis2=right)
    return figure


def draw_time_constants(analysis: Analysis, site: SiteAnalysis) -> go.Figure | None:
    """For each unit, the timesteps in which its forget gate alone shrinks a memory to 1/e."""
    stored = _StoredTensors(analysis, site)
    signal = next(filter(_RETAINING_GATES.__contains__, stored.signals), None)
    if signal is None:
        return None
    gate = stored.read(signal)
    known = np.isfinite(gate)
    logs = np.log(np.where(known, gate, 1).clip(1e-30, 1 - 1e-7))  # float32 rounds a gate to 1
    with np.errstate(invalid="ignore", divide="ignore"):
        constants = np.sort(known.sum((0, 1)) / -(logs * known).sum((0, 1)))[::-1]
    subtitle = f"-1 / mean log of the {_RETAINING_GATES[signal]} gate, at {stored.step}"
    figure = new_figure("Time constants", subtitle, "unit, the slowest first", "timesteps")
    add_line(figure, np.arange(len(constants)), drawable(constants), "time constant")
    add_threshold(figure, len(gate), "the sequence's length")
    return log_ticks(figure)

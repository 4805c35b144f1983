"""The methods of `Run` that diagnose it and show the result."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from sidecar.readers._data.select import Names, Numbers
from sidecar.readers._diagnosis.result import Diagnosis
from sidecar.readers._run.base import RunBase

if TYPE_CHECKING:
    import plotly.graph_objects as go

    from sidecar.readers._rendering.terminal import Summary


class DiagnosisMethods(RunBase):
    """Gives a diagnosis as data, as text, as figures and as a page."""

    def diagnose(
        self,
        *,
        step: int | None = None,
        steps: Numbers | None = None,
        sequence: Numbers | None = None,
        model: Names | None = None,
        attempt: Numbers | None = None,
    ) -> Diagnosis:
        """Where gradients vanish, explode or turn to NaN. Print it for the findings in words.

        A site's sequences are pooled, unless `sequence` chooses among them. With `step`, or a
        range of `steps`, the curves and incidents are those of these steps alone.
        """
        return self._analysis(sequence, model, attempt, step, steps).diagnosis

    def summary(
        self,
        *,
        step: int | None = None,
        steps: Numbers | None = None,
        sequence: Numbers | None = None,
        model: Names | None = None,
        attempt: Numbers | None = None,
    ) -> Summary:
        """What `sidecar inspect` shows: the findings and the table of sites.

        `print` gives it as plain text, and `rich.print` in colour.
        """
        from sidecar.readers._rendering.terminal import Summary

        return Summary(self._analysis(sequence, model, attempt, step, steps))

    def plot(
        self,
        kind: str = "heatmap",
        *,
        site: str | None = None,
        step: int | None = None,
        steps: Numbers | None = None,
        sequence: Numbers | None = None,
        model: Names | None = None,
        attempt: Numbers | None = None,
    ) -> go.Figure:
        """One of the report's figures, as a plotly Figure, for `site` or else the first site.

        `kind` is "heatmap", "horizon", "decay", "dependence", "units", "gates", "params", "ranks",
        "loss", "grad_norm" or "events".
        """
        from sidecar.readers._rendering.figures.registry import plot

        return plot(self._analysis(sequence, model, attempt, step, steps), kind, site)

    def report(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        step: int | None = None,
        steps: Numbers | None = None,
        sequence: Numbers | None = None,
        model: Names | None = None,
        attempt: Numbers | None = None,
    ) -> Path:
        """Writes the findings and figures as one HTML file, and returns its path.

        The default is report.html in the run's folder. Only an earlier report is ever replaced.
        """
        from sidecar.readers._rendering.report import page, run

        target = self._default_report("report.html") if output is None else Path(output)
        filters = sequence, model, attempt, step, steps
        return page.write(target, lambda: run.render(self._analysis(*filters)))

"""`compare`, and the `Comparison` that it returns."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sidecar.readers._data.select import Names, Numbers
from sidecar.readers._diagnosis.comparison import Compared
from sidecar.readers._diagnosis.measures.losses import LossCurve
from sidecar.readers._run.run import Run, open_run
from sidecar.terms.errors import UsageError

if TYPE_CHECKING:
    import plotly.graph_objects as go

    from sidecar.readers._rendering.terminal import Summary


class Comparison:
    """Runs side by side, from `compare`. `print` gives plain text, and `rich.print` colour."""

    def __init__(self, runs: Sequence[Run], compared: Compared) -> None:
        self.runs = tuple(runs)
        self._compared = compared

    def to_dict(self) -> dict[str, Any]:
        """What `sidecar inspect A B --json` prints. Each `by_run` follows the order of `runs`."""
        compared = self._compared
        return {
            "runs": [
                {"path": analysis.source.name, **analysis.diagnosis.to_dict()}
                for analysis in compared.analyses
            ],
            "findings": [
                {
                    "code": each.code,
                    "model": each.model,
                    "site": each.site,
                    "level": each.level,
                    "change": each.change,
                    "text": each.latest[0].text,
                    "by_run": [found[0].level if found else None for found in each.by_run],
                }
                for each in compared.findings
            ],
            "sites": [
                {
                    "model": each.model,
                    "site": each.site,
                    "by_run": [
                        site and {name: getattr(site.result, name) for name in _SITE_FIELDS}
                        for site in each.by_run
                    ],
                }
                for each in compared.sites
            ],
            "losses": [
                {"model": model, "by_run": [loss and _loss_ends(loss) for loss in by_run]}
                for model, by_run in compared.losses.items()
            ],
            "settings": [
                {"name": name, "by_run": list(by_run)} for name, by_run in compared.settings.items()
            ],
        }

    def plot(self, kind: str = "decay", *, site: str | None = None) -> go.Figure:
        """A plotly Figure with a line for each run. `kind` is "decay", "horizon" or "loss"."""
        from sidecar.readers._rendering.figures.compared import plot

        return plot(self._compared, kind, site)

    def report(self, output: str | os.PathLike[str] | None = None) -> Path:
        """Writes the comparison as one HTML file, by default comparison.html in the last run."""
        from sidecar.readers._rendering.report import comparison, page

        default = self.runs[-1]._default_report("comparison.html")
        target = default if output is None else Path(output)
        return page.write(target, lambda: comparison.render(self._compared))

    def __rich__(self) -> Summary:
        from sidecar.readers._rendering.terminal import Summary

        return Summary(self._compared)

    def __repr__(self) -> str:
        return repr(self.__rich__())


_SITE_FIELDS = ("attempt", "step", "verdict", "decay", "horizon", "horizon_reached")


def _loss_ends(loss: LossCurve) -> dict[str, float | None]:
    """A loss at the start and the end of training. JSON has no NaN, so that is null."""
    ends = dict(zip(("start", "end"), loss.ends, strict=True))
    return {name: value if math.isfinite(value) else None for name, value in ends.items()}


def compare(
    *runs: Run | str | os.PathLike[str],
    step: int | None = None,
    steps: Numbers | None = None,
    model: Names | None = None,
    attempt: Numbers | None = None,
) -> Comparison:
    """Compares runs or their folders, oldest first: findings, horizons and losses."""
    if len(runs) < 2:
        raise UsageError("a comparison needs two runs or more, as in compare(before, after)")
    opened = [run if isinstance(run, Run) else open_run(run) for run in runs]
    analyses = []
    for run in opened:
        try:
            analyses.append(run._analysis(None, model, attempt, step, steps))
        except UsageError as error:
            # With several runs, "this run" would not say which.
            raise UsageError(str(error).replace("this run", run._source.name, 1)) from None
    return Comparison(opened, Compared(analyses))

"""`compare`, and the `Comparison` that it returns."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sidecar.readers._data.select import Names, Numbers
from sidecar.readers._data.staging import staged
from sidecar.readers._diagnosis.comparison import Compared, Loss, compare_analyses
from sidecar.readers._run.run import Run, open_run
from sidecar.terms.errors import UsageError

if TYPE_CHECKING:
    from rich.console import RenderableType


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
                        trace and {name: getattr(trace.result, name) for name in _SITE_FIELDS}
                        for trace in each.by_run
                    ],
                }
                for each in compared.sites
            ],
            "losses": [
                {"model": model, "by_run": [loss and _loss_ends(loss) for loss in by_run]}
                for model, by_run in compared.losses.items()
            ],
        }

    def report(self, output: str | os.PathLike[str] | None = None) -> Path:
        """Writes the comparison as one HTML file, by default comparison.html in the last run."""
        from sidecar.readers._rendering.comparison import report
        from sidecar.readers._rendering.report import page

        default = self.runs[-1]._default_report("comparison.html")
        target = default if output is None else Path(output)
        page.check_target(target)
        with staged(target) as draft:
            draft.write_text(report.render(self._compared), encoding="utf-8")
        return target

    def __rich__(self) -> RenderableType:
        from sidecar.readers._rendering.comparison import terminal

        return terminal.render(self._compared)

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, color_system=None, force_jupyter=False).print(self)
        return text.getvalue().rstrip()


_SITE_FIELDS = ("attempt", "step", "verdict", "decay", "horizon", "horizon_reached")


def _loss_ends(loss: Loss) -> dict[str, float | None]:
    """A loss at the start and the end of training. JSON has no NaN, so that is null."""
    ends = {"start": loss.start, "end": loss.end}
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
    return Comparison(opened, compare_analyses(analyses))

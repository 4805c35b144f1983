"""`open_run`, the `Run` that it returns, and the batches of `Run.follow`."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sidecar.readers._data import tensors
from sidecar.readers._data.following import PATIENCE, increments, snapshots
from sidecar.readers._data.select import Integers, Names, Numbers, Where, select
from sidecar.readers._data.source import Progress, Source
from sidecar.readers._data.timeline import only_steps
from sidecar.readers._data.updates import Axis
from sidecar.readers._diagnosis.analyse import analyse
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.result import Diagnosis
from sidecar.readers._export.arrow import copy_tables
from sidecar.readers._export.feed import feed_dashboard
from sidecar.readers._export.folder import ExportFolder
from sidecar.readers._run.tables import Tables
from sidecar.store.snapshot import open_snapshot
from sidecar.terms.errors import UsageError
from sidecar.terms.exports import EXPORT_FORMATS
from sidecar.terms.signals import split
from sidecar.terms.words import shortlist

if TYPE_CHECKING:
    import plotly.graph_objects as go

    from sidecar.readers._rendering.terminal import Summary


class Run(Tables):
    """A stored run, from `open_run`.

    `site` and `signal` take names, patterns and lists of them; `steps`, `ranks` and `attempt` take
    an integer, a list, a range or a slice. Tables come as DataFrames, or with `arrow=True` as
    pyarrow Tables.
    """

    _analysed: tuple[Where, Analysis] | None = None
    """The last analysis, and its filters."""

    def tensor(
        self,
        site: str,
        signal: str,
        *,
        step: int,
        rank: int | None = None,
        sequence: int | None = None,
        model: str | None = None,
        attempt: int | None = None,
    ) -> NDArray[Any]:
        """A full gradient, `[T, B, ...]` or a parameter's `[T, ...]`, zero where absent.

        Without `rank` it is the whole job's: each rank's is divided by the world size, then joined
        along the batch or, for a parameter, summed. Without `attempt` it comes from the latest
        attempt that holds the step.
        """
        query = tensors.TensorQuery(site, signal, step, rank, sequence, model, attempt)
        return tensors.tensor(self._source, query)

    def mask(
        self,
        site: str,
        signal: str | None = None,
        *,
        step: int,
        rank: int | None = None,
        sequence: int | None = None,
        model: str | None = None,
        attempt: int | None = None,
    ) -> NDArray[np.bool_]:
        """`[T, B]`, true where `tensor` holds a gradient and not padding."""
        query = tensors.TensorQuery(site, signal, step, rank, sequence, model, attempt)
        return tensors.mask(self._source, query)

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
        "values", "time_constants", "loss", "grad_norm" or "events". The name of a value, such as
        "value.gate.f", draws that one in place of the first state.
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

    def export(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        to: str = "arrow",
        steps: Numbers | None = None,
        follow: bool = False,
        axis: Axis | None = None,
        tables: Names = (),
        site: Names | None = None,
        signal: Names | None = None,
        model: Names | None = None,
        attempt: Numbers | None = None,
    ) -> Exported:
        """Copies the run to "arrow", "tensorboard", "wandb" or "mlflow", by default in RUN-TO.

        A dashboard gets only what it lacks, and with `follow` goes on getting it until the run
        ends. `tables`, `site` and `signal` narrow an Arrow export. Print the result for what was
        written.
        """
        where = select(site=site, signal=signal, step=steps, model=model, attempt=attempt)
        folder = self._default_export(to) if output is None else Path(output)
        tables = split(tables)
        if to not in EXPORT_FORMATS:
            raise UsageError(f"there is no format {to!r}. Choose from {shortlist(EXPORT_FORMATS)}")
        if axis not in (None, "update", "step"):
            raise UsageError(f"axis must be 'update' or 'step', not {axis!r}")
        if to == "arrow":
            if follow or axis:
                raise UsageError("follow and axis are for a dashboard, not for to='arrow'")
            lines = copy_tables(self._source, where, tables, folder)
        elif tables or "site" in where or "signal" in where:
            raise UsageError(f"tables, site and signal are for to='arrow', not for {to!r}")
        else:
            target = ExportFolder(folder, output is None, to, self.manifest.get("id"))
            lines = feed_dashboard(self._source, target, where, follow, axis)
        return Exported(folder, "\n".join(lines))

    def _default_export(self, to: str) -> Path:
        """RUN-TO, beside the run."""
        run = self.path.resolve() if self.path.name in ("", "..") else self.path
        return run.parent / f"{run.name}-{to}"

    def _default_report(self, name: str) -> Path:
        """Where a report of this name goes if the user names no place."""
        return self.path / name

    def __repr__(self) -> str:
        return f"<Run {str(self.path)!r}, {self.state}>"

    def _analysis(
        self,
        sequence: Numbers | None,
        model: Names | None,
        attempt: Numbers | None,
        step: int | None = None,
        steps: Numbers | None = None,
    ) -> Analysis:
        """Analyses the run, unless the last analysis had the same filters."""
        within, where = select(sequence=sequence), select(model=model, attempt=attempt)
        if step is not None and steps is not None:
            raise UsageError("give one step or a range of steps, not both")
        chosen = select(step=steps if step is None else operator.index(step))
        filters = within | where | chosen
        if self._analysed is None or self._analysed[0] != filters:
            self._source.check_names("stats", within)
            source = self._source.narrowed(within)
            if isinstance(numbers := chosen.get("step"), Integers):
                source = only_steps(source, where, numbers.values)
            self._analysed = filters, analyse(source, where)
        return self._analysed[1]

    def follow(self, *, interval: float = 1.0, patience: float = PATIENCE) -> Iterator[Batch]:
        """Yields the rows so far, and then those that are new, each once, until the run ends.

        It looks every `interval` seconds. If the run's sidecar dies, it waits `patience` seconds
        for another, and then ends.
        """
        if not 0 < interval < math.inf:
            raise UsageError(f"interval must be a positive number of seconds, not {interval!r}")
        if not patience >= 0:
            raise UsageError(f"patience must be 0 or more seconds, not {patience!r}")
        source = self._source
        news = increments(snapshots(source.snapshot, interval, patience))
        return (Batch(rows, Run(source.later(snapshot))) for snapshot, rows in news)

    def _later(self) -> Run:
        """The run as it is now. Diagnosing it reads only the files that are new."""
        return Run(self._source.later(open_snapshot(self.path)))


class Batch(Tables):
    """The rows that `Run.follow` has not yielded before, read with the methods of a `Run`."""

    def __init__(self, source: Source, run: Run) -> None:
        super().__init__(source)
        self.run = run
        """The whole run up to these rows, to diagnose or to plot."""

    def __repr__(self) -> str:
        return f"<Batch of {self.run!r}>"


@dataclass(frozen=True, repr=False)
class Exported:
    """The result of `Run.export`. Print it for what was written."""

    folder: Path
    _text: str

    def __repr__(self) -> str:
        return self._text


def open_run(path: str | os.PathLike[str], *, progress: Progress | None = None) -> Run:
    """A run as it is at this moment, whether it is live, crashed or finished.

    Nothing is loaded until a method asks for it. For a live run's newer steps, use `follow`.
    A diagnosis, report or export calls `progress(task, fraction_done)` as it goes.
    """
    return Run(Source(open_snapshot(Path(path)), progress))

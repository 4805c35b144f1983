"""`open_run`, the `Run` that it returns, and the batches of `Run.follow`."""

import os
from collections.abc import Iterator
from pathlib import Path

from sidecar.readers._data.following import PATIENCE, snapshots
from sidecar.readers._data.increments import Increments
from sidecar.readers._data.source import Progress, Source
from sidecar.readers._run.diagnosis import DiagnosisMethods
from sidecar.readers._run.export import ExportMethods
from sidecar.readers._run.gradients import GradientMethods
from sidecar.readers._run.tables import TableMethods
from sidecar.store.snapshot import Snapshot, open_snapshot


class Run(
    TableMethods,
    GradientMethods,
    DiagnosisMethods,
    ExportMethods,
):
    """A stored run, from `open_run`.

    `site` and `signal` take names, patterns and lists of them; `steps`, `ranks` and `attempt` take
    an integer, a list, a range or a slice. Tables come as DataFrames, or with `arrow=True` as
    pyarrow Tables.
    """

    def follow(self, *, interval: float = 1.0, patience: float = PATIENCE) -> Iterator["Batch"]:
        """Yields the rows so far, and then those that are new, each once, until the run ends.

        It looks every `interval` seconds. If the run's sidecar dies, it waits `patience` seconds
        for another, and then ends.
        """
        return self._batches(snapshots(self._source.snapshot, interval, patience))

    def _later(self) -> "Run":
        """The run as it is now. Diagnosing it reads only the files that are new."""
        return Run(self._source.later(open_snapshot(self.path)))

    def _batches(self, looks: Iterator[tuple[Snapshot, bool]]) -> Iterator["Batch"]:
        source = self._source
        increments = Increments()
        for snapshot, is_last in looks:
            new = increments.take(snapshot, is_last)
            if new is not None:
                yield Batch(new, Run(source.later(snapshot)))


class Batch(TableMethods):
    """The rows that `Run.follow` has not yielded before, read with the methods of a `Run`."""

    def __init__(self, source: Source, run: Run) -> None:
        super().__init__(source)
        self.run = run
        """The whole run up to these rows, to diagnose or to plot."""

    def __repr__(self) -> str:
        return f"<Batch of {self.run!r}>"


def open_run(path: str | os.PathLike[str], *, progress: Progress | None = None) -> Run:
    """A run as it is at this moment, whether it is live, crashed or finished.

    Nothing is loaded until a method asks for it. For a live run's newer steps, use `follow`.
    A diagnosis, report or export calls `progress(task, fraction_done)` as it goes.
    """
    return Run(Source(open_snapshot(Path(path)), progress))

"""`open_run`, and the `Run` that it returns."""

import os
from pathlib import Path

from sidecar.readers._data.source import Progress, Source
from sidecar.readers._run.diagnosis import DiagnosisMethods
from sidecar.readers._run.export import ExportMethods
from sidecar.readers._run.gradients import GradientMethods
from sidecar.readers._run.tables import TableMethods
from sidecar.store.snapshot import open_snapshot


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


def open_run(path: str | os.PathLike[str], *, progress: Progress | None = None) -> Run:
    """A run as it is at this moment, whether it is live, crashed or finished.

    Nothing is loaded until a method asks for it. Open a live run again to see newer steps.
    A diagnosis, report or export calls `progress(task, fraction_done)` as it goes.
    """
    return Run(Source(open_snapshot(Path(path)), progress))

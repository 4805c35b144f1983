"""What all the methods of `Run` share."""

from __future__ import annotations

import operator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from sidecar.readers._data.select import Integers, Names, Numbers, Where, select, unmatched
from sidecar.readers._data.source import Source
from sidecar.readers._data.steps import only_steps
from sidecar.readers._diagnosis.analyse import analyse
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.terms.errors import UsageError

_ORDER = ("attempt", "model", "step", "rank")


class RunBase:
    """Holds a run's source of rows, and its latest analysis."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._analysed: tuple[Where, Analysis] | None = None

    @property
    def path(self) -> Path:
        """The run's folder, as it was given to `open_run`."""
        return self._source.snapshot.path

    @property
    def state(self) -> str:
        """One of "live", "crashed", "copied" and "finished"."""
        return self._source.snapshot.state

    @property
    def manifest(self) -> dict[str, Any]:
        """The contents of run.json: the command, versions and settings."""
        return self._source.snapshot.manifest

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

    def _table(self, name: str, where: Where, arrow: bool) -> pd.DataFrame | pa.Table:
        """The chosen rows of a table, in order of attempt, model, step and rank."""
        table = self._source.read(name, where)
        self._source.check_names(name, unmatched(where, table))
        # Ranks arrive in any order. The sort is stable, so sites stay in the order of the model.
        table = table.sort_by([(key, "ascending") for key in _ORDER if key in table.column_names])
        return table if arrow else table.to_pandas()

"""The methods that return a stored table, which a `Run` and a `Batch` share."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from sidecar.readers._data.events import about_models
from sidecar.readers._data.select import Names, Numbers, Where, select, unmatched
from sidecar.readers._data.source import Source

_ORDER = ("attempt", "model", "step", "rank")


class Tables:
    """Reads every table but `tensors`."""

    def __init__(self, source: Source) -> None:
        self._source = source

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

    def stats(
        self,
        site: Names | None = None,
        signal: Names | None = None,
        *,
        steps: Numbers | None = None,
        ranks: Numbers | None = None,
        model: Names | None = None,
        attempt: Numbers | None = None,
        arrow: bool = False,
    ) -> pd.DataFrame | pa.Table:
        """Each rank's statistics: a row per step, rank, site, signal, sequence and timestep."""
        where = select(
            site=site, signal=signal, step=steps, rank=ranks, model=model, attempt=attempt
        )
        return self._table("stats", where, arrow)

    def aggregate(
        self,
        site: Names | None = None,
        signal: Names | None = None,
        *,
        steps: Numbers | None = None,
        model: Names | None = None,
        attempt: Numbers | None = None,
        arrow: bool = False,
    ) -> pd.DataFrame | pa.Table:
        """The whole job's statistics, as if one process had trained on every rank's samples."""
        where = select(site=site, signal=signal, step=steps, model=model, attempt=attempt)
        return self._table("aggregate", where, arrow)

    def steps(
        self,
        *,
        steps: Numbers | None = None,
        ranks: Numbers | None = None,
        model: Names | None = None,
        attempt: Numbers | None = None,
        arrow: bool = False,
    ) -> pd.DataFrame | pa.Table:
        """A row per chosen step and rank, which says whether it was stored or dropped."""
        where = select(step=steps, rank=ranks, model=model, attempt=attempt)
        return self._table("steps", where, arrow)

    def metrics(
        self,
        *,
        steps: Numbers | None = None,
        ranks: Numbers | None = None,
        model: Names | None = None,
        attempt: Numbers | None = None,
        arrow: bool = False,
    ) -> pd.DataFrame | pa.Table:
        """The loss and the gradient's norm: a row for every step and rank, chosen or not."""
        where = select(step=steps, rank=ranks, model=model, attempt=attempt)
        return self._table("metrics", where, arrow)

    def incidents(
        self,
        *,
        steps: Numbers | None = None,
        ranks: Numbers | None = None,
        model: Names | None = None,
        attempt: Numbers | None = None,
        arrow: bool = False,
    ) -> pd.DataFrame | pa.Table:
        """A row for each step and rank at which the gradient spiked, or a value was not finite."""
        where = select(step=steps, rank=ranks, model=model, attempt=attempt)
        return self._table("incidents", where, arrow)

    def health(
        self,
        site: Names | None = None,
        measure: Names | None = None,
        *,
        steps: Numbers | None = None,
        ranks: Numbers | None = None,
        model: Names | None = None,
        attempt: Numbers | None = None,
        arrow: bool = False,
    ) -> pd.DataFrame | pa.Table:
        """What the health checks measured: a row per step, rank, site, measure and lag."""
        where = select(
            site=site, measure=measure, step=steps, rank=ranks, model=model, attempt=attempt
        )
        return self._table("health", where, arrow)

    def batches(
        self,
        *,
        steps: Numbers | None = None,
        ranks: Numbers | None = None,
        model: Names | None = None,
        attempt: Numbers | None = None,
        arrow: bool = False,
    ) -> pd.DataFrame | pa.Table:
        """The dataset index of each sample of each stored step and rank, where it is certain."""
        where = select(step=steps, rank=ranks, model=model, attempt=attempt)
        return self._table("batches", where, arrow)

    def events(
        self,
        *,
        steps: Numbers | None = None,
        ranks: Numbers | None = None,
        model: Names | None = None,
        attempt: Numbers | None = None,
        arrow: bool = False,
    ) -> pd.DataFrame | pa.Table:
        """What happened, in order of time. `model` leaves out events about other models."""
        where = select(step=steps, rank=ranks, attempt=attempt)
        table = about_models(self._source.read("events", where), select(model=model))
        table = table.sort_by("time")
        return table if arrow else table.to_pandas()

    def _table(self, name: str, where: Where, arrow: bool) -> pd.DataFrame | pa.Table:
        """The chosen rows of a table, in order of attempt, model, step and rank."""
        table = self._source.read(name, where)
        self._source.check_names(name, unmatched(where, table))
        # Ranks arrive in any order. The sort is stable, so sites stay in the order of the model.
        table = table.sort_by([(key, "ascending") for key in _ORDER if key in table.column_names])
        return table if arrow else table.to_pandas()

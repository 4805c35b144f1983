"""The method of `Run` that copies it to another tool's format."""

from __future__ import annotations

import os
from pathlib import Path

from sidecar.readers._data.select import Names, Numbers, select
from sidecar.readers._export.exporting import Exported, export
from sidecar.readers._run.base import RunBase
from sidecar.terms.signals import split


class ExportMethods(RunBase):
    """Does what `sidecar export` does."""

    def export(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        to: str = "arrow",
        tables: Names = (),
        site: Names | None = None,
        signal: Names | None = None,
        model: Names | None = None,
        attempt: Numbers | None = None,
    ) -> Exported:
        """Copies the run into a new or empty folder, by default RUN-arrow or RUN-tensorboard.

        `to` is "arrow" or "tensorboard". `tables`, `site` and `signal` narrow an Arrow export.
        Print the result for what was written. Its `folder` says where.
        """
        where = select(site=site, signal=signal, model=model, attempt=attempt)
        folder = None if output is None else Path(output)
        return export(self._source, to, folder, where, split(tables))

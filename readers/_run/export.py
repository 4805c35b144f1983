"""The method of `Run` that copies it to another tool's format."""

from __future__ import annotations

import os
from pathlib import Path

from sidecar.readers._data.select import Names, Numbers, select
from sidecar.readers._data.updates import Axis
from sidecar.readers._export.exporting import Exported, ExportOptions, export
from sidecar.readers._run.base import RunBase
from sidecar.terms.signals import split


class ExportMethods(RunBase):
    """Does what `sidecar export` does."""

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
        options = ExportOptions(to, folder, output is None, where, split(tables), follow, axis)
        return export(self._source, options)

    def _default_export(self, to: str) -> Path:
        """RUN-TO, beside the run."""
        run = self.path.resolve() if self.path.name in ("", "..") else self.path
        return run.parent / f"{run.name}-{to}"

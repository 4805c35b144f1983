"""A run on Weights & Biases, where the client's own settings, such as WANDB_MODE, say how."""

import os
import secrets
import shlex
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from sidecar.readers._data.source import Source
from sidecar.readers._export.dashboard import Dashboard, Point, Track, Written, missing_client
from sidecar.readers._export.folder import ExportFolder
from sidecar.terms.errors import UsageError

try:
    import wandb
except ImportError:
    raise missing_client("Weights & Biases", "wandb", "wandb>=0.19.10") from None

# This process only copies a run. Its console, machine and code say nothing about training.
_SETTINGS = {
    "silent": True,
    "console": "off",
    "disable_git": True,
    "disable_code": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class _Note(msgspec.Struct):
    """What was sent of a track."""

    written: Written = Written()
    runs: list[tuple[str, int]] = []
    """The id of each of its online W&B runs, and the first step that that run can still take."""


class WeightsAndBiases(Dashboard):
    """Logs each track to a group of W&B runs, usually of one.

    A run ignores earlier steps, so those go to another. So does each offline export, as syncing an
    id again replaces its history. Ids are random, as that of a deleted run cannot be used again.
    """

    def __init__(self, source: Source, folder: ExportFolder) -> None:
        super().__init__(source, folder)
        self._open: dict[str, Any] = {}
        self._unfinished: dict[Track, _Note] = {}
        """What was logged. It counts as sent only when the client has finished with it."""
        settings = wandb.setup().settings
        self._project = settings.project or "grad-sidecar"
        self._is_offline = settings.mode in ("offline", "dryrun")
        if settings.mode == "disabled":
            raise UsageError("W&B is disabled, and would keep nothing. Set WANDB_MODE=offline")
        self._destination = [settings.base_url, settings.entity, self._project]

    def written(self, track: Track) -> Written:
        return self._note(track).written

    def write(self, track: Track, points: Sequence[Point], written: Written) -> str:
        note = self._unfinished.get(track) or self._note(track)
        if self._is_offline:
            note.runs = [entry for entry in note.runs if entry[0] in self._open]
        able = [entry for entry in note.runs if entry[1] <= points[0].x]
        if able:
            entry = max(able, key=lambda entry: entry[1])
            note.runs.remove(entry)
            run_id = entry[0]
        else:
            run_id = secrets.token_hex(8)
        run = self._open.get(run_id) or self._start(track, run_id, points[0].x)
        for point in points:
            run.log(_row(point, written), step=point.x, commit=True)
        note.written, note.runs = written, [*note.runs, (run_id, points[-1].x + 1)]
        self._unfinished[track] = note
        return os.path.relpath(run.settings.sync_dir) if run.offline else str(run.url)

    def next_step(self) -> str | None:
        if not self._is_offline:
            return None
        return f"wandb sync {shlex.quote(str(self.folder.path / 'wandb'))}/offline-run-*"

    def close(self) -> None:
        for run in self._open.values():
            run.finish()
        for track, note in self._unfinished.items():
            self._remember(
                track, _Note(note.written, self._note(track).runs) if self._is_offline else note
            )

    def _remember(self, track: Track, note: _Note) -> None:
        self.folder.remember(self._key(track), msgspec.to_builtins(note))

    def _key(self, track: Track) -> str:
        return ascii([*self._destination, *track])

    def _note(self, track: Track) -> _Note:
        return msgspec.convert(self.folder.recall(self._key(track)) or {}, _Note)

    def _start(self, track: Track, run_id: str, first_x: int) -> Any:
        """Starts or resumes a W&B run, and leaves any that the user has open as it is."""
        try:
            self._open[run_id] = wandb.init(
                id=run_id,
                name=self.title(track),
                group=self.identify(track),
                project=self._project,
                job_type="gradients",
                dir=self.folder.claim(),
                config={"run": self.source.name, **track._asdict()},
                resume=None if self._is_offline else "allow",
                reinit="create_new",
                settings=wandb.Settings(**_SETTINGS),
            )
        except wandb.Error as error:
            raise UsageError(
                f"Weights & Biases refused the export: {error}\n"
                "Run `wandb login`, or set WANDB_MODE=offline to keep the export on this machine. "
                f"If you deleted this run in W&B, remove {self.folder.path} to export it anew"
            ) from None
        note = self._note(track)
        if not self._is_offline and run_id not in dict(note.runs):
            # After a kill, the next export sends its points again, and W&B ignores those it has.
            self._remember(track, _Note(note.written, [*note.runs, (run_id, first_x)]))
        return self._open[run_id]


def _row(point: Point, written: Written) -> dict[str, Any]:
    row: dict[str, Any] = {"_timestamp": point.time, str(written.axis): point.x}
    for tag, curve in point.curves.items():
        edges = np.arange(len(curve.values) + 1) * curve.stride
        row[tag] = wandb.Histogram(np_histogram=(np.nan_to_num(curve.values), edges))
    return row | point.scalars | point.texts


DASHBOARD = WeightsAndBiases

"""A run as TensorBoard event files: a folder for each attempt, with one file in it.

TensorBoard stops reading a file once its folder has a newer one, so all models share that file.
"""

import os
import shlex
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from sidecar.readers._data.staging import staged
from sidecar.readers._export.dashboard import Dashboard, Point, Track, Written, missing_client

try:
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.text.summary_v2 import text_pb
    from tensorboard.summary.writer.record_writer import RecordWriter
except ImportError:
    raise missing_client("TensorBoard", "tensorboard", "tensorboard>=2.16") from None


class _EventFile(msgspec.Struct):
    """An attempt's file as the last complete write left it."""

    name: str = ""
    size: int = 0
    models: dict[str, Written] = {}


class TensorBoard(Dashboard):
    """Appends to event files. The folder's note says how much of each file counts."""

    def written(self, track: Track) -> Written:
        return self._file(track).models.get(track.model, Written())

    def write(self, track: Track, points: Sequence[Point], written: Written) -> str:
        folder = self.folder.claim() / _folder_name(track)
        folder.mkdir(exist_ok=True)
        file = self._file(track)
        events = [_event(point) for point in points]
        if not file.name:
            file.name = f"events.out.tfevents.{int(points[0].time)}.sidecar"
            events.insert(0, Event(wall_time=points[0].time, file_version="brain.Event:2"))
        path = folder / file.name
        with path.open("ab") as stream:
            stream.truncate(file.size)  # an interrupted export may have left more
            _write_events(stream, events)
        if points[0].x < self.written(track).end:
            _sort_by_step(path)
        file.size, file.models[track.model] = path.stat().st_size, written
        self.folder.remember(_folder_name(track), msgspec.to_builtins(file))
        return str(folder)

    def next_step(self) -> str:
        return f"tensorboard --logdir {shlex.quote(str(self.folder.path))}"

    def _file(self, track: Track) -> _EventFile:
        """The note of the track's file. A file that was deleted or cut short is begun again."""
        name = _folder_name(track)
        file = msgspec.convert(self.folder.recall(name) or {}, _EventFile)
        path = self.folder.path / name / file.name
        if path.is_file() and path.stat().st_size >= file.size:
            return file
        return _EventFile()


def _folder_name(track: Track) -> str:
    return f"attempt-{track.attempt}"


def _write_events(stream: BinaryIO, events: Iterable[Any]) -> None:
    writer = RecordWriter(stream)
    for event in events:
        writer.write(event.SerializeToString())
    stream.flush()
    os.fsync(stream.fileno())


def _sort_by_step(path: Path) -> None:
    """TensorBoard takes an earlier step for a restart, and hides the points after it."""
    events = sorted(LegacyEventFileLoader(str(path)).Load(), key=lambda event: event.step)
    with staged(path) as draft, draft.open("wb") as stream:
        _write_events(stream, events)


def _event(point: Point) -> Any:
    return Event(wall_time=point.time, step=point.x, summary=Summary(value=_values(point)))


def _values(point: Point) -> Iterator[Any]:
    for tag, value in point.scalars.items():
        yield Summary.Value(tag=tag, simple_value=value)
    for tag, curve in point.curves.items():
        # A histogram whose buckets are timesteps: TensorBoard draws it as a ridge per step.
        norms, limits = np.nan_to_num(curve.values), curve.t + curve.stride
        histogram = {
            "min": 0,
            "max": limits[-1],
            "num": norms.sum(),
            "bucket_limit": limits.tolist(),
            "bucket": norms.tolist(),
        }
        yield Summary.Value(tag=tag, histo=histogram)
    for tag, text in point.texts.items():
        # Indented, Markdown leaves the words as they are.
        lines = [part for line in text.splitlines() for part in textwrap.wrap(line, 100)]
        yield from text_pb(tag, textwrap.indent("\n".join(lines), "    ")).value


DASHBOARD = TensorBoard

"""A run as TensorBoard event files: each site's fit and gradient, at every stored step."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import Timeline, attempt_and_step, moments_of
from sidecar.readers._diagnosis.measures.sweep import sweep_models
from sidecar.readers._diagnosis.measures.trace import SiteStep, trace
from sidecar.readers._export.format import Format, Request
from sidecar.terms.errors import UsageError

try:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter
except ImportError:
    raise UsageError(
        "exporting to TensorBoard needs its package: pip install 'grad-sidecar[tensorboard]'"
    ) from None


def _write(request: Request) -> dict[str, int]:
    """Writes a TensorBoard run per attempt, and returns the events in each."""
    source, folder = request.source, request.folder
    written: Counter[str] = Counter()
    writers: dict[str, Any] = {}
    with ExitStack() as files:
        for sweep in sweep_models(source, request.where):
            timeline = sweep.timeline
            times = _times(source, timeline)
            for site, fitted in trace(source, sweep, timeline.usable):
                attempt, step = attempt_and_step(fitted.moment)
                name, when = f"attempt-{attempt}", times.get(fitted.moment, time.time())
                if name not in writers:
                    (folder / name).mkdir()
                    path = folder / name / f"events.out.tfevents.{int(when)}.sidecar"
                    writers[name] = RecordWriter(files.enter_context(path.open("wb")))
                    opening = Event(wall_time=when, file_version="brain.Event:2")
                    writers[name].write(opening.SerializeToString())
                summary = Summary(value=_values(f"{timeline.model}/{site}", fitted))
                event = Event(wall_time=when, step=step, summary=summary)
                writers[name].write(event.SerializeToString())
                written[name] += 1
    if not written:
        raise UsageError("no stored step has a state or reach gradient, so nothing was exported")
    return dict(written)


def _times(source: Source, timeline: Timeline) -> dict[int, float]:
    """When each moment was recorded, in seconds since the epoch."""
    times: dict[int, float] = {}
    for batch in source.scan("steps", timeline.where, ["attempt", "step", "time"]):
        known = batch.drop_null()
        seconds = known["time"].cast("int64").to_numpy() / 1e6
        times.update(zip(moments_of(known).tolist(), seconds.tolist(), strict=True))
    return times


def _values(prefix: str, fitted: SiteStep) -> Iterator[Any]:
    """The scalars and the histogram of a site at one step."""
    scalars = {"decay": fitted.fit.decay, "horizon": fitted.fit.horizon, "norm": fitted.norm}
    for name, value in scalars.items():
        if value is not None:
            yield Summary.Value(tag=f"{prefix}/{name}", simple_value=value)
    if fitted.state is not None and np.isfinite(fitted.norm or 0):
        # A histogram whose buckets are timesteps: TensorBoard draws it as a ridge per step.
        norms, limits = np.nan_to_num(fitted.state.values), fitted.state.t + fitted.state.stride
        histogram = {
            "min": 0,
            "max": limits[-1],
            "num": norms.sum(),
            "bucket_limit": limits.tolist(),
            "bucket": norms.tolist(),
        }
        yield Summary.Value(tag=f"{prefix}/by_timestep", histo=histogram)


FORMAT = Format(_write, item="event", viewer="tensorboard --logdir {folder}")

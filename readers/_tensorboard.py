"""A run as TensorBoard event files: each site's fit and gradient, at every stored step."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from sidecar.readers._analysis import sweep_models
from sidecar.readers._select import Where
from sidecar.readers._source import Source
from sidecar.readers._timeline import Timeline, attempt_and_step, moments_of
from sidecar.readers._trace import Sample, trace
from sidecar.terms.errors import UsageError

try:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter
except ImportError:
    raise UsageError(
        "exporting to TensorBoard needs its package: pip install 'grad-sidecar[tensorboard]'"
    ) from None


def write_tensorboard(source: Source, where: Where, folder: Path) -> dict[str, int]:
    """Writes a TensorBoard run per attempt, and returns the events in each."""
    written: Counter[str] = Counter()
    writers: dict[str, Any] = {}
    with ExitStack() as files:
        for swept in sweep_models(source, where):
            timeline = swept.timeline
            times = _times(source, timeline)
            for site, sample in trace(source, swept, timeline.usable):
                attempt, step = attempt_and_step(sample.moment)
                name, when = f"attempt-{attempt}", times.get(sample.moment, time.time())
                if name not in writers:
                    (folder / name).mkdir()
                    path = folder / name / f"events.out.tfevents.{int(when)}.sidecar"
                    writers[name] = RecordWriter(files.enter_context(path.open("wb")))
                    opening = Event(wall_time=when, file_version="brain.Event:2")
                    writers[name].write(opening.SerializeToString())
                summary = Summary(value=_values(f"{timeline.model}/{site}", sample))
                event = Event(wall_time=when, step=step, summary=summary)
                writers[name].write(event.SerializeToString())
                written[name] += 1
    if not written:
        raise UsageError("no stored step has a state or reach gradient, so nothing was exported")
    return dict(written)


def _times(source: Source, timeline: Timeline) -> dict[int, float]:
    times: dict[int, float] = {}
    for batch in source.scan("steps", timeline.where, ["attempt", "step", "time"]):
        known = batch.drop_null()
        seconds = known["time"].cast("int64").to_numpy() / 1e6
        times.update(zip(moments_of(known).tolist(), seconds.tolist(), strict=True))
    return times


def _values(prefix: str, sample: Sample) -> Iterator[Any]:
    scalars = {"decay": sample.fit.decay, "horizon": sample.fit.horizon, "norm": sample.norm}
    for name, value in scalars.items():
        if value is not None:
            yield Summary.Value(tag=f"{prefix}/{name}", simple_value=value)
    if sample.state is not None and np.isfinite(sample.norm or 0):
        # A histogram whose buckets are timesteps: TensorBoard draws it as a ridge per step.
        norms, limits = np.nan_to_num(sample.state.values), sample.state.t + sample.state.stride
        histogram = {
            "min": 0,
            "max": limits[-1],
            "num": norms.sum(),
            "bucket_limit": limits.tolist(),
            "bucket": norms.tolist(),
        }
        yield Summary.Value(tag=f"{prefix}/by_timestep", histo=histogram)

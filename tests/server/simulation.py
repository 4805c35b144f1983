"""A job of any length in simulated time, through the sidecar's real batches, control and writer.

Steps of which nothing would be stored are jumped over. A rank hears of a change once a second.
"""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np

from sidecar.client.live_settings import SettingsByStep
from sidecar.protocol import notes
from sidecar.protocol.launch import RecordConfig
from sidecar.protocol.messages import Hello
from sidecar.protocol.record import COLUMNS, Block, Record
from sidecar.server import committer
from sidecar.server.batch import BatchBuilder
from sidecar.server.control import Controller
from sidecar.store.writer import Writer


def folder_bytes(path):
    return sum(os.path.getsize(f"{at}/{name}") for at, _, names in os.walk(path) for name in names)


def take(builder, member, note, data=b""):
    frame = notes.decode_frame(notes.encode_frame(note))
    builder.take(member, frame._replace(state=notes.READY), data)


def take_record(builder, member, step, rows, random):
    values = np.zeros((rows, len(COLUMNS)))
    values[:, :2], values[:, 2:6] = (32, 4096), np.exp(random.normal(-8, 2, (rows, 4)))
    block = Block("rnn.l0", "h", 0, rows, 0, rows, 8, is_single=True)
    record = Record("Net", step, builder.now, step, 0, 8 + values.nbytes, (block,))
    header = msgspec.msgpack.encode(record)
    slot = notes.SlotNote("Net", step, builder.now, step, 0, None, record.size, len(header))
    take(builder, member, slot, bytes(8) + values.tobytes() + header)


def simulate(path, max_size, steps, *, step_seconds=0.01, rows=400, ranks=2, each_commit=None):
    """Returns the most bytes that the folder held whenever a file was about to be replaced."""
    config, random, peak = RecordConfig(max_size=max_size), np.random.default_rng(0), 0
    about = msgspec.json.encode({"settings": config}).decode()
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(contextlib.closing(Writer(path)))
        builder = BatchBuilder(writer.replay(), 30, any_job=True)
        clock = SimpleNamespace(monotonic=lambda: builder.now)
        stack.enter_context(mock.patch.object(committer, "time", clock))
        stack.enter_context(mock.patch("os.fsync"))
        publish = writer.folder.publish

        def measure_and_publish(draft, name):
            nonlocal peak
            peak = max(peak, folder_bytes(path) if name == "journal/log" else 0)
            publish(draft, name)

        writer.folder.publish = measure_and_publish
        commits, control = committer.Committer(writer, builder), Controller(builder, writer.folder)
        who = [notes.Identity("job", n, ranks, "h", str(n), "", about) for n in range(ranks)]
        streams = [SimpleNamespace(member=builder.join(x.process, x), is_open=True) for x in who]
        live, step, next_commit = SettingsByStep(config), 0, 0.0
        while step < steps:
            builder.now, now = step * step_seconds, live.at("Net", step)
            for member in (stream.member for stream in streams):
                row = notes.MetricsNote(
                    "Net", step, builder.now, step, 0, *random.random(2).tolist()
                )
                take(builder, member, row)
                if step % now.every == 0:
                    take_record(builder, member, step, rows, random)
            if builder.now >= next_commit or builder.weight >= commits.room:
                hello = Hello(bytes(16), 0, 0, progress={"Net": (step, 1 / step_seconds)})
                for stream in streams:
                    stream.hello, stream.hello_at = hello, builder.now
                control.poll(streams)
                assert commits.commit()
                commits.checkpoint_if_due()
                if builder.now >= next_commit:
                    live.receive(builder.changes)
                    next_commit = builder.now + 1
                if each_commit:
                    each_commit(builder, streams[0].member, step)
            step += now.thinning - step % now.thinning
        commits.finish()
    return max(peak, folder_bytes(path))

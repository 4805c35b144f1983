"""A weakly ordered host may show the sidecar a rank's writes in any order.

x86 never does, so these tests hold back some of the bytes that a real ring_writer wrote.
"""

import contextlib

import msgspec
import numpy as np
import pytest

from sidecar.client.ring_writer import RingWriter
from sidecar.client.stream import OutgoingStream
from sidecar.protocol import notes, ring
from sidecar.protocol.ring import add_checksum, data_checksum
from sidecar.server import rings
from sidecar.server.batch import BatchBuilder
from sidecar.server.streams import IncomingStream
from sidecar.store.replay import Replay
from tests.client.fakes import gradients, make_record


class Ends:
    """A rank's end of a real ring, and the sidecar's."""

    def __init__(self):
        self.ring_writer = RingWriter(1 << 20, bytes(16))
        self.rank = OutgoingStream(
            self.ring_writer, lambda: notes.Identity("j", 0, 1, "", "", "", "{}")
        )
        self.builder, name = (
            BatchBuilder(Replay([]), 30, True),
            ring.stream_name(self.ring_writer.secret),
        )
        self.sidecar = IncomingStream(name, self.builder, rings.attach(name))

    def send(self, step):
        """Commits a record. Returns its payload in the ring, and what lay there before."""
        record, payload = make_record(step, gradients(0, step), tensors=True)
        place = self.rank.open_slot(record, msgspec.msgpack.encode(record), self.rank.settle)
        before, place.payload[:] = bytes(place.payload), payload
        place.commit()
        return place.payload, before

    def read(self):
        """The tables, once all that can be read is read and acknowledged."""
        while self.sidecar.read_ring():
            pass
        self.sidecar.acknowledge()
        self.builder.save_files(lambda name, data: None)
        return Replay(self.builder.batch(last=True)).tables()

    def close(self):
        if self.sidecar.ring is not None:
            self.sidecar.ring.close()
        self.ring_writer.release(remove=True)


@pytest.fixture
def ends():
    with contextlib.closing(Ends()) as made:
        yield made


@pytest.mark.parametrize("late", [slice(None), slice(640, 704)], ids=["stale", "torn"])
def test_a_record_whose_bytes_never_arrive_is_dropped(ends, late):
    ends.send(0)
    ends.read()
    payload, before = ends.send(1)  # where step 0 lay, so that the stale bytes are a valid record
    payload[late] = before[late]
    ends.send(2)
    tables = ends.read()
    assert set(tables["stats"]["step"].to_pylist()) == {0, 2}
    steps = tables["steps"].sort_by("step")
    assert steps["reason"].to_pylist() == [None, "torn", None]


def test_a_record_whose_bytes_arrive_late_is_stored(ends, monkeypatch):
    payload, before = ends.send(0)
    whole, payload[:] = bytes(payload), before
    monkeypatch.setattr(rings.time, "sleep", lambda _: payload.__setitem__(slice(None), whole))
    values = ends.read()["tensors"]["values"][0].as_py()
    assert values == gradients(0, 0)["h"][0].ravel().tolist()


def test_a_torn_file_is_not_saved_and_its_row_says_so(ends):
    note = notes.IncidentNote("Net", 0, 1.0, 0, 0, "spike", 11.0, "full", None, "{}")
    assert ends.rank.add_incident_and_file(note, b"\1" * 1000)
    ends.ring_writer.memory[ends.ring_writer.memory.find(b"\1" * 1000) + 500] = 0
    [row] = ends.read()["incidents"].to_pylist()
    assert (row["file"], row["reason"]) == (None, "not saved: it did not arrive (torn)")


def test_a_frame_that_stays_wrong_ends_the_stream_and_is_counted(ends):
    ends.rank.add_metrics(notes.MetricsNote("Net", 0, 1.0, 0, 0, 1.0, 1.0))
    ends.rank.add_metrics(notes.MetricsNote("Net", 1, 1.0, 0, 0, 1.0, 1.0))
    ends.ring_writer.memory[ring.HEADER_BYTES + ends.ring_writer.head - 6] ^= (
        1  # within its grad_norm
    )
    tables = ends.read()
    assert tables["metrics"]["step"].to_pylist() == [0]
    assert tables["events"]["kind"].to_pylist() == ["rank_joined", "rank_lost", "refused"]


def test_a_frame_from_an_earlier_lap_does_not_pass():
    frame = add_checksum(notes.encode_frame(notes.Close(7)), 100)
    assert add_checksum(frame, 100) == frame != add_checksum(frame, 100 + (2 << 20))


def test_any_stale_cache_line_of_a_large_record_shows():
    chance = np.random.default_rng(0)
    data = bytearray(chance.standard_normal(50_001).tobytes())
    right = data_checksum(memoryview(data))
    for start in [0, len(data) - 64, *(64 * chance.integers(len(data) // 64, size=200))]:
        torn = data.copy()
        torn[start : start + 64] = chance.standard_normal(8).tobytes()
        assert data_checksum(memoryview(torn)) != right

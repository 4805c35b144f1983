"""The sidecar's decisions, without processes."""

import msgspec
import pytest

from sidecar.protocol import notes
from sidecar.protocol.notes import ProtocolError
from sidecar.protocol.record import Block, Record
from sidecar.server import barrier
from sidecar.server.batch import BatchBuilder
from sidecar.server.committer import checkpoint_interval
from sidecar.server.ranks import RankRegistry
from sidecar.store.entries import Sealed
from sidecar.store.replay import Replay
from tests.store.building import usual


def who(rank, process, host="a", generation="0", world_size=2):
    return notes.Identity("job", rank, world_size, host, process, generation, "{}")


@pytest.mark.parametrize(
    ("arrivals", "attempts"),
    [
        ([who(0, "p"), who(1, "q"), who(1, "r"), who(0, "s")], [0, 0, 1, 1]),
        ([who(0, "p"), who(0, "p"), who(1, "q")], [0, 0, 0]),  # a second model
        ([who(0, "p"), who(1, "q", generation="1")], [0, 1]),
        ([who(0, "p"), who(1, "q", host="b", generation="1")], [0, 0]),  # counts are per host
        ([who(0, "p"), who(2, "q", world_size=3), who(0, "r", world_size=3)], [0, 1, 1]),
    ],
)
def test_attempts(arrivals, attempts):
    registry = RankRegistry({}, any_job=False)
    assert [registry.admit(str(n), each).attempt for n, each in enumerate(arrivals)] == attempts


def drop(builder, member, step):
    note = notes.DropNote("Net", step, 1, 1, None, None, None, "why")
    builder.take(member, notes.decode_frame(notes.encode_frame(note)), b"")


def test_no_step_is_booked_twice():
    builder = BatchBuilder(Replay([]), 30, any_job=False)
    first, later, again = (builder.join(name, who(0, "p")) for name in "abc")
    drop(builder, first, 10)
    with pytest.raises(ProtocolError, match="step 10 of Net came after step 10"):
        drop(builder, first, 10)
    drop(builder, later, 20)
    drop(builder, again, 0)
    assert (first.attempt, later.attempt, again.attempt) == (0, 0, 1)


def test_long_names_are_refused_or_count_toward_the_next_checkpoint():
    builder = BatchBuilder(Replay([]), 30, any_job=False)
    member = builder.join("a", who(0, "p"))

    def weight_of(note, data=b""):
        builder.written()
        frame = notes.decode_frame(notes.encode_frame(note))
        builder.take(member, frame._replace(state=notes.READY), data)
        return builder.weight

    def record(step, blocks, size):
        header = msgspec.msgpack.encode(Record("Net", step, 1.0, 0, 0, size, blocks))
        return notes.SlotNote("Net", step, 1.0, 0, 0, None, size, len(header)), bytes(size) + header

    name = "x" * 1000
    assert weight_of(*record(0, (Block(name, "h", 0, 0, 0, 0, 8),) * 1000, 8)) > 10**6
    weight_of(*record(1, (Block(name, "h", 0, 1000, 0, 1000, 8),), 104_008))
    assert builder.batch()[0].entry.reason == "too_large"
    assert weight_of(notes.DropNote("Net", 2, 1, 10_000, None, None, None, name)) > 10**7
    with pytest.raises(ProtocolError, match="long names"):
        weight_of(notes.DropNote("Net", 10**6, 1, 20_000, None, None, None, name))


def test_steps_that_wait_for_a_missing_rank_take_bounded_memory(monkeypatch):
    records = [usual(0, 2, step).entry.record for step in range(10)]
    monkeypatch.setattr(barrier, "_WAITING_BYTES", 4.5 * records[0].size)
    registry = RankRegistry({}, any_job=False)
    steps = barrier.StepBarrier(Replay([]), registry, wait=30)
    registry.admit("a", who(0, "p"))
    assert all(steps.expect(0, record, now=0) for record in records)
    assert list(steps.due(now=1)) == [Sealed(0, "Net", 5)]
    assert not steps.expect(0, records[5], now=1)
    assert list(steps.due(now=31)) == [Sealed(0, "Net", 9)]


def test_a_quiet_week_makes_few_files():
    uptime = files = 0
    while uptime < 7 * 86400:
        uptime, files = uptime + checkpoint_interval(uptime), files + 1
    assert files < 60 and checkpoint_interval(0) == 60

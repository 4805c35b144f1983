"""The ring's bookkeeping, against a plain list."""

import random

import pytest

from sidecar.client.backlog import Backlog
from sidecar.client.describe import event_note
from sidecar.client.ring_writer import RingWriter
from sidecar.protocol import notes


@pytest.fixture
def ring_writer():
    made = RingWriter(1 << 20, bytes(16))
    yield made
    made.release(remove=True)
    made.unmap()


def test_nothing_unacknowledged_is_written_over(ring_writer):
    chance, waiting, refused = random.Random(0), [], 0
    for step in range(5000):
        size = chance.choice([8, 1000, 70_001, 300_000, ring_writer.capacity])
        if (offset := ring_writer.find_room(size)) is None:
            assert waiting, "an empty ring takes whatever fits it"
            refused += 1
        else:
            assert offset % 64 == 0
            slot = notes.SlotNote("Net", step, 1.0, 0, 0, offset, size, 1)
            position = ring_writer.append(notes.encode_frame(slot))
            ring_writer.occupy(position, offset, size)
            ring_writer.view[offset : offset + size] = bytes([step % 251]) * size
            waiting.append((slot, position, ring_writer.head))
        while waiting and chance.random() < 0.4:
            slot, position, end = waiting.pop(0)
            assert ring_writer.frame_at(position).note == slot
            data = ring_writer.memory[slot.offset : slot.offset + slot.size]
            assert data == bytes([slot.step % 251]) * slot.size
            ring_writer.acknowledge(end)
    assert refused > 100 and ring_writer.head > 2 * (
        1 << 18
    )  # it filled, and its notes went around


def test_a_long_absence_takes_little_memory_and_forgets_no_step(ring_writer):
    backlog, steps = Backlog(), range(0, 700_000, 10)
    for step in steps:
        for model in "AB":
            backlog.add(notes.DropNote(model, step, 1, 1, 1.0, 0, 0, "ring_full"))
        if step % 1000 == 0:
            backlog.add(event_note("tick", {}, step))
    assert len(backlog.notes) < 1010 and backlog.steps() == 2 * len(steps)
    assert backlog.flush(ring_writer)
    sent = [frame.note for frame in ring_writer.unacknowledged()]
    for model in "AB":
        drops = [note for note in sent if getattr(note, "model", None) == model]
        assert [d.step + n * d.stride for d in drops for n in range(d.count)] == list(steps)
    *ticks, omitted = [note for note in sent if isinstance(note, notes.EventNote)]
    assert len(ticks) + notes.decode_object(omitted.detail)["count"] == 700


@pytest.mark.parametrize(
    "detail",
    [
        {"model": "Net", "sites": [f"layer{n}" for n in range(50_000)]},
        {"model": "Net", "error": "é" * 10**6},
        {"model": "Net", "error": ValueError("x"), "scale": float("nan")},
    ],
)
def test_any_event_fits_a_frame(detail):
    note = notes.decode_frame(notes.encode_frame(event_note("kind", detail, None))).note
    assert notes.decode_object(note.detail)["model"] == "Net"


def test_a_range_of_drops_stays_within_the_limit_on_names():
    backlog = Backlog()
    for step in range(20_000):
        backlog.add(notes.DropNote("N" * 1000, step, 1, 1, 1.0, 0, 0, "ring_full"))
    ranges = [note for [note] in backlog.notes if note.count > 1]
    assert [note.count for note in ranges] == [16_627, 2373] and backlog.steps() == 20_000

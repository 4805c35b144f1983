"""Whatever bytes come, the codec gives a checked value or a ProtocolError, and nothing else."""

import contextlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from sidecar.protocol import messages, notes
from sidecar.protocol.check import decode_record
from sidecar.protocol.notes import ProtocolError
from sidecar.protocol.record import Block, Values
from sidecar.store.entries import Item, Sealed, Stored
from sidecar.store.replay import Replay
from tests.client.fakes import gradients, make_record

quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)
SECRET = bytes(range(16))
RECORD, PAYLOAD = make_record(3, gradients(0, 3), tensors=True)
SLOT = notes.SlotNote("Net", 3, RECORD.time, 3, 0, 4096, RECORD.size, 100)
NOTES = [
    notes.Identity("job", 1, 2, "host", "host:1:2", "0/29500", "{}"),
    SLOT,
    notes.DropNote("Net", 10, 10, 5, None, None, None, "ring_full"),
    notes.EventNote(1.0, None, "sites", '{"sites": ["<é>"]}'),
    notes.Close(7),
]
REQUESTS = [messages.Hello(SECRET, 1, 0), messages.Part(SECRET, 8, b"frame", 0, b"data")]
REPLIES = [messages.Status(1, 2, 3, 4, True), messages.Refusal("no")]


@st.composite
def mutations(draw, originals):
    data = bytearray(draw(st.sampled_from(originals)))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


def test_round_trips():
    assert [notes.decode_frame(notes.encode_frame(note)).note for note in NOTES] == NOTES
    assert [messages.decode_request(messages.encode(each)) for each in REQUESTS] == REQUESTS
    assert [messages.decode_reply(messages.encode(each)) for each in REPLIES] == REPLIES
    assert decode_record(SLOT, msgspec.msgpack.encode(RECORD)) == RECORD


def test_the_bytes_are_as_documented():
    assert messages.encode(REPLIES[1]) == b"GS\x03\x92\xa7Refusal\xa2no"
    assert notes.decode_frame(b"\x12\0\0\0\x01\x00\x92\xa5Close\x07CRC.").note == notes.Close(7)


@quick
@given(mutations([messages.encode(each) for each in REQUESTS + REPLIES]) | st.binary())
def test_fuzzed_messages(data):
    for decode in (messages.decode_request, messages.decode_reply):
        with contextlib.suppress(ProtocolError):
            message = decode(data)
            assert decode(messages.encode(message)) == message


@quick
@given(mutations([notes.encode_frame(note) for note in NOTES]) | st.binary())
def test_fuzzed_frames(data):
    with contextlib.suppress(ProtocolError):
        note = notes.decode_frame(data).note
        assert notes.decode_frame(notes.encode_frame(note)).note == note


@quick
@given(mutations([msgspec.msgpack.encode(RECORD)]), st.randoms(use_true_random=True), st.booleans())
def test_any_record_that_passes_the_check_becomes_valid_rows(header, random, garbage):
    """One that did not would sit in the journal, and fail every checkpoint for ever."""
    try:
        record = decode_record(SLOT, header)
    except ProtocolError:
        return
    payload = random.randbytes(len(PAYLOAD)) if garbage else PAYLOAD
    both = [Item(Stored(0, 0, 2, record), payload), Item(Stored(0, 1, 2, RECORD), PAYLOAD)]
    tables = Replay([*both, Item(Sealed(0, "Net", 3))]).tables()
    for table in tables.values():
        table.validate(full=True)
    assert tables["steps"].num_rows == 2 and tables["aggregate"].num_rows >= 6


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda block: [replace(block, offset=RECORD.size)], "outside its payload"),
        (lambda block: [replace(block, offset=12)], "outside its payload"),
        (lambda block: [replace(block, first=2**31 - 1)], "out of range"),
        (lambda block: [replace(block, site="x" * 1025)], "longer than 1024"),
        (lambda block: [replace(block, signal="param.w")], "a mask goes with"),
        (lambda block: [replace(block, kind="later")], "unknown kind 'later'"),
        (lambda block: [replace(block, rows=2)], "does not fit"),
        (lambda block: [block, replace(block, first=2, values=None)], "same timestep"),
        (lambda block: [replace(block, sequence=n) for n in range(9)], "more than its payload"),
    ],
)
def test_headers_that_are_refused(change, complaint):
    record = replace(RECORD, blocks=tuple(change(RECORD.blocks[0])))
    with pytest.raises(ProtocolError, match=complaint):
        decode_record(SLOT, msgspec.msgpack.encode(record))


def rows_named(site, rows):
    return (Block(site, "h", 0, rows, 0, rows, 8),), 8 + 104 * rows


def sharing_a_mask(count):
    values = Values("float32", "float32", (1, 10**6, 0), 8, 8)
    return tuple(Block("a", "h", n, 1, 0, 1, 8, values) for n in range(count)), 10**6 + 8


@pytest.mark.parametrize(
    ("layout", "fits"),
    [
        (rows_named("x" * 412, 10**5), True),
        (rows_named("x" * 413, 10**5), False),
        (rows_named("é" * 300, 10**5), False),
        (rows_named("x" * 1024, 60), True),
        (rows_named("x" * 16, 10**7), True),
        (rows_named("x" * 30, 10**7), False),
        (sharing_a_mask(200), False),
    ],
)
def test_a_record_may_not_swell_in_the_tables(layout, fits):
    blocks, size = layout
    header = msgspec.msgpack.encode(replace(RECORD, blocks=blocks, size=size))
    if fits:
        assert decode_record(replace(SLOT, size=size), header).blocks == blocks
    else:
        with pytest.raises(ProtocolError) as caught:
            decode_record(replace(SLOT, size=size), header)
        assert caught.value.kind == "oversized"


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"GS\x02" + messages.encode(REQUESTS[0])[3:], "version"),
        (b"GS\x03" + bytes(messages.MAX_MESSAGE), "oversized"),
        (b"GS\x03\x96\xa5Hello\xc4\x10" + SECRET + b"\x01\x00\xc2" + b"\x91" * 10**5, "malformed"),
        (b"", "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_have_a_kind(data, kind):
    with pytest.raises(ProtocolError) as caught:
        messages.decode_request(data)
    assert caught.value.kind == kind

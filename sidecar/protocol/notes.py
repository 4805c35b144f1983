"""Notes: the steps and events that a rank sends, in order. One link's notes are its stream.

Notes lie end to end in frames, and a note's *position* is the number of bytes before it. Ring and
socket carry the same frames, and one position acknowledges all that lies before it.

A frame is `size` (u32, of the whole frame), `state` (u8), the length of the reason (u8), the note
as MessagePack and, for a slot, room for its data's checksum or the reason why it was abandoned.
Its last 4 bytes are its own checksum, which the ring's writer fills in.
"""

import struct
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from sidecar.terms.incidents import Captured, IncidentKind
from sidecar.terms.reasons import RefusalReason

MAX_FRAME = 128 << 10
MAX_DETAIL = 60 << 10
MAX_NAME = 1024
MAX_RECORD = 1 << 30
MAX_HEADER = 16 << 20
MAX_FILE = 256 << 20
MAX_MODELS = 1024
MAX_DROPS = 1 << 16
MAX_DROP_NAMES = 16 << 20
MAX_STRIDE = 1 << 40
MAX_WORLD = 1 << 20
MAX_STEP = 1 << 62
REASON_BYTES = 200

OPEN, READY, ABANDONED = range(3)
PREFIX = struct.Struct("<IBB")
STATE_AT = 4
CHECKSUM = struct.Struct("<I")
_SLOT_TAIL = REASON_BYTES + CHECKSUM.size

Name = Annotated[str, Meta(max_length=MAX_NAME)]
Count = Annotated[int, Meta(ge=0, le=MAX_STEP)]
Time = Annotated[float, Meta(ge=0, le=9e9)]  # pandas' nanoseconds end in 2262

_T = TypeVar("_T")


class ProtocolError(Exception):
    """The peer broke the protocol. The sidecar counts these errors by `kind`."""

    def __init__(self, message: str, kind: RefusalReason = RefusalReason.MALFORMED) -> None:
        super().__init__(message[:500])
        self.kind = kind


class _Note(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Encoded as an array of the class's name and its fields."""


class Identity(_Note, frozen=True):
    """Which rank of which job a stream is from. It comes before any step or event."""

    job: Name
    rank: Annotated[int, Meta(ge=0, lt=MAX_WORLD)]
    world_size: Annotated[int, Meta(ge=1, le=MAX_WORLD)]
    host: Name
    process: Name
    generation: Name
    """The same for the ranks of one host that were started together."""
    about: str
    """A JSON object for run.json: command, settings and versions."""


class SlotNote(_Note, frozen=True):
    """Announces a record, and says where its data is: the payload, followed by the header."""

    model: Name
    step: Count
    time: Time
    update: Count
    micro: Count
    offset: Count | None
    """In the ring. None if the record is too large for it, and comes by the socket."""
    size: Annotated[int, Meta(ge=8, le=MAX_RECORD)]
    header_size: Annotated[int, Meta(ge=1, le=MAX_HEADER)]


class DropNote(_Note, frozen=True):
    """`count` dropped steps, `stride` apart. A range has no time, update or micro."""

    model: Name
    step: Count
    stride: Annotated[int, Meta(ge=1, le=MAX_STRIDE)]
    count: Annotated[int, Meta(ge=1, le=MAX_DROPS)]
    time: Time | None
    update: Count | None
    micro: Count | None
    reason: Name

    @property
    def repeated(self) -> int:
        """Bytes of names in the rows that it becomes."""
        return self.count * len((self.model + self.reason).encode())


class EventNote(_Note, frozen=True):
    """An event. `detail` is a JSON object."""

    time: Time
    step: Count | None
    kind: Name
    detail: str


class MetricsNote(_Note, frozen=True):
    """One row of `metrics`. NaN and infinity are values."""

    model: Name
    step: Count
    time: Time
    update: Count
    micro: Count
    loss: float | None
    grad_norm: float | None


class IncidentNote(_Note, frozen=True):
    """One row of `incidents`. Its data, if it has any, is the file to save."""

    model: Name
    step: Count
    time: Time
    update: Count
    micro: Count
    kind: IncidentKind
    factor: float | None
    captured: Captured
    reason: Name | None
    detail: str
    """A JSON object."""
    size: Annotated[int, Meta(ge=0, le=MAX_FILE)] = 0
    offset: Count | None = None
    """In the ring. None if the file comes by the socket."""
    checksum: Count = 0
    """The file's checksum, if it is in the ring."""


class Subgroup(_Note, frozen=True):
    """Only so many ranks share a model, and each of them says so before the model's first step."""

    model: Name
    size: Annotated[int, Meta(ge=1, le=MAX_WORLD)]


class Close(_Note, frozen=True):
    """The last note."""

    chosen: Count
    """The rank's own count of its steps, against which `sidecar verify` checks the run."""
    metrics: Count = 0
    incidents: Count = 0
    """The rows that it was given for each table, whether sent or counted as omitted."""


Note = Identity | SlotNote | DropNote | EventNote | MetricsNote | IncidentNote | Subgroup | Close
_decoder = msgspec.msgpack.Decoder(Note)
_object_decoder = msgspec.json.Decoder(dict[str, Any])


class FramedNote(NamedTuple):
    """A decoded frame: its note, its state, and the bytes that it was read from."""

    note: Note
    state: int
    reason: str
    """Why a slot was abandoned."""
    raw: bytes
    checksum: int = 0
    """The checksum of its data, if that is in a ring."""

    @property
    def data_size(self) -> int:
        """Bytes that go with the note."""
        if isinstance(self.note, SlotNote) and self.state == READY:
            return self.note.size + self.note.header_size
        return self.note.size if isinstance(self.note, IncidentNote) else 0

    @property
    def data_offset(self) -> int | None:
        """Where its data lies in the ring. None if it has none, or that comes by the socket."""
        return self.note.offset if isinstance(self.note, SlotNote | IncidentNote) else None


def encode_frame(note: Note) -> bytes:
    """A note as a frame. A slot's frame starts open, and any other is ready."""
    body, state = msgspec.msgpack.encode(note), READY
    if isinstance(note, SlotNote):
        body, state = body + bytes(REASON_BYTES), OPEN
    return (
        PREFIX.pack(PREFIX.size + len(body) + CHECKSUM.size, state, 0) + body + bytes(CHECKSUM.size)
    )


def ready_frame(frame: bytes, checksum: int) -> bytes:
    """An open slot's frame, once its data is in place."""
    body = frame[PREFIX.size : -_SLOT_TAIL] + CHECKSUM.pack(checksum).ljust(_SLOT_TAIL, b"\0")
    return PREFIX.pack(len(frame), READY, 0) + body


def abandoned_frame(frame: bytes, reason: bytes) -> bytes:
    """An open slot's frame, once it is given up."""
    body = frame[PREFIX.size : -_SLOT_TAIL] + reason.ljust(_SLOT_TAIL, b"\0")
    return PREFIX.pack(len(frame), ABANDONED, len(reason)) + body


def decode_frame(raw: bytes) -> FramedNote:
    """Decodes one whole frame. Raises ProtocolError for any other bytes."""
    if not PREFIX.size < len(raw) <= MAX_FRAME:
        raise ProtocolError(f"a frame of {len(raw)} bytes")
    size, state, reason_length = PREFIX.unpack_from(raw)
    if size != len(raw) or state > ABANDONED:
        raise ProtocolError("a frame with a wrong size or state")
    end = len(raw) - CHECKSUM.size
    if not raw.startswith(b"\xa8SlotNote", PREFIX.size + 1):
        note = decode_with(_decoder, raw[PREFIX.size : end])
        return FramedNote(
            note, state, "", raw, note.checksum if isinstance(note, IncidentNote) else 0
        )
    end = max(0, end - REASON_BYTES)
    note = decode_with(_decoder, raw[PREFIX.size : end])
    reason = raw[end : end + reason_length].decode(errors="ignore")
    return FramedNote(note, state, reason, raw, CHECKSUM.unpack_from(raw, end)[0])


def not_saved(reason: str | None, why: str) -> str:
    """An incident's `reason`, followed by why its file is missing."""
    return "; ".join(filter(None, (reason, f"not saved: {why}")))[-MAX_NAME:]


def decode_object(text: str) -> dict[str, Any]:
    """Decodes a JSON object from a peer. Raises ProtocolError for anything else."""
    return decode_with(_object_decoder, text)


def decode_with(decoder: "msgspec.msgpack.Decoder[_T] | msgspec.json.Decoder[_T]", data: Any) -> _T:
    """Decodes a peer's data, and turns every way in which that can fail into ProtocolError."""
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError, OverflowError) as error:
        raise ProtocolError(str(error)) from None

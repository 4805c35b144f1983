"""What crosses the socket: one ZeroMQ frame of `GS`, a version byte, and MessagePack.

ZeroMQ may lose any message, so none of them matters alone. A rank says Hello every second; the
Status that answers it tells what arrived, and the rank sends again from there.
"""

from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta

from sidecar.protocol.control import Change
from sidecar.protocol.notes import Count, Name, ProtocolError, decode_with
from sidecar.terms.reasons import RefusalReason

VERSION = 3
CHUNK = 256 << 10
MAX_MESSAGE = 1 << 20
HEARTBEAT = 1.0
_PREFIX_BYTES = 3

Secret = Annotated[bytes, Meta(min_length=16, max_length=16)]


class _Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Encoded as an array of the class's name and its fields."""


class Hello(_Message, frozen=True):
    """A rank's heartbeat. It names its stream, and the position that it knows to be durable."""

    stream: Secret
    serial: Count
    acked: Count
    urgent: bool = False
    """The rank waits, or soon will: commit now."""
    progress: dict[Name, tuple[Count, Annotated[float, Meta(ge=0, le=1e9)]]] = {}
    """Each model's step, and its steps a second."""
    change: Count = 0
    """The serial of the newest `Change` that the rank has."""
    was_late: bool = False
    """That change came after its first step had begun."""


class Part(_Message, frozen=True):
    """A frame, and its data from `offset` on."""

    stream: Secret
    position: Count
    frame: bytes
    offset: Count
    data: bytes


class Frames(_Message, frozen=True):
    """Consecutive frames that have no data, such as many steps' metrics."""

    stream: Secret
    position: Count
    frames: list[bytes]

    def parts(self) -> Iterator[Part]:
        """The same, with one message for each frame."""
        position = self.position
        for frame in self.frames:
            yield Part(self.stream, position, frame, 0, b"")
            position += len(frame)


class Ending(_Message, frozen=True):
    """From `sidecar run`: its command has failed, or is being stopped. Sent until answered."""

    host: Name
    processes: list[Name]
    """Its ranks, as their `Identity` names them."""
    is_stopped: bool
    """The command got SIGTERM, as from a scheduler."""
    status: Annotated[int, Meta(ge=-64, le=255)] | None = None
    """Negative for a signal. None while the command still runs."""


class Status(_Message, frozen=True):
    """The sidecar's account of one stream: what it has received, and what is durable."""

    serial: Count
    """The serial of the Hello that this answers, or 0."""
    position: Count
    offset: Count
    """With `position`, the Part that the sidecar wants next."""
    acked: Count
    """All before this position is durable."""
    mapped: bool
    """The sidecar reads the ring itself."""
    write_error: str = ""
    """Why the sidecar cannot write, and so takes nothing for now."""
    changes: list[Change] = []
    """The latest changes of settings, oldest first. Empty if the rank has them."""


class Refusal(_Message, frozen=True):
    """The sidecar will take nothing from this stream."""

    reason: str


ToSidecar = Hello | Part | Frames | Ending
_requests = msgspec.msgpack.Decoder(ToSidecar)
_replies = msgspec.msgpack.Decoder(Status | Refusal)


def encode(message: ToSidecar | Status | Refusal) -> bytes:
    return b"GS" + bytes([VERSION]) + msgspec.msgpack.encode(message)


def decode_request(data: bytes) -> ToSidecar:
    """Decodes a message from a rank. Raises ProtocolError for any other bytes."""
    request: ToSidecar = decode_with(_requests, _body(data))
    return request


def decode_reply(data: bytes) -> Status | Refusal:
    """Decodes a message from the sidecar. Raises ProtocolError for any other bytes."""
    reply: Status | Refusal = decode_with(_replies, _body(data))
    return reply


def _body(data: bytes) -> memoryview:
    """The MessagePack in a message, once its size, prefix and version are checked."""
    if len(data) > MAX_MESSAGE:
        raise ProtocolError(
            f"{len(data)} bytes, where the limit is {MAX_MESSAGE}", RefusalReason.OVERSIZED
        )
    if len(data) < _PREFIX_BYTES or not data.startswith(b"GS"):
        raise ProtocolError("not a grad-sidecar message")
    if data[2] != VERSION:
        raise ProtocolError(
            f"the ranks and their sidecar are different releases, with protocol versions {data[2]} "
            f"and {VERSION}. Install the same grad-sidecar on every host",
            RefusalReason.VERSION,
        )
    return memoryview(data)[_PREFIX_BYTES:]

"""What crosses the socket: one ZeroMQ frame of `GS`, a version byte, and MessagePack.

ZeroMQ may lose any message, so none of them matters alone. A rank says Hello every second; the
Status that answers it tells what arrived, and the rank sends again from there.
"""

from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta

from sidecar.protocol.notes import Count, ProtocolError, decode_with
from sidecar.terms.reasons import RefusalReason

VERSION = 2
OLDEST_VERSION = 1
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


class Status(_Message, frozen=True):
    """The sidecar's account of one stream: what it has received, and what is durable."""

    serial: Count
    """That of the Hello which this answers, or 0."""
    position: Count
    offset: Count
    """With `position`, the Part that the sidecar wants next."""
    acked: Count
    """All before this position is durable."""
    mapped: bool
    """The sidecar reads the ring itself."""
    trouble: str = ""
    """Why it takes nothing for now."""


class Refusal(_Message, frozen=True):
    """The sidecar will take nothing from this stream."""

    reason: str


Request = Hello | Part | Frames
_requests = msgspec.msgpack.Decoder(Request)
_replies = msgspec.msgpack.Decoder(Status | Refusal)


def encode(message: Request | Status | Refusal, version: int = VERSION) -> bytes:
    return b"GS" + bytes([version]) + msgspec.msgpack.encode(message)


def reply_version(data: bytes) -> int:
    """The version in which to answer a message: its own, or else the one that all can read."""
    return VERSION if data[2:_PREFIX_BYTES] == bytes([VERSION]) else OLDEST_VERSION


def decode_request(data: bytes) -> Request:
    """Decodes a message from a rank. Raises ProtocolError for any other bytes."""
    request: Request = decode_with(_requests, _body(data))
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
    if not OLDEST_VERSION <= data[2] <= VERSION:
        raise ProtocolError(
            f"protocol version {data[2]} was sent to a peer that speaks version {VERSION}. "
            "Install the same grad-sidecar on every host",
            RefusalReason.VERSION,
        )
    return memoryview(data)[_PREFIX_BYTES:]

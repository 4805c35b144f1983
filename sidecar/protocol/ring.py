"""The layout of a ring: a header page, a circular buffer of notes, and room for records' data.

The rank writes everything but `acked`, and holds a `lockf` lock on the file while it lives. It
moves `head` only past whole frames, and sets a slot's state only once the data is in place, so the
sidecar can read what a dead rank left.

On a weakly ordered host, such as aarch64, another process may see those writes in another order.
Python has no memory barrier, so frames and their data carry checksums, which the sidecar checks.

The file is named by a hash of the stream's secret: a peer cannot name a path, nor claim a ring that
it merely saw listed.
"""

import hashlib
import os
import struct
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

from sidecar.protocol.notes import (
    CHECKSUM,
    MAX_FRAME,
    PREFIX,
    FramedNote,
    ProtocolError,
    decode_frame,
)

MAGIC = b"GSRING\x00\x03"
HEADER = struct.Struct("<8s16sQ")  # magic, tag of the destination, bytes of notes
HEADER_BYTES = 4096
# Indices of 8-byte words, each on a cache line of its own and stored in one instruction.
HEAD, ACKED, BEAT = 8, 16, 24
KEPT_FOR_RECOVERY = 7 * 24 * 3600
"""Seconds for which a dead rank's ring is kept, if its sidecar could not write what it holds."""
_USUAL_FRAME = 512  # most frames take one read
_FOLDED_FROM = 64 << 10
_FOLD_WORDS = 1021  # a prime, so that equal rows of a tensor do not fall on each other


def ring_folder() -> Path:
    """Where ring files lie: in shared memory, if this system has it."""
    return Path("/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir())


def ring_prefix() -> str:
    """How the names of this user's ring files begin."""
    return f"grad-sidecar-{os.getuid()}-ring-"


def ring_path(name: str) -> Path:
    return ring_folder() / (ring_prefix() + name)


def stream_name(secret: bytes) -> str:
    """A stream's public name, from which its secret cannot be derived."""
    return hashlib.sha256(secret).hexdigest()[:32]


def read_frame(read: Callable[[int, int], bytes], notes_bytes: int, position: int) -> FramedNote:
    """The frame at a position. `read(offset, size)` gives bytes of the ring."""

    def around(size: int) -> bytes:
        start = position % notes_bytes
        first = min(size, notes_bytes - start)
        data = read(HEADER_BYTES + start, first)
        return data if first == size else data + read(HEADER_BYTES, size - first)

    raw = around(_USUAL_FRAME)
    if len(raw) < PREFIX.size or (size := PREFIX.unpack_from(raw)[0]) > MAX_FRAME:
        raise ProtocolError("a damaged ring")
    return decode_frame(raw[:size] if size <= len(raw) else around(size))


def add_checksum(frame: bytes, position: int) -> bytes:
    """A frame with the checksum that it has at this position. One from an earlier lap differs."""
    body = frame[: -CHECKSUM.size]
    return body + CHECKSUM.pack(zlib.crc32(body, position & 0xFFFFFFFF))


def data_checksum(data: bytes | memoryview) -> int:
    """The CRC-32 of a record or a file. Large data is first folded, which is faster."""
    if len(data) < _FOLDED_FROM:
        return zlib.crc32(data)
    import numpy as np  # here, so that `sidecar run` starts without it

    rows = len(data) // (8 * _FOLD_WORDS)
    words = np.frombuffer(data, "<u8", rows * _FOLD_WORDS).reshape(rows, _FOLD_WORDS)
    return zlib.crc32(data[words.nbytes :], zlib.crc32(words.sum(axis=0).tobytes()))

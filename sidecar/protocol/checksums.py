"""The checksums by which a sidecar knows that what it read from a ring is whole and fresh.

On a weakly ordered host, such as aarch64, another process may see a rank's writes in another order
than they were made: a slot's state before its data, or the ring's head before its frame. Python
has no memory barrier, so the reader checks instead. A frame's checksum starts from its position,
which the frame that lay there a lap earlier cannot match.
"""

import zlib

from sidecar.protocol.notes import CHECKED, CHECKSUM, PREFIX

_FOLDED_FROM = 64 << 10
_FOLD_WORDS = 1021  # a prime, so that equal rows of a tensor do not fall on each other


def add_checksum(frame: bytes, position: int) -> bytes:
    """A frame from `encode_frame`, as it lies at this position of a ring."""
    size, state, reason_length = PREFIX.unpack_from(frame)
    prefix = PREFIX.pack((size + CHECKSUM.size) | CHECKED, state, reason_length)
    body = prefix + frame[PREFIX.size :]
    return body + CHECKSUM.pack(zlib.crc32(body, position & 0xFFFFFFFF))


def has_right_checksum(frame: bytes, position: int) -> bool:
    """Whether these bytes are what `add_checksum` gave for this position."""
    body, stated = frame[: -CHECKSUM.size], frame[-CHECKSUM.size :]
    return stated == CHECKSUM.pack(zlib.crc32(body, position & 0xFFFFFFFF))


def data_checksum(data: bytes | memoryview) -> int:
    """The CRC-32 of a record or a file. Large data is first folded, which is faster."""
    if len(data) < _FOLDED_FROM:
        return zlib.crc32(data)
    import numpy as np  # here, so that `sidecar run` starts without it

    rows = len(data) // (8 * _FOLD_WORDS)
    words = np.frombuffer(data, "<u8", rows * _FOLD_WORDS).reshape(rows, _FOLD_WORDS)
    return zlib.crc32(data[words.nbytes :], zlib.crc32(words.sum(axis=0).tobytes()))

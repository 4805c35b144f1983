"""Encodes and decodes the journal, a write-ahead log of batches. Each is read whole or skipped.

A batch is a 24-byte header, the entries as MessagePack, and the payloads of the records among
them, each padded to 8 bytes. Its CRC is seeded with the batch's file offset, so neither zeros
nor a copy of another batch can pass for one.
"""

import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from sidecar.protocol.folder import JOURNAL, read_replaced
from sidecar.store.entries import Bytes, Checkpoint, Entry, Item, Stored
from sidecar.terms.errors import UsageError

_MAGIC = b"GSJ1"
_HEADER = struct.Struct("<4sIQQ")  # magic, CRC of all after it, bytes of entries, bytes of body
_CHECKED_FROM = 8
_decoder = msgspec.msgpack.Decoder(list[Entry])


class Contents(NamedTuple):
    """What was read from a journal, and how many bytes could not be."""

    items: list[Item]
    damaged: int
    """Unreadable bytes before the last good batch. These mean corruption, not a crash."""
    torn: int
    """Unreadable bytes after the last good batch: a write that is under way, or was cut short."""


def read_journal(path: Path) -> tuple[Checkpoint, Contents]:
    """Reads a run's journal. Safe on a live run, as the file is only appended to or replaced."""
    hint = "The Parquet files in the table folders still open as they are"
    try:
        contents = decode(read_replaced(path / JOURNAL))
    except FileNotFoundError:
        raise UsageError(f"{path / JOURNAL} is missing: copy a run whole. {hint}") from None
    if not contents.items or not isinstance(contents.items[0].entry, Checkpoint):
        raise UsageError(f"{path / JOURNAL} is damaged at its start. {hint}")
    return contents.items[0].entry, contents


def encode_batch(items: Sequence[Item], offset: int) -> list[Bytes]:
    """The pieces of a batch that will be written at `offset`."""
    entries = msgspec.msgpack.encode([item.entry for item in items])
    body: list[Bytes] = []
    for piece in (entries, *(item.payload for item in items if item.payload)):
        body.append(piece)
        if padding := -len(piece) % 8:
            body.append(bytes(padding))
    sizes = len(entries), sum(map(len, body))
    crc = zlib.crc32(_HEADER.pack(_MAGIC, 0, *sizes)[_CHECKED_FROM:], offset & 0xFFFFFFFF)
    for piece in body:
        crc = zlib.crc32(piece, crc)
    return [_HEADER.pack(_MAGIC, crc, *sizes), *body]


def decode(data: bytes) -> Contents:
    """Decodes every intact batch. After a damaged one, resumes at the next magic number."""
    view = memoryview(data)
    items: list[Item] = []
    offset = good_end = damaged = 0
    while 0 <= offset < len(data):
        batch = _decode_batch(view, offset)
        if batch is None:
            offset = data.find(_MAGIC, offset + 1)
            continue
        damaged += offset - good_end
        items += batch[0]
        offset = good_end = batch[1]
    return Contents(items, damaged, len(data) - good_end)


def _decode_batch(view: memoryview, offset: int) -> tuple[list[Item], int] | None:
    """The items of the batch at `offset`, and where it ends. None if it is not whole."""
    start = offset + _HEADER.size
    if start > len(view):
        return None
    magic, crc, entry_bytes, body_bytes = _HEADER.unpack_from(view, offset)
    end = start + body_bytes
    if magic != _MAGIC or entry_bytes > body_bytes or end > len(view):
        return None
    if zlib.crc32(view[offset + _CHECKED_FROM : end], offset & 0xFFFFFFFF) != crc:
        return None
    try:
        entries = _decoder.decode(view[start : start + entry_bytes])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    items = []
    at = start + _padded(entry_bytes)
    for entry in entries:
        size = entry.record.size if isinstance(entry, Stored) else 0
        items.append(Item(entry, view[at : at + size]))
        at += _padded(size)
    return (items, end) if at == end else None


def _padded(size: int) -> int:
    return size + -size % 8

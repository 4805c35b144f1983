"""What the journal holds. Part of the format: fields may be added at the end, with defaults."""

from typing import NamedTuple

import msgspec

from sidecar.protocol.record import Record

Bytes = bytes | bytearray | memoryview


class _Entry(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Encoded as an array of the class's name and its fields."""


class Stored(_Entry, frozen=True):
    """A record. Its payload follows the batch's header."""

    attempt: int
    rank: int
    world_size: int
    record: Record
    late: bool = False
    """Its step was sealed before it came, so it is in no aggregate."""
    carried: bool = False
    """Its own rows are in a file already; it waits here for its step to be sealed."""


class Dropped(_Entry, frozen=True):
    """`count` dropped steps, `stride` apart."""

    attempt: int
    rank: int
    world_size: int
    model: str
    step: int
    stride: int
    count: int
    time: float | None
    update: int | None
    micro: int | None
    reason: str


class Event(_Entry, frozen=True):
    """One row of `events`. `detail` is a JSON object."""

    time: float
    attempt: int | None
    rank: int | None
    step: int | None
    kind: str
    detail: str


class MetricsRow(_Entry, frozen=True):
    """One row of `metrics`."""

    attempt: int
    rank: int
    model: str
    step: int
    time: float
    update: int
    micro: int
    loss: float | None
    grad_norm: float | None


class IncidentRow(_Entry, frozen=True):
    """One row of `incidents`. `detail` is a JSON object."""

    attempt: int
    rank: int
    model: str
    step: int
    time: float
    update: int
    micro: int
    kind: str
    factor: float | None
    captured: str
    reason: str | None
    detail: str
    file: str | None = None


class Sealed(_Entry, frozen=True):
    """A model's steps up to this one are aggregated over the records that came before."""

    attempt: int
    model: str
    step: int


class State(_Entry, frozen=True):
    """Something that the sidecar must remember. The latest value of a key holds."""

    key: str
    value: bytes


class File(msgspec.Struct, frozen=True, array_like=True):
    """A finished Parquet file."""

    table: str
    name: str
    rows: int
    size: int
    crc: int
    first_step: int | None
    last_step: int | None


class Checkpoint(_Entry, frozen=True):
    """A journal's first entry: the files that hold every row from before it."""

    number: int
    files: tuple[File, ...]
    finished: bool


Entry = Stored | Dropped | Event | MetricsRow | IncidentRow | Sealed | State | Checkpoint


class Item(NamedTuple):
    """An entry, with its payload if it is a record."""

    entry: Entry
    payload: Bytes = b""


class RecordItem(NamedTuple):
    """An item that is known to be a record."""

    entry: Stored
    payload: Bytes

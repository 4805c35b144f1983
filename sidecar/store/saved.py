"""The files under saved/, each of which holds an incident's inputs and weights.

A file is durable before the journal takes its row. The journal's state keeps its size and CRC-32.
"""

import hashlib
import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from sidecar.store.entries import Bytes, IncidentRow, Item, State

SAVED = "saved"


class SavedFile(NamedTuple):
    """A file as the journal lists it. Its name is its path within the run."""

    name: str
    size: int
    crc: int


def saved_name(row: IncidentRow, stream: str, position: int) -> str:
    """The path of an incident's file within the run. A note that is sent again gets the same."""
    model = re.sub(r"[^A-Za-z0-9_]+", "_", row.model)[:60]
    unique = hashlib.sha256(f"{stream}/{position}".encode()).hexdigest()[:8]
    return f"{SAVED}/{model}-step{row.step}-rank{row.rank}-{row.kind}-{unique}.safetensors"


def listing(name: str, data: Bytes) -> State:
    """The journal entry that lists a saved file."""
    return State(name, msgspec.msgpack.encode((len(data), zlib.crc32(data))))


def listed(items: Iterable[Item]) -> list[SavedFile]:
    """The files that a journal lists."""
    return [
        SavedFile(entry.key, *msgspec.msgpack.decode(entry.value, type=tuple[int, int]))
        for entry, _ in items
        if isinstance(entry, State) and entry.key.startswith(f"{SAVED}/")
    ]

"""A rank's notes in order: in the ring, or waiting for room in it. Safe to call from any thread."""

import mmap
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from sidecar.client.backlog import Backlog
from sidecar.client.reporting import clean
from sidecar.client.ring_writer import INCIDENT_SHARE, METRICS_SHARE, RingWriter
from sidecar.protocol import notes
from sidecar.protocol.record import Record
from sidecar.protocol.ring import data_checksum
from sidecar.terms.reasons import DropReason

_WAITING_INCIDENTS = 1000  # beyond these, they are only counted


class Slot(NamedTuple):
    """Room for one record's payload. Fill it and commit, or abandon it."""

    payload: memoryview
    in_ring: bool
    settle: Callable[[str | None], None]

    def commit(self) -> None:
        """Says that the payload is complete and will not change, so the sidecar may read it."""
        self.settle(None)

    def abandon(self, reason: str) -> None:
        """Gives the slot up. Its step counts as dropped for this reason."""
        self.settle(reason)


class _OpenSlot(NamedTuple):
    record: Record
    frame: bytes
    span: slice | None
    """Its data, if that is in the ring."""
    thread: int


class OutgoingStream:
    """Puts one link's notes in order, keeps its open slots, and counts its steps and rows."""

    def __init__(self, ring_writer: RingWriter, identify: Callable[[], notes.Identity]) -> None:
        self.identity: notes.Identity | None = None
        self.chosen = 0
        """The steps handed over so far, whether stored or dropped."""
        self.ended = False
        self._ring_writer, self._identify = ring_writer, identify
        self._lock = threading.RLock()
        self._backlog = Backlog()
        self._open: dict[int, _OpenSlot] = {}
        self._committed = 0
        self._rows: Counter[str] = Counter()

    def add(
        self, note: notes.DropNote | notes.EventNote | notes.Subgroup, *, hold: bool = False
    ) -> None:
        """Appends a note. With `hold`, it waits until a later note fixes the rank's identity."""
        with self._lock:
            if not self.ended:
                self._backlog.add(note)
                if isinstance(note, notes.DropNote):
                    self.chosen += 1
                if not hold:
                    self._identify_and_flush()

    def add_metrics(self, note: notes.MetricsNote) -> bool:
        """Appends a row of `metrics` if the ring has room to spare. Returns whether it had."""
        frame = notes.encode_frame(note)
        with self._lock:
            if self.ended:
                return False
            backlog = self._backlog
            if not self.identity or backlog.notes or backlog.incidents or backlog.gaps:
                self._identify_and_flush()
            if self._ring_writer.append(frame, METRICS_SHARE) is None:
                return False
            self._rows["metrics"] += 1
            return True

    def omit(self, table: str, model: str, step: int) -> None:
        """Counts a row for which there was no room."""
        with self._lock:
            if not self.ended:
                self._rows[table] += 1
                self._backlog.omit(table, model, step)

    def add_incident(self, note: notes.IncidentNote, why_no_file: str = "") -> None:
        """Appends a row of `incidents` that has no file. It goes ahead of all else that waits."""
        if why_no_file:
            note = replace(note, reason=notes.not_saved(note.reason, why_no_file))
        with self._lock:
            if len(self._backlog.incidents) >= _WAITING_INCIDENTS:
                self.omit("incidents", note.model, note.step)
            elif not self.ended:
                self._backlog.incidents.append(notes.encode_frame(note))
                self._rows["incidents"] += 1
                self._identify_and_flush()

    def add_incident_and_file(self, note: notes.IncidentNote, file: bytes) -> bool:
        """Appends a row of `incidents` with its file, if there is room. Returns whether it did."""
        ring_writer, size = self._ring_writer, len(file)
        with self._lock:
            if self.ended:
                return False
            self._identify_and_flush()
            note = replace(note, size=size)
            # In the ring, a file outlives the rank. It must leave room for records, though.
            offset = ring_writer.find_room(size) if 2 * size <= ring_writer.capacity else None
            if offset is not None:
                ring_writer.view[offset : offset + size] = file
                note = replace(note, offset=offset, checksum=data_checksum(memoryview(file)))
            elif not ring_writer.has_room_outside(size):
                return False
            frame = notes.encode_frame(note)
            if not ring_writer.has_room(len(frame), INCIDENT_SHARE):
                return False
            if offset is None:  # first, as the sender may send the frame at once
                ring_writer.outside[ring_writer.head] = file
            else:
                ring_writer.occupy(ring_writer.head, offset, size)
            ring_writer.append(frame, INCIDENT_SHARE)
            self._rows["incidents"] += 1
            return True

    def open_slot(
        self, record: Record, header: bytes, settle: Callable[[int, str | None], None]
    ) -> Slot | None:
        """Opens a slot for a record, or returns None if there is no room."""
        ring_writer, size = self._ring_writer, record.size + len(header)
        with self._lock:
            if self.ended or not self._identify_and_flush():
                return None
            offset = outside = None
            if size <= ring_writer.capacity:
                if (offset := ring_writer.find_room(size)) is None:
                    return None
                data = ring_writer.view[offset : offset + size]
            elif ring_writer.has_room_outside(size):
                data = memoryview(outside := mmap.mmap(-1, size))
            else:
                return None
            data[record.size :] = header
            step = record.model, record.step, record.time, record.update, record.micro
            frame = notes.encode_frame(notes.SlotNote(*step, offset, record.size, len(header)))
            span = None if offset is None else slice(offset, offset + size)
            position, slot = ring_writer.head, _OpenSlot(record, frame, span, threading.get_ident())
            try:
                if ring_writer.append(frame) is None:
                    return None
            finally:  # also if a signal handler has raised: an open slot holds up all later notes
                if ring_writer.head > position:
                    self._open[position] = slot
                    self.chosen += 1
            if offset is not None:
                ring_writer.occupy(position, offset, size)
            elif outside is not None:
                ring_writer.outside[position] = outside
            return Slot(data[: record.size], offset is not None, partial(settle, position))

    def settle(self, position: int, reason: str | None) -> None:
        """Commits a slot, or abandons it for a reason. Only the first call counts."""
        with self._lock:
            if position not in self._open:
                return
            if not self._ring_writer.is_open(position):  # an earlier call was interrupted
                del self._open[position]
                return
            _, frame, span, _ = self._open[position]
            if reason is None:
                checksum = 0 if span is None else data_checksum(self._ring_writer.view[span])
                frame = notes.ready_frame(frame, checksum)
            else:
                frame = notes.abandoned_frame(frame, clean(reason, notes.REASON_BYTES).encode())
            if position in self._open:  # a signal handler may have closed the link meanwhile
                self._ring_writer.settle(position, frame)
                if self._open.pop(position, None) is not None:
                    self._committed += reason is None

    def has_slot_for(self, record: Record) -> bool:
        """Whether a slot is open for this record, which then accounts for its step."""
        with self._lock:
            return any(slot.record is record for slot in self._open.values())

    def abandon_own_slots(self, reason: str) -> None:
        """Abandons the slots that this thread has opened and not settled."""
        with self._lock:
            for position, slot in list(self._open.items()):
                if slot.thread == threading.get_ident():
                    self.settle(position, reason)

    def flush(self) -> None:
        """Moves waiting notes to the ring, unless another thread is writing to it."""
        is_due = not self._backlog.is_empty() and (self.identity or self.ended)
        # Not waited for: a signal handler may be closing the link from inside the lock.
        if is_due and self._lock.acquire(blocking=False):
            try:
                self._backlog.flush(self._ring_writer, self.ended)
            finally:
                self._lock.release()

    def end(self) -> None:
        """Takes no more steps, rows or events."""
        with self._lock:
            for position in list(self._open):
                self.settle(position, DropReason.UNFINISHED_AT_CLOSE)
            if not self._backlog.is_empty():
                self._identify_and_flush()
            self.ended = True

    def add_close(self) -> None:
        """Appends the last note, which carries the counts of chosen steps and of rows."""
        with self._lock:
            rows = self._rows["metrics"], self._rows["incidents"]
            self._backlog.close = notes.Close(self.chosen, *rows)
            self._backlog.flush(self._ring_writer, self.ended)

    def is_acknowledged(self) -> bool:
        """Whether every note so far is durable."""
        return self._backlog.is_empty() and self._ring_writer.acked >= self._ring_writer.head

    def waits_for_open_slot(self) -> bool:
        """Whether the oldest unacknowledged note is a slot that is still being filled."""
        with self._lock:
            return self._ring_writer.acked in self._open

    def undelivered_rows(self) -> Counter[str]:
        """By table, the rows of which the sidecar has acknowledged nothing, not even a count."""
        with self._lock:
            rows = Counter(dict.fromkeys(self._rows, 0))
            for gap in self._backlog.gaps.values():
                rows[gap.table] += gap.count
            rows["incidents"] += len(self._backlog.incidents)
            for frame in self._ring_writer.unacknowledged():
                rows["metrics"] += isinstance(frame.note, notes.MetricsNote)
                rows["incidents"] += isinstance(frame.note, notes.IncidentNote)
            return +rows

    def counts(self) -> dict[str, int]:
        """Steps chosen, known to be stored, and of which the sidecar has acknowledged nothing."""
        with self._lock:
            stored, undelivered = self._committed, self._backlog.steps()
            for frame in self._ring_writer.unacknowledged():
                if isinstance(frame.note, notes.SlotNote):
                    if frame.state == notes.READY:
                        stored -= 1
                    undelivered += 1
                elif isinstance(frame.note, notes.DropNote):
                    undelivered += frame.note.count
            return {"chosen": self.chosen, "stored": stored, "undelivered": undelivered}

    def _identify_and_flush(self) -> bool:
        """Sends the identity if that is unsent, and what waits. Returns whether a slot may open."""
        if self.identity is None:
            identity = self._identify()
            self._ring_writer.append(notes.encode_frame(identity))  # the ring is still empty
            self.identity = identity
        return self._backlog.flush(self._ring_writer, self.ended)

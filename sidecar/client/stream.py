"""A rank's notes in order: in the ring, or waiting for room in it. Safe to call from any thread."""

import mmap
import threading
from collections.abc import Callable

from sidecar.client.backlog import Backlog
from sidecar.client.outbox import Outbox
from sidecar.client.telling import clean
from sidecar.protocol import notes
from sidecar.protocol.record import Record
from sidecar.terms.reasons import DropReason


class OutgoingStream:
    """Puts one link's notes in order, keeps its open slots, and counts its steps."""

    def __init__(self, outbox: Outbox, identify: Callable[[], notes.Identity]) -> None:
        self.identity: notes.Identity | None = None
        self.chosen = 0
        """The steps handed over so far, whether stored or dropped."""
        self.ended = False
        self._outbox, self._identify = outbox, identify
        self._lock = threading.RLock()
        self._backlog = Backlog()
        self._open: set[range] = set()
        self._committed = 0

    def add(self, note: notes.Drop | notes.Notice, *, hold: bool = False) -> None:
        """Appends a note. With `hold`, it waits until a later note fixes the rank's identity."""
        with self._lock:
            if not self.ended:
                self._backlog.add(note)
                if isinstance(note, notes.Drop):
                    self.chosen += 1
                if not hold:
                    self._identify_and_flush()

    def place(self, record: Record, header: bytes) -> tuple[memoryview, bool, range] | None:
        """Opens a slot: its payload, whether that is in the ring, and its frame. None if full."""
        outbox, size = self._outbox, record.size + len(header)
        with self._lock:
            if self.ended or not self._identify_and_flush():
                return None
            offset = outside = None
            if size <= outbox.capacity:
                if (offset := outbox.find_room(size)) is None:
                    return None
                data = outbox.view[offset : offset + size]
            elif outbox.has_room_outside(size):
                data = memoryview(outside := mmap.mmap(-1, size))
            else:
                return None
            data[record.size :] = header
            step = record.model, record.step, record.time, record.update, record.micro
            frame = notes.encode_frame(notes.Slot(*step, offset, record.size, len(header)))
            if (position := outbox.append(frame)) is None:
                return None
            self._open.add(span := range(position, position + len(frame)))
            self.chosen += 1
            if offset is not None:
                outbox.occupy(position, offset, size)
            elif outside is not None:
                outbox.outside[position] = outside
            return data[: record.size], offset is not None, span

    def settle(self, frame: range, reason: str | None) -> None:
        """Commits a slot, or abandons it for a reason. Only the first call counts."""
        with self._lock:
            if frame not in self._open:
                return
            self._open.remove(frame)
            if reason is None:
                self._outbox.commit(frame.start)
                self._committed += 1
            else:
                text = clean(reason, notes.REASON_BYTES).encode()
                self._outbox.abandon(frame.start, len(frame), text)

    def flush(self) -> None:
        """Moves waiting notes to the ring, unless another thread is writing to it."""
        # Not waited for: a signal handler may be closing the link from inside the lock.
        if self._backlog and (self.identity or self.ended) and self._lock.acquire(blocking=False):
            try:
                self._backlog.flush(self._outbox)
            finally:
                self._lock.release()

    def end(self) -> None:
        """Takes no more steps or events."""
        with self._lock:
            for frame in list(self._open):
                self.settle(frame, DropReason.UNFINISHED_AT_CLOSE)
            if self._backlog:
                self._identify_and_flush()
            self.ended = True

    def add_close(self) -> None:
        """Appends the last note, which carries the count of chosen steps."""
        with self._lock:
            self._backlog.add(notes.Close(self.chosen))
            self._backlog.flush(self._outbox)

    def is_acknowledged(self) -> bool:
        """Whether every note so far is durable."""
        return not self._backlog and self._outbox.acked >= self._outbox.head

    def waits_for_open_slot(self) -> bool:
        """Whether the oldest unacknowledged note is a slot that is still being filled."""
        with self._lock:
            return any(frame.start == self._outbox.acked for frame in self._open)

    def counts(self) -> dict[str, int]:
        """Steps chosen, known to be stored, and of which the sidecar has acknowledged nothing."""
        with self._lock:
            stored, undelivered = self._committed, self._backlog.steps()
            for frame in self._outbox.unacknowledged():
                if isinstance(frame.note, notes.Slot):
                    if frame.state == notes.READY:
                        stored -= 1
                    undelivered += 1
                elif isinstance(frame.note, notes.Drop):
                    undelivered += frame.note.count
            return {"chosen": self.chosen, "stored": stored, "undelivered": undelivered}

    def _identify_and_flush(self) -> bool:
        """Flushes the backlog, led by the identity if that is unsent. Returns whether all went."""
        if self.identity is None:
            self.identity = self._identify()
            self._backlog.add_first(self.identity)
        return self._backlog.flush(self._outbox)

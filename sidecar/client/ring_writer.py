"""The writing end of a ring. sidecar/protocol/ring.py has the layout and its rules."""

import contextlib
import fcntl
import mmap
import os
import secrets
import time
from collections import deque
from collections.abc import Iterator

from sidecar.protocol import notes, ring
from sidecar.protocol.notes import FramedNote
from sidecar.protocol.ring import add_checksum

# How full the buffer of notes may be: metrics give way first, and incidents last.
METRICS_SHARE, USUAL_SHARE, INCIDENT_SHARE = 0.625, 0.875, 1.0

_ALIGN = 64
_LEAST_BYTES = 1 << 20
_NOTES_BYTES = 2 << 20
_OUTSIDE_BYTES = 256 << 20  # for records too large for the ring; one is allowed at any size
_SHARE_OF_FREE = 8  # the other ranks and the DataLoader workers need shared memory too


class RingWriter:
    """A rank's ring: a circular buffer of notes, and room for their data, in shared memory.

    One thread at a time may write. Any may read what is not acknowledged yet.
    """

    def __init__(self, size: int, tag: bytes) -> None:
        self.secret = secrets.token_bytes(16)
        self.shared_memory_error: str | None = None
        """Why the ring is in private memory, if it is."""
        self.outside: dict[int, mmap.mmap | bytes] = {}
        """The records and files that are too large for the ring, by position."""
        self.head = 0
        self._path = ring.ring_path(ring.stream_name(self.secret))
        self._descriptor = -1
        self._span = 0  # from the oldest slot's data to the newest's
        self._used: deque[tuple[int, int, int]] = deque()  # a slot's position, start and end
        try:
            self.memory = self._share(size)
        except OSError as error:
            self.shared_memory_error = f"{ring.ring_folder()}: {error.strerror}"
            self.release(remove=True)
            self.memory = mmap.mmap(-1, size - size % mmap.PAGESIZE)
        self.view = memoryview(self.memory)
        self._words = self.view[: ring.HEADER_BYTES].cast("Q")
        self._notes_bytes = min(_NOTES_BYTES, len(self.memory) // 4)
        self._data_start = ring.HEADER_BYTES + self._notes_bytes
        self.capacity = len(self.memory) - self._data_start
        self.beat()
        ring.HEADER.pack_into(self.memory, 0, ring.MAGIC, tag, self._notes_bytes)

    @property
    def acked(self) -> int:
        """The position before which everything is durable, and may be overwritten."""
        try:
            return self._words[ring.ACKED]
        except ValueError:  # another thread has just closed the link, and unmapped the ring
            return self.head

    def acknowledge(self, position: int) -> None:
        """Advances `acked` for a sidecar that cannot write to the ring itself."""
        if self.acked < position <= self.head:
            self._words[ring.ACKED] = position

    def beat(self) -> None:
        """Stamps the ring with the time, so that no sidecar sweeps it as stale."""
        self._words[ring.BEAT] = int(time.time())

    def has_room(self, size: int, share: float) -> bool:
        """Whether a frame of this size leaves the notes within a share of their room."""
        taken = self.head + size - self.acked
        return taken <= share * self._notes_bytes

    def append(self, frame: bytes, share: float = USUAL_SHARE) -> int | None:
        """Adds a frame, and its checksum. Returns its position, or None if there is no room."""
        position = self.head
        if position + len(frame) - self._words[ring.ACKED] > share * self._notes_bytes:
            return None
        frame = add_checksum(frame, position)
        self._write(position, frame)
        self.head = self._words[ring.HEAD] = position + len(frame)
        return position

    def find_room(self, size: int) -> int | None:
        """An offset with `size` free bytes. `occupy` takes them."""
        used, acked = self._used, self.acked
        while used and used[0][0] < acked:
            used.popleft()
        if not used:
            return self._data_start  # an idle ring keeps to the same warm pages
        oldest, start = used[0][1], used[-1][2] + -used[-1][2] % _ALIGN
        if start > oldest:
            if start + size <= len(self.memory):
                return start
            start = self._data_start
        return start if start + size <= oldest else None

    def occupy(self, position: int, offset: int, size: int) -> None:
        """Takes these bytes until the slot at `position` is acknowledged."""
        self._used.append((position, offset, offset + size))
        self._span = (offset + size - 1 - self._used[0][1]) % self.capacity

    def has_room_outside(self, size: int) -> bool:
        """Whether one more record that is too large for the ring may be held in memory."""
        self.forget_outside()
        held = sum(map(len, list(self.outside.values())))
        return not held or held + size <= _OUTSIDE_BYTES

    def forget_outside(self) -> None:
        """Frees the records outside the ring that have been acknowledged."""
        for position in list(self.outside):
            if position < self.acked:
                self.outside.pop(position, None)

    def is_filling(self) -> bool:
        """Whether a quarter of the room for notes, or of that for data, is taken."""
        return 4 * self._span > self.capacity or 4 * (self.head - self.acked) > self._notes_bytes

    def is_open(self, position: int) -> bool:
        """Whether the slot at a position is neither ready nor abandoned."""
        state = self.view[ring.HEADER_BYTES + (position + notes.STATE_AT) % self._notes_bytes]
        return position >= self.acked and state == notes.OPEN

    def settle(self, position: int, frame: bytes) -> None:
        """Replaces an open slot's frame by its ready or abandoned one. The state goes last."""
        frame, rest = add_checksum(frame, position), notes.STATE_AT + 1
        self._write(position + rest, frame[rest:])
        self._write(position + notes.STATE_AT, frame[notes.STATE_AT : rest])

    def frame_at(self, position: int) -> FramedNote:
        return ring.read_frame(
            lambda offset, size: self.memory[offset : offset + size], self._notes_bytes, position
        )

    def unacknowledged(self) -> Iterator[FramedNote]:
        position = self.acked
        while position < self.head:
            frame = self.frame_at(position)
            position += len(frame.raw)
            yield frame

    def release(self, remove: bool) -> None:
        """Unlocks the ring's file, which tells the sidecar that this rank has gone."""
        if self._descriptor >= 0:
            if remove:
                self._path.unlink(missing_ok=True)
            os.close(self._descriptor)
            self._descriptor = -1

    def unmap(self) -> None:
        self.outside.clear()
        # A tensor that still views the ring keeps it mapped until that tensor goes.
        with contextlib.suppress(BufferError):
            self._words.release()
            self.view.release()
            self.memory.close()

    def _share(self, size: int) -> mmap.mmap:
        """Creates, locks and maps the ring's file. It is smaller if shared memory is short."""
        space = os.statvfs(self._path.parent)
        if space.f_blocks:
            size = min(size, space.f_bavail * space.f_frsize // _SHARE_OF_FREE)
        size = max(_LEAST_BYTES, size - size % mmap.PAGESIZE)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        # Not flock, which a forked DataLoader worker would keep after this process had died.
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._descriptor, 0, size)  # fails now, not later with SIGBUS
        else:
            os.ftruncate(self._descriptor, size)
        return mmap.mmap(self._descriptor, size)

    def _write(self, position: int, data: bytes) -> None:
        """Writes into the buffer of notes, wrapping at its end."""
        start = position % self._notes_bytes
        first = min(len(data), self._notes_bytes - start)
        self.view[ring.HEADER_BYTES + start : ring.HEADER_BYTES + start + first] = data[:first]
        if first < len(data):
            self.view[ring.HEADER_BYTES : ring.HEADER_BYTES + len(data) - first] = data[first:]

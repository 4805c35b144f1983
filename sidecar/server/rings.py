"""The reading end of a ring, and the sweeping of rings that dead jobs left."""

import contextlib
import fcntl
import mmap
import os
import stat
import time

from sidecar.protocol import ring
from sidecar.protocol.notes import MAX_FRAME, OPEN, FramedNote, ProtocolError, SlotNote
from sidecar.protocol.ring import add_checksum, data_checksum

_GRACE = 60  # seconds that a dead rank's unread records are kept for their own sidecar
_PAUSES = (0.001, 0.02)  # before a wrong checksum is read again: late writes arrive in microseconds


class RingReader:
    """A rank's ring, open for reading.

    Only its header is mapped: 256 rings mapped whole would all count as the sidecar's memory.
    """

    def __init__(self, name: str, descriptor: int, tag: bytes, notes_bytes: int) -> None:
        self.name, self.tag = name, tag
        self._descriptor, self._notes_bytes = descriptor, notes_bytes
        self._page = mmap.mmap(descriptor, ring.HEADER_BYTES)
        self.words = memoryview(self._page).cast("Q")

    def frame_at(self, position: int) -> FramedNote:
        """The frame at a position. Raises ProtocolError if it is damaged, and stays so."""
        for pause in _PAUSES:
            with contextlib.suppress(ProtocolError):
                return self._checked_frame(position)
            time.sleep(pause)
        return self._checked_frame(position)

    def data_of(self, frame: FramedNote, offset: int) -> bytes | None:
        """A ready frame's data, or None if that is torn or stale, and stays so."""
        for pause in (*_PAUSES, 0):
            data = self._read(offset, frame.data_size)
            if len(data) != frame.data_size:
                raise ProtocolError("a record lies outside its ring")
            if data_checksum(memoryview(data)) == frame.checksum:
                return data
            time.sleep(pause)
        return None

    def keep_for_recovery(self) -> None:
        """Keeps sidecars from removing the ring as stale, so that `sidecar recover` finds it."""
        self.words[ring.BEAT] = int(time.time()) + ring.KEPT_FOR_RECOVERY

    def has_owner(self) -> bool:
        """Whether the rank that writes this ring is alive, as its lock shows."""
        return _is_locked(self._descriptor)

    def close(self, remove: bool = False) -> None:
        if remove:
            ring.ring_path(self.name).unlink(missing_ok=True)
        self.words.release()
        self._page.close()
        os.close(self._descriptor)

    def _checked_frame(self, position: int) -> FramedNote:
        frame = ring.read_frame(self._read, self._notes_bytes, position)
        # An open slot may be changing. Nothing is taken from it until its rank has died.
        is_open = frame.state == OPEN and isinstance(frame.note, SlotNote)
        if not is_open and add_checksum(frame.raw, position) != frame.raw:
            raise ProtocolError("a damaged ring: a frame's checksum is wrong")
        return frame

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)


def attach(name: str) -> RingReader | None:
    """The ring of this name, if it is on this host, whole, and this user's alone."""
    descriptor = _open(name)
    if descriptor is None:
        return None
    with contextlib.suppress(OSError):
        size = os.fstat(descriptor).st_size
        if size > ring.HEADER_BYTES:
            magic, tag, notes_bytes = ring.HEADER.unpack(os.pread(descriptor, ring.HEADER.size, 0))
            if magic == ring.MAGIC and MAX_FRAME <= notes_bytes <= size - ring.HEADER_BYTES:
                return RingReader(name, descriptor, tag, notes_bytes)
    os.close(descriptor)
    return None


def names() -> list[str]:
    """The names of this user's rings on this host."""
    prefix = ring.ring_prefix()
    try:
        files = os.listdir(ring.ring_folder())
    except OSError:
        return []
    return [file.removeprefix(prefix) for file in files if file.startswith(prefix)]


def sweep(name: str, tag: bytes | None = None) -> None:
    """Removes a ring whose rank is dead, if it is read, stale, or meant for `tag`."""
    if found := attach(name):
        read = found.words[ring.ACKED] >= found.words[ring.HEAD]
        stale = time.time() - found.words[ring.BEAT] > _GRACE
        found.close(remove=(read or stale or found.tag == tag) and not found.has_owner())
    elif (descriptor := _open(name)) is not None:  # its rank died while making it
        if time.time() - os.fstat(descriptor).st_mtime > _GRACE and not _is_locked(descriptor):
            ring.ring_path(name).unlink(missing_ok=True)
        os.close(descriptor)


def _open(name: str) -> int | None:
    """Opens a ring's file, if it is a regular file that only this user can access."""
    try:
        descriptor = os.open(ring.ring_path(name), os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
        return descriptor
    os.close(descriptor)
    return None


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    fcntl.lockf(descriptor, fcntl.LOCK_UN)
    return False

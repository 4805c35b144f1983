"""All the streams that a sidecar has open: finding their rings, and reading those fairly."""

from collections.abc import Callable, Iterator

from sidecar.protocol.notes import MAX_RECORD, ProtocolError
from sidecar.protocol.ring import BEAT
from sidecar.server import rings
from sidecar.server.batch import BatchBuilder
from sidecar.server.stream import IncomingStream
from sidecar.terms.reasons import RefusalReason

MAX_STREAMS = 4096
_SCAN_EVERY = 5.0
_NOTES_A_TURN = 64


class Streams:
    """The streams by name, in the order in which their rings are next read."""

    def __init__(self, builder: BatchBuilder, tag: bytes, shared_since: float | None) -> None:
        """`shared_since` is when the run began, if earlier runs may have used its address."""
        self.has_had_rank = False
        self._builder, self._tag, self._shared_since = builder, tag, shared_since
        self._streams: dict[str, IncomingStream] = {}
        self._next_scan = 0.0
        for name, member in builder.registry.members.items():
            if member.status == "open":
                self._open(name)
        self.scan()

    def __iter__(self) -> Iterator[IncomingStream]:
        return iter(list(self._streams.values()))

    def __len__(self) -> int:
        return len(self._streams)

    def get(self, name: str) -> IncomingStream | None:
        return self._streams.get(name)

    def admit(self, name: str) -> IncomingStream:
        """Opens the stream of a rank that says Hello. Raises ProtocolError past the limit."""
        if len(self._streams) >= MAX_STREAMS:
            raise ProtocolError(f"more than {MAX_STREAMS} streams at once", RefusalReason.OVERSIZED)
        return self._open(name)

    def forget(self, stream: IncomingStream) -> None:
        del self._streams[stream.name]

    def is_any_open(self) -> bool:
        return any(stream.is_open for stream in self._streams.values())

    def may_grow(self, stream: IncomingStream) -> bool:
        """Whether a half-received record may take more memory. The largest always may."""
        if len(stream.partial) < MAX_RECORD // MAX_STREAMS * 4:
            return True
        sizes = [len(other.partial) for other in self._streams.values()]
        return sum(sizes) < MAX_RECORD or len(stream.partial) == max(sizes)

    def read_rings(
        self, is_full: Callable[[], bool], silence: float, is_last: bool = False
    ) -> None:
        """Takes one record from each ring in turn, but skips a rank that is ahead of another.

        What is taken ahead must wait for its aggregate, and is copied at every checkpoint. A rank
        is lost after `silence` seconds.
        """
        turn = [stream for stream in self._streams.values() if stream.has_unread]
        while turn and not is_full():
            least: dict[object, int] = {}
            for series, step in (stream.latest for stream in turn):
                least[series] = min(step, least.get(series, step))
            unfinished = []
            for stream in turn:
                series, step = stream.latest
                is_ahead = step > least[series]
                if is_ahead or (not is_full() and self._read_ring(stream)):
                    unfinished.append(stream)
            turn = unfinished
        for stream in self._streams.values():
            stream.check_alive(silence, is_last)

    def scan_if_due(self) -> None:
        if self._builder.now >= self._next_scan:
            self.scan()

    def scan(self) -> None:
        """Opens the rings that are meant for this run, oldest first, and removes stale ones."""
        self._next_scan = self._builder.now + _SCAN_EVERY
        found = []
        for name in set(rings.names()) - set(self._streams):
            if ring := rings.attach(name):
                if self._is_ours(ring):
                    found.append(ring)
                    continue
                ring.close()
            rings.sweep(name)
        for ring in sorted(found, key=lambda ring: ring.words[BEAT]):
            self._open(ring.name, ring)

    def close_rings(self, remove: bool = False) -> None:
        for stream in self._streams.values():
            if stream.ring is not None:
                stream.ring.close(remove)
                stream.ring = None

    def _read_ring(self, stream: IncomingStream) -> bool:
        """Takes a ring's notes up to its next record. Returns whether there may be more."""
        before, taken = stream.latest, 0
        while taken < _NOTES_A_TURN and stream.latest is before and stream.read_ring():
            taken += 1
        if not taken:
            return False
        # To the back of the line: a batch may fill before everyone has had a turn.
        self._streams[stream.name] = self._streams.pop(stream.name)
        return stream.has_unread

    def _open(self, name: str, ring: rings.RingReader | None = None) -> IncomingStream:
        stream = IncomingStream(name, self._builder, ring or rings.attach(name))
        self._streams[name], self.has_had_rank = stream, True
        return stream

    def _is_ours(self, ring: rings.RingReader) -> bool:
        """Whether to read a ring whose rank has not said Hello."""
        if ring.tag != self._tag:
            return False
        if self._shared_since is None:
            return True
        # A running rank will say Hello anyway.
        return ring.words[BEAT] >= self._shared_since and not ring.has_owner()

"""The ranks' streams as the sidecar sees them: finding their rings, and reading those fairly."""

from collections.abc import Callable, Iterator

from sidecar.protocol import notes
from sidecar.protocol.messages import Hello, Part
from sidecar.protocol.notes import MAX_RECORD, FramedNote, ProtocolError
from sidecar.protocol.ring import ACKED, BEAT, HEAD
from sidecar.server import rings
from sidecar.server.batch import BatchBuilder
from sidecar.server.rings import RingReader
from sidecar.store.entries import Bytes
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import DropReason, RefusalReason

_LAUNCHER_WAIT = 1.5
MAX_STREAMS = 4096
_SCAN_EVERY = 5.0
_NOTES_A_TURN = 64


class IncomingStream:
    """Gives each note to the builder once and in order, whether it comes by ring or by socket."""

    def __init__(self, name: str, builder: BatchBuilder, ring: RingReader | None) -> None:
        self.name, self.ring, self._builder = name, ring, builder
        self.member = builder.registry.members.get(name)
        self.position = self.acked = self.member.position if self.member else 0
        self.ended = self.member is not None and self.member.status == "closed"
        self.refusal: str | None = None
        self.route: bytes | None = None
        self.heard = self._last_alive = builder.now
        self.hello, self.hello_at = Hello(bytes(16), 0, 0), 0.0
        """The latest Hello, and when it came."""
        self.reply_due = False
        self.is_awaited = False
        """The rank has asked for a commit, and is told of the next one."""
        self.latest: tuple[tuple[int, str] | None, int] = None, 0
        """The attempt and model of the last record that was taken, and its step."""
        self.partial = bytearray()
        """What has come of the data at `position`."""
        self.is_dead = False
        """The process that owned the ring has died."""
        if ring is not None:
            self.skip_to(ring.words[ACKED])

    @property
    def is_open(self) -> bool:
        """Whether more notes are expected: the rank has neither closed nor been lost."""
        return not self.ended and (self.member is None or self.member.status == "open")

    @property
    def has_unread(self) -> bool:
        return self.ring is not None and not self.ended and self.position < self.ring.words[HEAD]

    def skip_to(self, acked: int) -> None:
        """Moves on to the position that the rank holds as acknowledged, and reports any gap."""
        if acked <= self.position or self.ended:
            return
        if self.member is None:
            self._refuse(
                ProtocolError("this rank began with the sidecar of another run", RefusalReason.JOB)
            )
            return
        detail = {"reason": "acknowledged, but not in the journal", "after": self.member.last}
        self._builder.event(EventKind.RECORDS_LOST, detail, self.member)
        self._advance(acked)

    def read_ring(self) -> bool:
        """Takes the ring's next note, if there is one. Returns whether there was."""
        if self.ring is None or not self.has_unread:
            return False
        try:
            frame = self.ring.frame_at(self.position)
            if not self.is_dead and self._builder.defers(self.member, frame.note):
                return False
            data: Bytes | DropReason = b""
            if frame.data_size and frame.data_offset is not None:
                data = self.ring.data_of(frame, frame.data_offset) or DropReason.TORN
            elif frame.data_size or frame.state == notes.OPEN:
                if not self.is_dead:
                    return False  # still being filled, or to come by the socket
                data = DropReason.RANK_LOST
        except ProtocolError as error:
            self._refuse(error)
            return False
        self._take(frame, data)
        return True

    def receive(self, part: Part) -> None:
        """Takes a part if it is the next one. The rank will send any other again."""
        self.reply_due = True
        if self.ended or (part.position, part.offset) != (self.position, len(self.partial)):
            return
        try:
            frame = notes.decode_frame(part.frame)
            if frame.state == notes.OPEN or part.offset + len(part.data) > frame.data_size:
                raise ProtocolError("a part does not fit its frame")
        except ProtocolError as error:
            self._refuse(error)
            return
        if self._builder.defers(self.member, frame.note):
            return
        if len(part.data) == frame.data_size:
            self._take(frame, part.data)
        else:
            self.partial += part.data
            if len(self.partial) == frame.data_size:
                self._take(frame, self.partial)

    def check_alive(self, silence: float, is_last_check: bool) -> None:
        """Declares the rank lost if it has died, or, with no ring to tell, if it is silent."""
        if self.ended:
            return
        if self.ring is None:
            if self._builder.now - self.heard > silence:
                self._mark_lost("it stopped answering")
        elif not self.is_dead:
            self.is_dead, self._last_alive = not self.ring.has_owner(), self._builder.now
        # The owner was found dead before the head was read, so no more notes can come.
        if self.is_dead and not self.has_unread and (is_last_check or self._is_cause_known()):
            self._mark_lost("its process ended without closing")
            self.ended = True

    def _is_cause_known(self) -> bool:
        """Whether a dead rank's launcher has said if it was stopped, or has had the time to."""
        builder = self._builder
        if self.member is None or builder.is_job_stopped or self.member.process in builder.endings:
            return True
        return builder.now - self._last_alive > _LAUNCHER_WAIT

    def acknowledge(self) -> None:
        """Marks all that was taken as durable, and closes the ring of a stream that has ended."""
        if self.acked != self.position and (self.ring is None or self.is_awaited):
            self.reply_due, self.is_awaited = True, False
        self.acked = self.position
        if self.ring is not None:
            self.ring.words[ACKED] = max(self.acked, self.ring.words[ACKED])
            if self.ended:
                self.ring.close(remove=self.refusal is None or not self.ring.has_owner())
                self.ring, self.reply_due = None, True

    def _take(self, frame: FramedNote, data: Bytes | DropReason) -> None:
        """Gives one whole note to the builder, and moves past it even if it is refused."""
        try:
            if self.member is not None:
                self._builder.take(self.member, frame, data)
                if isinstance(frame.note, notes.SlotNote):
                    self.latest = (self.member.attempt, frame.note.model), frame.note.step
            elif isinstance(frame.note, notes.Identity):
                self.member = self._builder.join(self.name, frame.note)
            elif not isinstance(frame.note, notes.Close):
                raise ProtocolError("a stream did not say who it is")
        except ProtocolError as error:
            if self.member is None:
                self._refuse(error)
                return
            self._builder.refuse(error)
        self.ended = isinstance(frame.note, notes.Close)
        self._advance(self.position + len(frame.raw))

    def _advance(self, position: int) -> None:
        self.position, self.partial = position, bytearray()
        if self.member is not None:
            self._builder.advance(self.member, position)

    def _refuse(self, error: ProtocolError) -> None:
        """Ends the stream, because nothing after this error can be trusted."""
        self._builder.refuse(error)
        self._mark_lost(f"it was refused: {error}")
        self.refusal, self.ended, self.reply_due = str(error), True, True

    def _mark_lost(self, why: str) -> None:
        self.partial = bytearray()
        if self.member is None:
            self.ended = True
        else:
            self._builder.mark_lost(self.member, why)


class Streams:
    """The streams by name, in the order in which their rings are next read."""

    def __init__(self, builder: BatchBuilder, tag: bytes, shared_since: float | None) -> None:
        """`shared_since` is when the run began, if earlier runs may have used its address."""
        self.has_had_rank = False
        self._builder, self._tag, self._shared_since = builder, tag, shared_since
        self.by_name: dict[str, IncomingStream] = {}
        self._next_scan = 0.0
        for name, member in builder.registry.members.items():
            if member.status == "open":
                self._open(name)
        self.scan()

    def __iter__(self) -> Iterator[IncomingStream]:
        return iter(list(self.by_name.values()))

    def admit(self, name: str) -> IncomingStream:
        """Opens the stream of a rank that says Hello. Raises ProtocolError past the limit."""
        if len(self.by_name) >= MAX_STREAMS:
            raise ProtocolError(f"more than {MAX_STREAMS} streams at once", RefusalReason.OVERSIZED)
        return self._open(name)

    def is_any_open(self) -> bool:
        return any(stream.is_open for stream in self.by_name.values())

    def may_grow(self, stream: IncomingStream) -> bool:
        """Whether a half-received record may take more memory. The largest always may."""
        if len(stream.partial) < MAX_RECORD // MAX_STREAMS * 4:
            return True
        sizes = [len(other.partial) for other in self.by_name.values()]
        return sum(sizes) < MAX_RECORD or len(stream.partial) == max(sizes)

    def read_rings(
        self, is_full: Callable[[], bool], silence: float, is_last: bool = False
    ) -> None:
        """Takes one record from each ring in turn, but skips a rank that is ahead of another.

        What is taken ahead must wait for its aggregate, and is copied at every checkpoint. A rank
        is lost after `silence` seconds.
        """
        turn = [stream for stream in self.by_name.values() if stream.has_unread]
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
        for stream in self.by_name.values():
            stream.check_alive(silence, is_last)

    def scan_if_due(self) -> None:
        if self._builder.now >= self._next_scan:
            self.scan()

    def scan(self) -> None:
        """Opens the rings that are meant for this run, oldest first, and removes stale ones."""
        self._next_scan = self._builder.now + _SCAN_EVERY
        found = []
        for name in set(rings.names()) - set(self.by_name):
            if ring := rings.attach(name):
                if self._is_ours(ring):
                    found.append(ring)
                    continue
                ring.close()
            rings.sweep(name)
        for ring in sorted(found, key=lambda ring: ring.words[BEAT]):
            self._open(ring.name, ring)

    def close_rings(self, remove: bool = False) -> None:
        for stream in self.by_name.values():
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
        self.by_name[stream.name] = self.by_name.pop(stream.name)
        return stream.has_unread

    def _open(self, name: str, ring: RingReader | None = None) -> IncomingStream:
        stream = IncomingStream(name, self._builder, ring or rings.attach(name))
        self.by_name[name], self.has_had_rank = stream, True
        return stream

    def _is_ours(self, ring: RingReader) -> bool:
        """Whether a ring whose rank has not said Hello belongs to this run, and is to be read."""
        if ring.tag != self._tag:
            return False
        if self._shared_since is None:
            return True
        # A running rank will say Hello anyway.
        return ring.words[BEAT] >= self._shared_since and not ring.has_owner()

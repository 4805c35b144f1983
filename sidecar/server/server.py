"""The sidecar's loop: take what has come, make it durable, and only then acknowledge it."""

import time
from collections.abc import Callable

from sidecar.protocol import settings
from sidecar.protocol.address import Endpoint
from sidecar.protocol.messages import HEARTBEAT, Frames, Hello, Refusal, Request, Status
from sidecar.protocol.notes import MAX_RECORD, ProtocolError
from sidecar.protocol.ring import BEAT, stream_name, tag_of
from sidecar.server import rings
from sidecar.server.committer import Committer
from sidecar.server.ledger import Ledger
from sidecar.server.receiver import Receiver
from sidecar.server.stream import IncomingStream
from sidecar.store.manifest import created_at
from sidecar.store.writer import Writer
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import RefusalReason

MAX_STREAMS = 4096
_TICK = 0.1
_SCAN_EVERY = 5.0
_STOP_WAIT = 3 * HEARTBEAT  # how long a stopping sidecar waits for its ranks
_FIRST_RANK_WAIT = 10.0


class Server:
    """Serves one run: reads its ranks' streams, commits them, and acknowledges them."""

    def __init__(
        self,
        writer: Writer,
        endpoint: Endpoint,
        receiver: Receiver | None,
        *,
        private: bool,
        resume: bool,
    ) -> None:
        """Without a receiver, it can only `finish`, with what rings on this host hold."""
        self.stopping = False
        """Set it, from a signal handler if need be, to end `run`."""
        self._writer, self._receiver, self._private = writer, receiver, private
        self._rank_wait = settings.rank_wait()
        self._ledger = ledger = Ledger(writer.replay(), self._rank_wait, any_job=private)
        self._committer = Committer(writer, ledger)
        self._tag = tag_of(endpoint.address, endpoint.public_key)
        self._created = created_at(writer.path, writer.manifest)
        self._streams: dict[str, IncomingStream] = {}
        self._clock = time.monotonic()
        self._next_scan = 0.0
        self._had_rank = False

        if writer.crashed:
            ledger.event(EventKind.SIDECAR_RESTARTED if receiver else EventKind.RECOVERED, {})
        if writer.torn:
            ledger.event(EventKind.JOURNAL_TORN, {"bytes": writer.torn})
        if writer.damaged:
            ledger.event(EventKind.JOURNAL_DAMAGED, {"bytes": writer.damaged})
        for name, member in ledger.roster.members.items():
            if member.status == "open":
                self._open(name)
        self._scan()
        if resume:
            self._empty_rings(silence=-1)  # what the last attempt left belongs to it
            ledger.resume()
            self._committer.commit()

    def run(self, is_unattended: Callable[[], bool] = lambda: False) -> None:
        """Serves until it is stopped or, once unattended, until its last rank has gone."""
        behind = False
        while not self.stopping:
            behind = self._receive_batch(0 if behind else _TICK)
            if not self._is_busy() and is_unattended():
                self._scan()  # a rank that has only just opened its link
                if not self._is_busy() and (self._had_rank or self._ledger.now > _FIRST_RANK_WAIT):
                    break
            self._store()
        self._wait_for_ranks(until=lambda: False)
        # Finishing aggregates every step, so ranks that go on must first reach the same one.
        self._empty_rings(self._rank_wait)
        self._ledger.defers_new_steps = True
        self._wait_for_ranks(until=self._ledger.ranks_are_level)
        self.finish(silence=_STOP_WAIT - HEARTBEAT)

    def finish(self, silence: float = -1) -> None:
        """Empties the rings and writes the files. A rank is lost after `silence` seconds."""
        self._scan()
        self._empty_rings(silence)
        members = [stream.member for stream in self._streams.values() if stream.is_open]
        if ranks := sorted({member.rank for member in members if member}):
            self._ledger.event(EventKind.SIDECAR_STOPPED, {"ranks_still_running": ranks})
        if self._receiver is not None and (silent := self._receiver.silent_connections()):
            error = ProtocolError(
                "no whole message came: a frame over 16 MiB?", RefusalReason.CONNECTION
            )
            self._ledger.refuse(error, silent)
        durable = self._committer.commit(last=True)
        try:
            self._committer.finish()
        finally:
            # The last rank may use the folder again as soon as it is acknowledged.
            if self._receiver is not None:
                self._receiver.unlink()
            self._writer.close()
            if durable:
                self._acknowledge()
            for stream in self._streams.values():
                if stream.ring is not None:
                    stream.ring.close()

    def _wait_for_ranks(self, until: Callable[[], bool]) -> None:
        """Goes on serving for a short time, until all ranks have closed or `until` is true."""
        deadline, behind = time.monotonic() + _STOP_WAIT, False
        while self._is_busy() and not until() and time.monotonic() < deadline:
            self._store()
            behind = self._receive_batch(0 if behind else _TICK)

    def _is_busy(self) -> bool:
        """Whether any rank's stream is open."""
        return any(stream.is_open for stream in self._streams.values())

    def _is_full(self) -> bool:
        """Whether the batch must be written before more is received."""
        return bool(self._committer.trouble) or self._ledger.weight >= self._committer.room

    def _receive_batch(self, seconds: float) -> bool:
        """Reads the socket for this long, then the rings. Returns whether the batch filled."""
        if self._receiver is not None:
            self._listen(self._receiver, seconds)
        # Time in which the sidecar was stopped or stalled does not count as its ranks' silence.
        elapsed, self._clock = time.monotonic() - self._clock, time.monotonic()
        self._ledger.now += 0 if self._committer.trouble else min(elapsed, HEARTBEAT)
        if self._ledger.now >= self._next_scan:
            self._scan()
        self._read_rings(self._rank_wait)
        return self._is_full() and not self._committer.trouble

    def _store(self) -> None:
        """Commits the batch, acknowledges it, and writes files if they are due."""
        if self._committer.commit():
            members = [stream for stream in self._streams.values() if stream.member]
            if not any(stream.is_open for stream in members) and any(
                stream.acked < stream.position for stream in members
            ):  # the last rank has closed, and waits for its files
                self._committer.checkpoint_if_due(now=True)
            self._acknowledge()
            self._committer.checkpoint_if_due()

    def _listen(self, receiver: Receiver, seconds: float) -> None:
        """Handles messages for this long, or until the batch is full or a rank waits for it."""
        deadline = time.monotonic() + seconds
        latest = deadline + _TICK  # a flood must not keep the rings waiting
        while True:
            receiver.wait(deadline - time.monotonic(), self._ledger.refuse)
            while time.monotonic() < latest and (self._committer.trouble or not self._is_full()):
                try:
                    if (received := receiver.receive()) is None:
                        break
                    if self._handle(receiver, *received):
                        deadline = 0.0
                except ProtocolError as error:
                    self._ledger.refuse(error)
            if time.monotonic() >= deadline or (self._is_full() and not self._committer.trouble):
                return

    def _handle(self, receiver: Receiver, route: bytes, message: Request) -> bool:
        """Passes a message to its stream. Returns whether the rank is waiting for a commit."""
        name = stream_name(message.stream)
        stream = self._streams.get(name)
        if stream is None:
            if not isinstance(message, Hello):
                return False  # from before a restart; its Hello will follow
            if len(self._streams) >= MAX_STREAMS:
                raise ProtocolError(
                    f"more than {MAX_STREAMS} streams at once", RefusalReason.OVERSIZED
                )
            stream = self._open(name)
        stream.route, stream.heard = route, self._ledger.now
        if stream.member is not None and not stream.ended:
            self._ledger.mark_returned(stream.member)
        if isinstance(message, Hello):
            stream.skip_to(message.acked)
            stream.is_awaited |= message.urgent
            self._reply(receiver, stream, message.serial)
            return message.urgent
        if self._committer.trouble:
            return False
        if isinstance(message, Frames):
            for part in message.parts():
                stream.receive(part)
        elif not message.offset or self._may_grow(stream):
            stream.receive(message)
        return False

    def _may_grow(self, stream: IncomingStream) -> bool:
        """Whether a half-received record may take more memory. The largest always may."""
        if len(stream.partial) < MAX_RECORD // MAX_STREAMS * 4:
            return True
        sizes = [len(other.partial) for other in self._streams.values()]
        return sum(sizes) < MAX_RECORD or len(stream.partial) == max(sizes)

    def _reply(self, receiver: Receiver, stream: IncomingStream, serial: int = 0) -> None:
        """Sends a stream's status, or its refusal, to its rank."""
        stream.reply_due = False
        if stream.route is not None:
            wanted = stream.position, len(stream.partial)
            status = Status(
                serial, *wanted, stream.acked, bool(stream.ring), self._committer.trouble
            )
            receiver.send(stream.route, Refusal(stream.refusal) if stream.refusal else status)

    def _read_rings(self, silence: float) -> None:
        """Takes one note from each ring in turn, but skips a rank that is ahead of another.

        What is taken ahead must wait for its aggregate, and is copied at every checkpoint.
        """
        turn = [stream for stream in self._streams.values() if stream.has_unread]
        while turn and not self._is_full():
            least: dict[object, int] = {}
            for series, step in (stream.latest for stream in turn):
                least[series] = min(step, least.get(series, step))
            unfinished = []
            for stream in turn:
                series, step = stream.latest
                is_ahead = step > least[series]
                if is_ahead or self._read_ring(stream):
                    unfinished.append(stream)
            turn = unfinished
        for stream in self._streams.values():
            stream.check_alive(silence)

    def _read_ring(self, stream: IncomingStream) -> bool:
        """Takes one note from a ring. Returns whether it did."""
        if self._is_full() or not stream.read_ring():
            return False
        # To the back of the line: a batch may fill before everyone has had a turn.
        self._streams[stream.name] = self._streams.pop(stream.name)
        return True

    def _empty_rings(self, silence: float) -> None:
        """Reads and commits what the rings hold, over as many batches as that takes."""
        # A dead rank's ring is emptied whole. A running rank may never stop, hence the deadline.
        deadline = time.monotonic() + _STOP_WAIT
        while True:
            self._read_rings(silence)
            dying = [s for s in self._streams.values() if s.is_open and s.ring and s.is_orphaned]
            if not dying and (not self._is_full() or time.monotonic() > deadline):
                return
            if not self._committer.commit(last=True):
                return
            self._committer.checkpoint_if_due()
            if self._committer.trouble:
                return

    def _acknowledge(self) -> None:
        """Tells each rank what is durable, and forgets streams that ended long ago."""
        for stream in list(self._streams.values()):
            stream.acknowledge()
            if stream.reply_due and self._receiver is not None:
                self._reply(self._receiver, stream)
            is_silent = self._ledger.now - stream.heard > self._rank_wait
            if is_silent and not stream.is_open and stream.ring is None:
                del self._streams[stream.name]

    def _open(self, name: str, ring: rings.Ring | None = None) -> IncomingStream:
        stream = self._streams[name] = IncomingStream(
            name, self._ledger, ring or rings.attach(name)
        )
        self._had_rank = True
        return stream

    def _scan(self) -> None:
        """Opens the rings that are meant for this run, oldest first, and removes stale ones."""
        self._next_scan = self._ledger.now + _SCAN_EVERY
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

    def _is_ours(self, ring: rings.Ring) -> bool:
        """Whether to read a ring whose rank has not said Hello."""
        if ring.tag != self._tag:
            return False
        # An earlier run may have used a shared address. A running rank will say Hello anyway.
        return self._private or (ring.words[BEAT] >= self._created and not ring.has_owner())

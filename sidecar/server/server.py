"""The sidecar's loop: take what has come, make it durable, and only then acknowledge it."""

import time
from collections.abc import Callable

from sidecar.protocol import settings
from sidecar.protocol.address import Endpoint
from sidecar.protocol.messages import HEARTBEAT, Hello, Part, Refusal, Status
from sidecar.protocol.notes import MAX_RECORD, ProtocolError
from sidecar.protocol.ring import BEAT, stream_name, tag_of
from sidecar.server import rings
from sidecar.server.gate import Gate
from sidecar.server.keeper import Keeper
from sidecar.server.ledger import Ledger
from sidecar.server.stream import Stream
from sidecar.store.manifest import created_at
from sidecar.store.writer import Writer
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import RefusalReason

MAX_STREAMS = 4096
_TICK = 0.1
_SCAN_EVERY = 5.0
_LAST_CALL = 3 * HEARTBEAT  # how long a stopping sidecar waits for its ranks
_FIRST_RANK_WAIT = 10.0


class Server:
    def __init__(
        self, writer: Writer, endpoint: Endpoint, gate: Gate | None, *, private: bool, resume: bool
    ) -> None:
        """Without a gate, it can only `finish`, with what rings on this host hold."""
        self.stopping = False
        """Set it, from a signal handler if need be, to end `run`."""
        self._writer, self._gate, self._private = writer, gate, private
        self._rank_wait = settings.rank_wait()
        self._ledger = ledger = Ledger(writer.replay(), self._rank_wait, any_job=private)
        self._keeper = Keeper(writer, ledger)
        self._tag = tag_of(endpoint.address, endpoint.public_key)
        self._created = created_at(writer.path, writer.manifest)
        self._streams: dict[str, Stream] = {}
        self._clock = time.monotonic()
        self._next_scan = 0.0
        self._had_rank = False

        if writer.crashed:
            ledger.event(EventKind.SIDECAR_RESTARTED if gate else EventKind.RECOVERED, {})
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
            self._keeper.commit()

    def run(self, is_unattended: Callable[[], bool] = lambda: False) -> None:
        """Serves until it is stopped or, once unattended, until its last rank has gone."""
        behind = False
        while not self.stopping:
            behind = self._take_in(0 if behind else _TICK)
            if not self._is_busy() and is_unattended():
                self._scan()  # a rank that has only just opened its link
                if not self._is_busy() and (self._had_rank or self._ledger.now > _FIRST_RANK_WAIT):
                    break
            self._store()
        self._last_call(until=lambda: False)
        # Finishing aggregates every step, so ranks that go on must first reach the same one.
        self._empty_rings(self._rank_wait)
        self._ledger.levelling = True
        self._last_call(until=self._ledger.is_level)
        self.finish(silence=_LAST_CALL - HEARTBEAT)

    def finish(self, silence: float = -1) -> None:
        """Empties the rings and writes the files. Ranks unheard for `silence` seconds are lost."""
        self._scan()
        self._empty_rings(silence)
        members = [stream.member for stream in self._streams.values() if stream.is_open]
        if ranks := sorted({member.rank for member in members if member}):
            self._ledger.event(EventKind.SIDECAR_STOPPED, {"ranks_still_running": ranks})
        if self._gate is not None and (unheard := self._gate.unheard()):
            error = ProtocolError(
                "no whole message came: a frame over 16 MiB?", RefusalReason.CONNECTION
            )
            self._ledger.refuse(error, unheard)
        durable = self._keeper.commit(last=True)
        try:
            self._keeper.finish()
        finally:
            # The last rank may use the folder again as soon as it is acknowledged.
            if self._gate is not None:
                self._gate.unlink()
            self._writer.close()
            if durable:
                self._acknowledge()
            for stream in self._streams.values():
                if stream.ring is not None:
                    stream.ring.close()

    def _last_call(self, until: Callable[[], bool]) -> None:
        deadline, behind = time.monotonic() + _LAST_CALL, False
        while self._is_busy() and not until() and time.monotonic() < deadline:
            self._store()
            behind = self._take_in(0 if behind else _TICK)

    def _is_busy(self) -> bool:
        return any(stream.is_open for stream in self._streams.values())

    def _is_full(self) -> bool:
        return bool(self._keeper.trouble) or self._ledger.weight >= self._keeper.room

    def _take_in(self, seconds: float) -> bool:
        """Returns whether more is waiting than one batch takes."""
        if self._gate is not None:
            self._listen(self._gate, seconds)
        # A stopped or stalled sidecar must not blame its ranks for the time that passed.
        elapsed, self._clock = time.monotonic() - self._clock, time.monotonic()
        self._ledger.now += 0 if self._keeper.trouble else min(elapsed, HEARTBEAT)
        if self._ledger.now >= self._next_scan:
            self._scan()
        self._read_rings(self._rank_wait)
        return self._is_full() and not self._keeper.trouble

    def _store(self) -> None:
        if self._keeper.commit():
            members = [stream for stream in self._streams.values() if stream.member]
            if not any(stream.is_open for stream in members) and any(
                stream.acked < stream.position for stream in members
            ):  # the last rank has closed, and waits for its files
                self._keeper.checkpoint_if_due(now=True)
            self._acknowledge()
            self._keeper.checkpoint_if_due()

    def _listen(self, gate: Gate, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        latest = deadline + _TICK  # a flood must not keep the rings waiting
        while True:
            gate.wait(deadline - time.monotonic(), self._ledger.refuse)
            while time.monotonic() < latest and (self._keeper.trouble or not self._is_full()):
                try:
                    if (received := gate.receive()) is None:
                        break
                    if self._handle(gate, *received):
                        deadline = 0.0
                except ProtocolError as error:
                    self._ledger.refuse(error)
            if time.monotonic() >= deadline or (self._is_full() and not self._keeper.trouble):
                return

    def _handle(self, gate: Gate, route: bytes, message: Hello | Part) -> bool:
        """Returns whether the rank is waiting for a commit."""
        name = stream_name(message.stream)
        stream = self._streams.get(name)
        if stream is None:
            if isinstance(message, Part):
                return False  # from before a restart; its Hello will follow
            if len(self._streams) >= MAX_STREAMS:
                raise ProtocolError(
                    f"more than {MAX_STREAMS} streams at once", RefusalReason.OVERSIZED
                )
            stream = self._open(name)
        stream.route, stream.heard = route, self._ledger.now
        if stream.member is not None and not stream.ended:
            self._ledger.find(stream.member)
        if isinstance(message, Hello):
            stream.skip_to(message.acked)
            stream.is_awaited |= message.urgent
            self._reply(gate, stream, message.serial)
            return message.urgent
        if not self._keeper.trouble and (not message.offset or self._may_grow(stream)):
            stream.receive(message)
        return False

    def _may_grow(self, stream: Stream) -> bool:
        """Half-received records are bounded in all, but the largest can always be completed."""
        if len(stream.partial) < MAX_RECORD // MAX_STREAMS * 4:
            return True
        sizes = [len(other.partial) for other in self._streams.values()]
        return sum(sizes) < MAX_RECORD or len(stream.partial) == max(sizes)

    def _reply(self, gate: Gate, stream: Stream, serial: int = 0) -> None:
        stream.reply_due = False
        if stream.route is not None:
            wanted = stream.position, len(stream.partial)
            status = Status(serial, *wanted, stream.acked, bool(stream.ring), self._keeper.trouble)
            gate.send(stream.route, Refusal(stream.refusal) if stream.refusal else status)

    def _read_rings(self, silence: float) -> None:
        """One note from each in turn, but none from a rank that is ahead of one with a backlog.

        What is taken ahead must wait for its aggregate, and is copied at every checkpoint.
        """
        turn = [stream for stream in self._streams.values() if stream.has_unread]
        while turn and not self._is_full():
            least: dict[object, int] = {}
            for series, step in (stream.latest for stream in turn):
                least[series] = min(step, least.get(series, step))
            turn = [s for s in turn if s.latest[1] > least[s.latest[0]] or self._read_ring(s)]
        for stream in self._streams.values():
            stream.check_pulse(silence)

    def _read_ring(self, stream: Stream) -> bool:
        if self._is_full() or not stream.read_ring():
            return False
        # To the back of the line: a batch may fill before everyone has had a turn.
        self._streams[stream.name] = self._streams.pop(stream.name)
        return True

    def _empty_rings(self, silence: float) -> None:
        # Rings of the dead are emptied whole. The living could keep us here for ever.
        deadline = time.monotonic() + _LAST_CALL
        while True:
            self._read_rings(silence)
            dying = [s for s in self._streams.values() if s.is_open and s.ring and s.is_orphaned]
            if not dying and (not self._is_full() or time.monotonic() > deadline):
                return
            if not self._keeper.commit(last=True):
                return
            self._keeper.checkpoint_if_due()
            if self._keeper.trouble:
                return

    def _acknowledge(self) -> None:
        for stream in list(self._streams.values()):
            stream.acknowledge()
            if stream.reply_due and self._gate is not None:
                self._reply(self._gate, stream)
            is_silent = self._ledger.now - stream.heard > self._rank_wait
            if is_silent and not stream.is_open and stream.ring is None:
                del self._streams[stream.name]

    def _open(self, name: str, ring: rings.Ring | None = None) -> Stream:
        stream = self._streams[name] = Stream(name, self._ledger, ring or rings.attach(name))
        self._had_rank = True
        return stream

    def _scan(self) -> None:
        """Adopts the rings that are meant for this run, oldest first, and sweeps the dead."""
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
        if ring.tag != self._tag:
            return False
        # Another run may have had a shared address before, and the living will say Hello.
        return self._private or (ring.words[BEAT] >= self._created and not ring.has_owner())

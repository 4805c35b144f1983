"""The sidecar's loop: take what has come, make it durable, and only then acknowledge it."""

import signal
import time
from collections.abc import Callable
from pathlib import Path

from sidecar.protocol import settings
from sidecar.protocol.address import Endpoint
from sidecar.protocol.messages import HEARTBEAT, Ending, Frames, Hello, Refusal, Status, ToSidecar
from sidecar.protocol.notes import ProtocolError
from sidecar.protocol.ring import stream_name
from sidecar.server.batch import BatchBuilder
from sidecar.server.committer import Committer
from sidecar.server.control import Controller
from sidecar.server.receiver import Receiver
from sidecar.server.size_limit import SizeLimit
from sidecar.server.streams import IncomingStream, Streams
from sidecar.store.manifest import created_at
from sidecar.store.open_folder import FolderLost
from sidecar.store.writer import Writer
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import RefusalReason

_TICK, _TICK_PER_RANK = 0.1, 0.0005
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
        limit: SizeLimit | None = None,
    ) -> None:
        """Without a receiver, it can only `finish`, with what rings on this host hold."""
        self._is_private = private
        self._signals: list[int] = []
        self._writer, self._receiver = writer, receiver
        self._rank_wait = settings.rank_wait()
        self._builder = builder = BatchBuilder(
            writer.replay(), self._rank_wait, any_job=private, limit=limit
        )
        builder.configure(writer.manifest.get("settings", {}))
        self._controller = Controller(builder, writer.folder)
        self._committer = Committer(writer, builder)
        self._clock = time.monotonic()
        self._refusal: str | None = None

        if writer.crashed:
            builder.event(EventKind.SIDECAR_RESTARTED if receiver else EventKind.RECOVERED, {})
        if writer.torn:
            builder.event(EventKind.JOURNAL_TORN, {"bytes": writer.torn})
        if writer.damaged:
            builder.event(EventKind.JOURNAL_DAMAGED, {"bytes": writer.damaged})
        created = created_at(writer.path, writer.manifest)
        self._streams = Streams(builder, endpoint.tag, None if private else created)
        if resume:
            self._empty_rings(silence=-1)  # what the last attempt left belongs to it
            builder.resume()
            self._committer.commit()

    def run(self, signals: list[int], is_launcher_gone: Callable[[], bool] = lambda: False) -> Path:
        """Serves until `signals` gets one or, with no launcher, until its last rank has gone.

        Returns the run's folder, which the user may have moved. Raises FolderLost, after telling
        the ranks, if that is deleted.
        """
        self._signals = signals
        try:
            self._serve(is_launcher_gone)
        except FolderLost:
            self._turn_ranks_away("the run's folder was deleted")
            raise
        return self._committer.path

    def _serve(self, is_launcher_gone: Callable[[], bool]) -> None:
        behind, streams = False, self._streams
        while not self._signals:
            behind = self._receive_batch(0 if behind else self._tick)
            if not streams.is_any_open() and is_launcher_gone():
                streams.scan()  # a rank that has only just opened its link
                has_waited = streams.has_had_rank or self._builder.now > _FIRST_RANK_WAIT
                if has_waited and not streams.is_any_open():
                    break
            self._store()
        self._wait_for_ranks(until=lambda: False)
        # Finishing aggregates every step, so ranks that go on must first reach the same one.
        self._empty_rings(self._rank_wait)
        self._builder.defers_new_steps = True
        self._wait_for_ranks(until=self._builder.barrier.ranks_have_caught_up)
        self.finish(silence=_STOP_WAIT - HEARTBEAT)

    def finish(self, silence: float = -1) -> None:
        """Empties the rings and writes the files. A rank is lost after `silence` seconds."""
        self._streams.scan()
        self._empty_rings(silence)
        members = [stream.member for stream in self._streams if stream.is_open]
        if ranks := sorted({member.rank for member in members if member}):
            self._builder.event(EventKind.SIDECAR_STOPPED, {"ranks_still_running": ranks})
        if self._receiver is not None and (silent := self._receiver.silent_connections()):
            error = ProtocolError(
                "no whole message came: a frame over 16 MiB?", RefusalReason.CONNECTION
            )
            self._builder.refuse(error, silent)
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
            for stream in self._streams:
                if stream.ring is not None and self._committer.write_error:
                    stream.ring.keep_for_recovery()
            self._streams.close_rings()

    def _turn_ranks_away(self, reason: str) -> None:
        """Answers every rank with a refusal for a short time, so that none waits in vain."""
        self._refusal = self._committer.write_error = reason
        self._streams.close_rings(remove=True)
        deadline = time.monotonic() + _STOP_WAIT
        while self._receiver is not None and not self._signals and time.monotonic() < deadline:
            self._listen(self._receiver, _TICK)
        self._streams.close_rings(remove=True)

    def _wait_for_ranks(self, until: Callable[[], bool]) -> None:
        """Goes on serving for a short time, until all ranks have closed or `until` is true."""
        deadline, behind = time.monotonic() + _STOP_WAIT, False
        while self._streams.is_any_open() and not until() and time.monotonic() < deadline:
            self._store()
            behind = self._receive_batch(0 if behind else _TICK)

    @property
    def _tick(self) -> float:
        """Seconds between batches. Each looks at every ring, so many ranks get fewer of them."""
        return min(max(_TICK, len(self._streams.by_name) * _TICK_PER_RANK), HEARTBEAT / 2)

    def _is_full(self) -> bool:
        """Whether the batch must be written before more is received."""
        return bool(self._committer.write_error) or self._builder.weight >= self._committer.room

    def _receive_batch(self, seconds: float) -> bool:
        """Reads the socket for this long, then the rings. Returns whether the batch filled."""
        if self._receiver is not None:
            self._listen(self._receiver, seconds)
        # Time in which the sidecar was stopped or stalled does not count as its ranks' silence.
        elapsed, self._clock = time.monotonic() - self._clock, time.monotonic()
        self._builder.now += 0 if self._committer.write_error else min(elapsed, HEARTBEAT)
        self._builder.is_job_stopped = self._is_private and signal.SIGTERM in self._signals
        self._streams.scan_if_due()
        self._streams.read_rings(self._is_full, self._rank_wait)
        return self._is_full() and not self._committer.write_error

    def _store(self) -> None:
        """Commits the batch, acknowledges it, and writes files if they are due."""
        self._controller.poll(self._streams)
        if self._committer.commit():
            members = [stream for stream in self._streams if stream.member]
            if not any(stream.is_open for stream in members) and any(
                stream.acked < stream.position for stream in members
            ):  # the last rank has closed, and waits for its files
                self._committer.checkpoint_if_due(now=True)
            self._acknowledge()
            self._committer.checkpoint_if_due()

    def _listen(self, receiver: Receiver, seconds: float) -> None:
        """Handles messages for this long, or until the batch is full or a rank waits for it."""
        deadline = time.monotonic() + seconds
        latest = deadline + self._tick  # a flood must not keep the rings waiting
        while True:
            receiver.wait(deadline - time.monotonic(), self._builder.refuse)
            while time.monotonic() < latest and (
                self._committer.write_error or not self._is_full()
            ):
                try:
                    if (received := receiver.receive()) is None:
                        break
                    if self._handle(receiver, *received):
                        deadline = 0.0
                except ProtocolError as error:
                    self._builder.refuse(error)
            if time.monotonic() >= deadline or (
                self._is_full() and not self._committer.write_error
            ):
                return

    def _handle(self, receiver: Receiver, route: bytes, message: ToSidecar) -> bool:
        """Passes a message to its stream. Returns whether the rank is waiting for a commit."""
        if isinstance(message, Ending):
            known = (member.process for member in self._builder.registry.members.values())
            if self._is_private or not set(message.processes).isdisjoint(known):
                self._builder.take_ending(message)
            receiver.send(route, Status(0, 0, 0, 0, False))
            return True
        name = stream_name(message.stream)
        stream = self._streams.by_name.get(name)
        if stream is None:
            if not isinstance(message, Hello):
                return False  # from before a restart; its Hello will follow
            stream = self._streams.admit(name)
        stream.route, stream.heard = route, self._builder.now
        if stream.member is not None and not stream.ended:
            self._builder.mark_returned(stream.member)
        if isinstance(message, Hello):
            stream.hello, stream.hello_at = message, self._builder.now
            stream.skip_to(message.acked)
            stream.is_awaited |= message.urgent
            self._reply(receiver, stream, message.serial)
            return message.urgent
        if self._committer.write_error:
            return False
        if isinstance(message, Frames):
            for part in message.parts():
                stream.receive(part)
        elif not message.offset or self._streams.may_grow(stream):
            stream.receive(message)
        return False

    def _reply(self, receiver: Receiver, stream: IncomingStream, serial: int = 0) -> None:
        """Sends a stream's status, or its refusal, to its rank."""
        stream.reply_due = False
        if stream.route is not None:
            wanted = stream.position, len(stream.partial)
            changes = self._builder.changes_for(stream.member.attempt if stream.member else None)
            if changes[-1].serial == stream.hello.change:
                changes = []
            status = Status(
                serial,
                *wanted,
                stream.acked,
                bool(stream.ring),
                self._committer.write_error,
                changes,
            )
            refusal = stream.refusal or self._refusal
            receiver.send(stream.route, Refusal(refusal) if refusal else status)

    def _empty_rings(self, silence: float) -> None:
        """Reads and commits what the rings hold, over as many batches as that takes."""
        # A dead rank's ring is emptied whole. A running rank may never stop, hence the deadline.
        deadline = time.monotonic() + _STOP_WAIT
        while True:
            self._streams.read_rings(self._is_full, silence, is_last=True)
            dying = [s for s in self._streams if s.is_open and s.ring and s.is_dead]
            if not dying and (not self._is_full() or time.monotonic() > deadline):
                return
            if not self._committer.commit(last=True):
                return
            self._committer.checkpoint_if_due()
            if self._committer.write_error:
                return

    def _acknowledge(self) -> None:
        """Tells each rank what is durable, and forgets streams that ended long ago."""
        for stream in self._streams:
            stream.acknowledge()
            if stream.reply_due and self._receiver is not None:
                self._reply(self._receiver, stream)
            is_silent = self._builder.now - stream.heard > self._rank_wait
            if is_silent and not stream.is_open and stream.ring is None:
                del self._streams.by_name[stream.name]
